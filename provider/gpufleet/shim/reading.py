"""The calls that read tasks for a person. Each has a reply, which a stream of bytes may follow."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, BinaryIO

from . import logs
from .errors import Refusal
from .folder import Folder, Json
from .tasks import ACTIVE, Task


def reply_to(folder: Folder, request: Json) -> Any:
    """Checks that a task exists, and runs if the call is `exec`. Returns the command that enters it."""
    task = Task.named(folder, request["owner"], request["id"])
    report = task.report()
    if report is None:
        raise Refusal("it has no record of this run")
    if request["what"] == "exec" and report["state"] != "running":
        raise Refusal(f"job {report['job']} is not running: it is {report['state']}")
    return folder.command("exec", task.path.name)


def send(folder: Folder, request: Json, out: BinaryIO) -> None:
    """Writes what follows the reply."""
    if request["what"] != "logs":
        return
    task = Task.named(folder, request["owner"], request["id"])

    def keep_following() -> bool:
        return request["follow"] and (task.report() or {}).get("state") in ACTIVE

    with suppress(BrokenPipeError):
        logs.copy(task.log, out, request["tail"], keep_following)
