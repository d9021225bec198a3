"""Calls to a host's shim.

Each call is one command, and brings the shim's code along. So it behaves the same whichever version is
installed, or none.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any, BinaryIO, Literal, cast

from gpufleet.hosts import bundle, uploads
from gpufleet.hosts.errors import HostError
from gpufleet.hosts.transport import Transport
from gpufleet.model.checks import HostCheckup
from gpufleet.model.codec import decode, encode
from gpufleet.model.node_settings import NodeSettings, Startup
from gpufleet.model.nodes import DrainAnswer
from gpufleet.model.queues import Layout, Queue
from gpufleet.model.tasks import Delivery, HostReport, Task, TaskReport, VolumeMount
from gpufleet.shim.calls import REPLY
from gpufleet.shim.commands import one_line

_OBSERVE_SECONDS = 180
_CHANGE_SECONDS = 3600
_STOP_SECONDS = 7 * 24 * 3600  # a job's stop_duration bounds it on the host


class ShimClient:
    """The client of one host's shim. Every call is safe to repeat, and a refusal is a HostError."""

    def __init__(self, transport: Transport, source: bytes | None = None) -> None:
        self._transport = transport
        self._source = source or bundle.shim_source()

    @property
    def host(self) -> str:
        """What messages call the host."""
        return self._transport.name

    def observe(self) -> HostReport:
        """Returns the host's report. It changes nothing, and needs no installed shim."""
        return host_report(self._call("observe", _OBSERVE_SECONDS))

    def checkup(self) -> HostCheckup:
        """Returns what `gpufleet doctor` asks of a host. It changes nothing, and needs no installed shim."""
        return decode(json.dumps(self._call("checkup", _OBSERVE_SECONDS)), HostCheckup)

    def install(self, holder: str, startup: Startup | None = None) -> HostReport:
        """Adds the holder, "OWNER/NODE".

        It upgrades a shim of another version, unless that is a later one, and starts one that is down. A
        cloud node that has no shim yet keeps `startup`, and begins it.
        """
        definition = startup and _as_json(startup)
        return host_report(self._call("install", _CHANGE_SECONDS, holder=holder, startup=definition))

    def configure(self, settings: NodeSettings) -> None:
        """Tells a cloud node's shim what its machine is, and what it may do by itself."""
        self._call("configure", _CHANGE_SECONDS, settings=_as_json(settings))

    def uninstall(self, holder: str, public_key: str | None = None) -> None:
        """Removes the holder, and takes `public_key` out of authorized_keys.

        An owner's tasks and mounts go with its last holder, and the shim with the last of all.
        """
        self._call("uninstall", _STOP_SECONDS, holder=holder, public_key=public_key)

    def deliver(
        self,
        owner: str,
        tasks: Sequence[Task] = (),
        queue: Queue | None = None,
        packers: Mapping[str, Callable[[], BinaryIO]] | None = None,
        layout: Layout | None = None,
    ) -> Delivery:
        """Starts the tasks, replaces the owner's queue if one is given, and ends the owner's pause.

        A known id never starts again: its program is kept for a retry, and its limits apply now. `packers`
        make the archives of the uploads, by digest, and are called only for those that the host lacks. A
        task is refused if too little is free of `layout`, from which its share was picked.
        """
        packers = packers or {}
        missing = self._call("missing_uploads", _OBSERVE_SECONDS, digests=list(packers)) if packers else []
        with ExitStack() as stack:
            archives = {digest: stack.enter_context(packers[digest]()) for digest in missing}
            request = self._request(
                "deliver",
                owner=owner,
                tasks=[_as_json(task) for task in tasks],
                queue=queue and _as_json(queue),
                layout=layout and layout.as_json(),
                archives=[_describe_archive(digest, archive) for digest, archive in archives.items()],
            )
            return decode(json.dumps(self._upload(request, list(archives.values()))), Delivery)

    def stop(
        self,
        owner: str,
        task_ids: Iterable[str],
        take_back: Iterable[str] = (),
        *,
        pause: bool = False,
        by: Literal["deploy", "user"] = "deploy",
        wait: bool = True,
    ) -> HostReport:
        """Stops the tasks, and returns the report once nothing of them runs. Their records and logs stay.

        Those that are queued leave the queue first: with no trace, or as `stopped` if the user stops them.
        Those of `take_back` leave it too, but run on if they have started. After `pause`, the host starts
        nothing from any queue until the owner's next `deliver`, or for two minutes. Without `wait`, it
        returns once the tasks are signalled.
        """
        ids = {"ids": list(task_ids), "take_back": list(take_back)}
        report = self._call("stop", _STOP_SECONDS, owner=owner, pause=pause, by=by, wait=wait, **ids)
        return host_report(report)

    def vacate(self, owner: str | None = None) -> HostReport:
        """Stops the tasks of an owner, or of all, unmounts their volumes, and returns the report after that.

        It is for a machine that is about to go. Records and logs stay, and it needs no installed shim.
        """
        return host_report(self._call("vacate", _STOP_SECONDS, owner=owner))

    def remove(self, owner: str, task_ids: Iterable[str]) -> None:
        """Stops the tasks, and deletes their records, logs and work folders."""
        self._call("remove", _STOP_SECONDS, owner=owner, ids=list(task_ids))

    def drain(self, by: str | None) -> DrainAnswer:
        """Closes the host to new tasks in the name of `by`, or for None opens it again.

        No task is made once a drain has returned. A host that has one already keeps it as it is.
        """
        reply = self._call("drain", _CHANGE_SECONDS, by=by)
        return DrainAnswer(host_report(reply["report"]), reply["had_drain"], reply["notice_error"])

    def mark_sent(self, owner: str, task_ids: Iterable[str], url: str) -> None:
        """Tells a node that these tasks are in the bucket at `url`, so that it does not send them again."""
        self._call("mark_sent", _CHANGE_SECONDS, owner=owner, ids=list(task_ids), url=url)

    def mount(self, mount: VolumeMount) -> None:
        """Mounts a volume, or brings its mount in line. The shim mounts it again after a reboot."""
        self._call("mount", _CHANGE_SECONDS, mount=json.loads(encode(mount, defaults=True)))

    def unmount(self, owner: str, volume: str) -> None:
        """Unmounts a volume. It refuses while an active task uses it."""
        self._call("unmount", _CHANGE_SECONDS, owner=owner, volume=volume)

    def read(self, what: str, **arguments: Any) -> tuple[Any, Iterator[bytes]]:
        """Makes one of shim/reading.py's calls, and returns its reply and the bytes that follow that."""
        return self._stream(self._request("read", what=what, **arguments))

    def hold(self) -> Iterator[bytes] | None:
        """Keeps the node from switching itself off for as long as the returned call is kept, up to an hour.

        Returns None if it has begun to.
        """
        is_held, call = self._stream(self._request("hold"))
        return call if is_held else None

    def _stream(self, request: bytes) -> tuple[Any, Iterator[bytes]]:
        chunks = self._transport.stream(list(bundle.RUN_FROM_STDIN), stdin=request)
        received = b""
        for chunk in chunks:
            received += chunk
            reply, complete, rest = received.partition(REPLY)[2].partition(b"\n")
            if complete:
                return self._parse_reply(reply), chain([rest] if rest else [], chunks)
        raise HostError(f"{self._transport.name}: the shim sent no answer")

    def logs(
        self, owner: str, task_id: str, follow: bool = False, tail: int | None = None
    ) -> Iterator[bytes]:
        """Yields a task's log, or its last `tail` lines. Following ends with the task."""
        yield from self.read("logs", owner=owner, id=task_id, follow=follow, tail=tail)[1]

    def exec_argv(self, owner: str, task_id: str, command: Sequence[str] = ()) -> list[str]:
        """Returns what to run on the host to get the command, or else a shell, inside a running task."""
        return [*self._call("read", _OBSERVE_SECONDS, what="exec", owner=owner, id=task_id), *command]

    def _request(self, call: str, **arguments: Any) -> bytes:
        return bundle.preamble(self._source) + json.dumps({"call": call, **arguments}).encode() + b"\n"

    def _call(self, call: str, timeout: float, **arguments: Any) -> Any:
        return self._send(self._request(call, **arguments), timeout)

    def _upload(self, request: bytes, archives: Sequence[BinaryIO]) -> Any:
        """Sends a request, and then the archives."""
        if not archives:
            return self._send(request, _CHANGE_SECONDS)
        with tempfile.TemporaryFile() as stdin:
            stdin.write(request)
            for archive in archives:
                shutil.copyfileobj(archive, stdin)
            stdin.seek(0)
            return self._send(cast(BinaryIO, stdin), _CHANGE_SECONDS)

    def _send(self, stdin: bytes | BinaryIO, timeout: float) -> Any:
        done = self._transport.run(list(bundle.RUN_FROM_STDIN), stdin=stdin, timeout=timeout)
        reply, complete, _ = done.stdout.partition(REPLY)[2].partition(b"\n")
        if complete:
            return self._parse_reply(reply)
        name = self._transport.name
        if done.status == bundle.NO_PYTHON:
            raise HostError(f"{name} has no Python 3.8 or later on its PATH: install python3 there")
        last_line = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]
        raise HostError(
            f"{name}: the shim ended with status {done.status} and no answer: {one_line(last_line)}"
        )

    def _parse_reply(self, line: bytes) -> Any:
        reply = json.loads(line)
        if "error" in reply:
            raise HostError(f"{self._transport.name}: {reply['error']}")
        return reply["result"]


def _as_json(record: object) -> Any:
    return json.loads(encode(record, defaults=True))


def host_report(reply: dict[str, Any]) -> HostReport:
    """Returns a host's report. The shim sends what the entries of a queued array have in common only once."""
    queued = []
    for array in reply.get("queued", ()):
        common = decode(json.dumps({**array, "id": "", "job": "", "state": "queued"}), TaskReport)
        queued += [replace(common, id=task_id, job=job) for task_id, job in array["entries"]]
    report = decode(json.dumps({**reply, "queued": None}), HostReport)
    return replace(report, tasks=(*report.tasks, *queued))


def _describe_archive(digest: str, archive: BinaryIO) -> dict[str, Any]:
    """Returns an archive's size, and the digest of what it really holds, since files may have changed."""
    size = os.fstat(archive.fileno()).st_size
    return {"digest": digest, "size": size, "content": uploads.digest_of_archive(archive)}
