"""Finds the pods whose image can never run.

Their status looks like that of a slow pull, or of a pod that has just started. Only their logs tell.
"""

import json
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from gpufleet.clock import poll_pause
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.runpod.api import Api, Row, path_of
from gpufleet.model.cloud import Machine

MAX_STARTS = 3
SETTLED_SECONDS = 30  # a container that has been up this long is not being restarted
_TAIL = 30
_IS_UP = "Server listening"  # from sshd, after which the container never exits

# What another host would say too. A registry's rate limit or a timeout is left out, since it may pass.
_NO_IMAGE = re.compile(
    r"(error pulling image|failed to pull image|IMAGE_AUTH_ERROR)(?!.*toomanyrequests).*"
    r"(manifest unknown|not found|(?<!permission )denied|unauthorized|no basic auth credentials"
    r"|invalid reference format|no matching manifest)",
    re.IGNORECASE,
)
_PROGRESS = re.compile("Downloading|Extracting|Pull complete|^start container")
_NO_SHELL = re.compile(r'error starting container.*exec: \\?"/bin/sh.*(no such file|not found)')


class BadImages:
    """Reads the logs of pods that have not settled, sparingly, since each read counts against the quota."""

    def __init__(self, api: Api) -> None:
        self._api, self._lock = api, threading.Lock()
        self._found: dict[str, tuple[float, str]] = {}  # by pod: when to look again, and what is wrong

    def marked(self, pods: Sequence[tuple[Row, Machine]]) -> list[Machine]:
        """Returns the machines, with `misconfigured` set on one for each bad image."""
        now, samples = self._api.clock.now(), {}
        for pod, machine in sorted(pods, key=lambda pair: -pair[1].launched_at):
            if _is_unsettled(pod, now - machine.launched_at):
                samples[pod["image"], pod.get("registry")] = pod, machine  # the oldest stays
        reasons = {pod["id"]: self._reason(pod, machine, now) for pod, machine in samples.values()}
        return [
            replace(machine, misconfigured=True, reason=reason)
            if (reason := reasons.get(pod["id"]))
            else machine
            for pod, machine in pods
        ]

    def _reason(self, pod: Row, machine: Machine, now: float) -> str:
        with self._lock:
            due, reason = self._found.get(pod["id"], (now, ""))
            if now >= due or (not reason and machine.state == "stopped"):
                with suppress(CloudError):  # `timeouts.boot` ends what the logs can't
                    reason = self._diagnose(pod)
                self._found[pod["id"]] = now + 3 * poll_pause(now - machine.launched_at), reason
            return reason

    def _diagnose(self, pod: Row) -> str:
        image, lines = pod["image"], self._log(pod, "system")
        starts = [index for index, line in enumerate(lines) if line.startswith("start container")]
        latest = takewhile(lambda line: not _PROGRESS.search(line), reversed(lines))
        if failed := next(filter(_NO_IMAGE.search, latest), None):
            return f"Runpod can't pull the image {image} ({failed!r}). Check its name and `registry_auth`"
        if failed := next(filter(_NO_SHELL.search, lines), None):
            return f"the image {image} has no shell, which a pod needs ({failed!r})"
        # Any other error in starting it is the host's.
        if len(starts) >= MAX_STARTS and not any(line.startswith("error") for line in lines[starts[0] :]):
            output = self._log(pod, "container")
            if not any(line.startswith(_IS_UP) for line in output):
                last = f". Its last line was: {output[-1]!r}" if output else ""
                return f"the container of the image {image} keeps exiting{last}"
        return ""

    def _log(self, pod: Row, source: str) -> list[str]:
        lines = []
        for line in self._api.rest.lines(
            f"{path_of('pods', pod['id'])}/logs", {"source": source, "tail": _TAIL}
        ):
            if line.startswith("data:"):
                with suppress(ValueError, KeyError, TypeError):
                    lines.append(str(json.loads(line.removeprefix("data:"))["line"]).strip()[:400])
        return [line for line in lines if line]


def _is_unsettled(pod: Row, age: float) -> bool:
    if pod["status"] != "RUNNING":
        return pod["status"] != "TERMINATED"
    uptime = (pod.get("runtime") or {}).get("uptime")
    return uptime is None or uptime < SETTLED_SECONDS <= age
