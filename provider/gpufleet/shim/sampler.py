"""Samples the GPUs of the running tasks, and stops a task whose `utilization_policy` says so."""

from __future__ import annotations

import signal
import time
from typing import Callable, NamedTuple

from . import active, commands, gpu_indices, inventory, logs, processes, usage, usage_history, usage_parsers
from .error_log import logging_errors
from .folder import Folder, Json
from .inventory import CSV, TOOL_SECONDS
from .tasks import Task
from .usage_history import Reading
from .usage_parsers import Readings

_HUNG_SECONDS = 60  # a tool that is stuck in its driver can't be killed, so they would pile up


class _Tool(NamedTuple):
    argv: list[str]
    parse: Callable[[str], Readings]
    has_uuids: bool = False


# Tenstorrent's tool has no reading of utilisation.
_TOOLS = {
    "nvidia": _Tool(
        ["nvidia-smi", "--query-gpu=" + ",".join(usage_parsers.NVIDIA_FIELDS), CSV],
        usage_parsers.table,
        has_uuids=True,
    ),
    "amd": _Tool(["amd-smi", "metric", "--usage", "--mem-usage", "--json"], usage_parsers.amd),
    "intel": _Tool(
        ["hl-smi", "--query-aip=" + ",".join(usage_parsers.GAUDI_FIELDS), CSV],
        usage_parsers.table,
        has_uuids=True,
    ),
    "google": _Tool(["tpu-info"], usage_parsers.tpu_info),
}


def keep_sampling(folder: Folder) -> None:
    sampler = Sampler(folder)
    while True:
        with logging_errors(folder):
            sampler.sample()
        time.sleep(usage_history.SAMPLE_SECONDS)


class Sampler:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._histories: dict[str, Json] = {}  # by task, so that a full disk or a damaged file loses nothing
        self._hung_until: dict[str, float] = {}  # by vendor

    def sample(self) -> None:
        """Adds a sample to the history of each running task that has GPUs. With none, it runs no tool."""
        tasks, attempts = active.tasks(self._folder, is_locked=False), []
        vendors: set[str] = set()
        names = {task.path.name for task in tasks}
        self._histories = {name: history for name, history in self._histories.items() if name in names}
        for task in tasks:
            with logging_errors(self._folder):
                status, gpus = task.status(), (task.definition() or {}).get("gpus")
                if gpus and status["state"] == "running" and processes.is_alive(status.get("supervisor")):
                    attempts.append((task, usage.attempt_of(status)))
                    vendors.update(gpu["vendor"] for gpu in gpus)
        readings = {vendor: self._read(vendor) for vendor in vendors.intersection(_TOOLS)}
        now = usage.clock()
        for task, attempt in attempts:
            with logging_errors(self._folder):
                self._add(task, attempt, readings, now)

    def _read(self, vendor: str) -> Readings:
        if usage.clock() < self._hung_until.get(vendor, 0):
            return {}
        tool = _TOOLS[vendor]
        answer = commands.run(tool.argv, TOOL_SECONDS)
        if answer.status == commands.TIMED_OUT:
            self._hung_until[vendor] = usage.clock() + _HUNG_SECONDS
        readings = tool.parse(answer.text)  # a tool that fails for one GPU may still list the others
        # Once a GPU has dropped out, an index may be another's. A UUID never is.
        by_uuid: Readings = {key: reading for key, reading in readings.items() if isinstance(key, str)}
        count = sum(card["vendor"] == vendor for card in inventory.last_seen(self._folder).cards)
        return readings if len(readings) - len(by_uuid) >= count else by_uuid

    def _add(self, task: Task, attempt: str, readings: dict[str, Readings], now: float) -> None:
        # Read again, since the attempt may have ended or its policy changed while the tool ran.
        status, definition = task.status(), task.definition()
        if not definition or status["state"] != "running" or usage.attempt_of(status) != attempt:
            return
        own = {gpu["index"]: _reading_of(gpu, readings) for gpu in definition["gpus"]}
        history = self._histories.get(task.path.name) or usage.read(task.path)
        history = self._histories[task.path.name] = usage_history.with_sample(history, attempt, own, now)
        usage.write(task.path, history)
        policy = definition["program"].get("utilization_policy")  # the first release's tasks lack the key
        gpu = usage_history.underused_gpu(history, policy) if policy else None
        if gpu is not None and not task.stop_request.exists():
            reason = (
                f"GPU {gpu} stayed below the {policy['min_percent']}% of its utilization_policy "
                f"for {policy['window_seconds']} s"
            )
            task.request_stop_for_policy(reason)
            processes.notify(status.get("supervisor"), signal.SIGUSR1)
            logs.note(self._folder.log, f"{task.path.name}: {reason}")


def _reading_of(gpu: Json, readings: dict[str, Readings]) -> Reading:
    if gpu["vendor"] not in readings:
        return Reading()
    uuid = _TOOLS[gpu["vendor"]].has_uuids and gpu["uuid"]  # no tool lists a MIG slice's with a reading
    return readings[gpu["vendor"]].get(uuid or gpu["index"] % gpu_indices.PER_VENDOR, Reading())
