"""The client's side of shim/following.py: the logs of many tasks, and a host's changing report."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpufleet.hosts.errors import HostError
from gpufleet.hosts.shim_client import host_report
from gpufleet.hosts.streams import damaged, read_frames
from gpufleet.hosts.transport import Transport
from gpufleet.model.nodes import ProbeOk
from gpufleet.model.tasks import TaskReport


@dataclass(frozen=True)
class LogPiece:
    """A piece of a task's log."""

    task_id: str
    data: bytes = b""
    ended: bool = False  # nothing of this log follows
    gap: bool = False  # rotation dropped a part while we were not connected


class HostLogs:
    """The logs of some of an owner's tasks on one host. Each `read` goes on where the last one stopped."""

    def __init__(self, owner: str, task_ids: Sequence[str], *, follow: bool, tail: int | None) -> None:
        self._owner, self._follow, self._tail = owner, follow, tail
        self._ids = dict.fromkeys(task_ids)
        self._positions: dict[str, object] = {}

    def read(self, transport: Transport) -> Iterator[LogPiece | None]:
        """Yields the logs in one call, and None whenever it has caught up with all of them."""
        arguments = {"ids": list(self._ids), "positions": self._positions, "tail": self._tail}
        for header, data in read_frames(
            transport, "many_logs", owner=self._owner, follow=self._follow, **arguments
        ):
            task_id = str(header.get("id"))
            if task_id not in self._ids:
                self._tail = None  # all that a later task prints is new
                yield None
                continue
            self._positions[task_id] = header.get("position")
            if header.get("ended"):
                del self._ids[task_id], self._positions[task_id]
            yield LogPiece(task_id, data, bool(header.get("ended")), bool(header.get("gap")))


def follow_reports(transport: Transport, is_watcher: bool = False) -> Iterator[ProbeOk]:
    """Yields the host's report when a task changes, and else the same object again every 10 seconds.

    Only the tasks and the drain are kept up to date, and not the host's clock, health or mounts. An idle node
    gives a watcher some time to release it before it switches itself off.
    """
    probe, rest = None, {}
    for _, data in read_frames(transport, "reports", is_watcher=is_watcher):
        try:
            if probe is None:
                first = json.loads(data)
                probe, rest = (
                    ProbeOk(host_report(first), transport.route),
                    {**first, "tasks": [], "queued": []},
                )
            elif data:
                changes = json.loads(data)
                changed = host_report({**rest, **changes})
                tasks = _merged(probe.report.tasks, changed.tasks, changes)
                probe = replace(probe, report=replace(probe.report, tasks=tasks, drain=changed.drain))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(transport.name, error) from None
        yield probe
    raise HostError(f"{transport.name}: the shim stopped reporting")


def _merged(
    old: Sequence[TaskReport], new: Sequence[TaskReport], changes: Mapping[str, Any]
) -> tuple[TaskReport, ...]:
    kept = (task for task in old if task.state != "queued" or "queued" not in changes)
    tasks = {(task.owner, task.id): task for task in (*kept, *new)}
    for owner, task_id in changes["gone"]:
        if (owner, task_id) in tasks and tasks[owner, task_id].state != "queued":
            del tasks[owner, task_id]
    return tuple(sorted(tasks.values(), key=lambda task: task.state == "queued"))
