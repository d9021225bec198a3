"""Keeps a task's history of GPU usage in its folder, and makes the reports of it."""

from __future__ import annotations

import json
import time
import zlib
from contextlib import suppress
from pathlib import Path

from . import kernel, usage_history
from .folder import Folder, Json, entry_name, replace

_FILE = "usage"
_FIRST_READING_SECONDS = 60


def clock() -> float:
    """Returns the time of histories, which can't be set and goes on while the machine is suspended."""
    return round(time.clock_gettime(time.CLOCK_BOOTTIME), 2)


def attempt_of(status: Json) -> str:
    return f"{kernel.boot_id()}/{status['starts']}/{status['started_at']}"


def read(task_folder: Path) -> Json:
    """Returns a task's history, which is empty if its file is missing or damaged."""
    with suppress(OSError):
        checksum, _, content = (task_folder / _FILE).read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            return dict(json.loads(content))
    return usage_history.EMPTY


def write(task_folder: Path, history: Json) -> None:
    """Saves a history if the disk has room. The task's reserve is for records that matter more."""
    content = json.dumps(history, separators=(",", ":")).encode()
    with suppress(OSError):
        replace(task_folder / _FILE, _checksum(content) + b"\n" + content, durable=False)


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)


def reports(folder: Folder, tasks: list[Json]) -> list[Json]:
    """Returns the `usage` of the host's report, given its `tasks`."""
    return [_report(folder, task) for task in tasks if task["state"] == "running" and task["share"]["gpus"]]


def _report(folder: Folder, task: Json) -> Json:
    history = read(folder.tasks / entry_name(task["owner"], task["id"]))
    attempt, now = attempt_of(task), clock()
    gpus = [usage_history.gpu_usage(history, attempt, gpu, now) for gpu in task["share"]["gpus"]]
    return {"owner": task["owner"], "id": task["id"], "gpus": gpus}


def why_policy_is_blind(history: Json, gpus: list[int], status: Json) -> str:
    """Returns which GPUs of a running task its utilization_policy can't judge, or "" if it can judge all."""
    if not gpus:
        return "it has no GPU for its utilization_policy to watch"
    attempt, now = attempt_of(status), clock()
    unread = [str(gpu) for gpu in gpus if not usage_history.has_readings(history, attempt, gpu, now)]
    if not unread or time.time() - status["started_at"] < _FIRST_READING_SECONDS:
        return ""
    return f"its utilization_policy has no reading of GPU {', '.join(unread)}"
