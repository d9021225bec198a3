"""The calls that read tasks for a person. Each has a reply, which a stream of bytes may follow.

`exec` and `logs` are about one task. `many_logs`, `reports` and `outputs` are followed by frames.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, BinaryIO

from .errors import JobError, Refusal
from .folder import Folder, Json
from .tasks import ACTIVE, Task


def reply_to(folder: Folder, request: Json) -> Any:
    """Checks that a task exists, and runs if the call is `exec`. Returns the command that enters it."""
    if "id" not in request:
        return None
    task = Task.named(folder, request["owner"], request["id"])
    report = task.report()
    if report is None:
        raise Refusal(_why_missing(folder, request["owner"], request["id"]))
    if request["what"] == "exec" and report["state"] != "running":
        raise Refusal(f"job {report['job']} is not running: it is {report['state']}")
    return folder.command("exec", task.path.name)


def _why_missing(folder: Folder, owner: str, task_id: str) -> str:
    from .queues import read_all

    queued = dict(
        entry for array in read_all(folder) if array["owner"] == owner for entry in array["entries"]
    )
    if task_id in queued:
        return f"job {queued[task_id]} is not running: it is queued"
    return "it has no record of this run"


def send(folder: Folder, request: Json, out: BinaryIO) -> None:
    """Writes what follows the reply."""
    try:
        with suppress(BrokenPipeError):
            _send(folder, request, out)
            out.flush()
    except (Refusal, OSError) as error:
        sys.exit(str(error))


def _send(folder: Folder, request: Json, out: BinaryIO) -> None:
    what = request["what"]
    if what == "logs":
        _send_log(Task.named(folder, request["owner"], request["id"]), request, out)
    elif what == "outputs":
        for task_id in request["ids"]:
            _send_outputs(Task.named(folder, request["owner"], task_id), task_id, out)
    elif what == "many_logs":
        from .following import send_logs

        send_logs(folder, request, out)
    elif what == "reports":
        from .following import send_reports

        send_reports(folder, out)


def _send_log(task: Task, request: Json, out: BinaryIO) -> None:
    from . import logs

    def keep_following() -> bool:
        return request["follow"] and (task.report() or {}).get("state") in ACTIVE

    logs.copy(task.log, out, request["tail"], keep_following)


def _send_outputs(task: Task, task_id: str, out: BinaryIO) -> None:
    """Writes a frame of kind `task`, and then the task's outputs. One that has not started has no `state`."""
    from . import commands, frames, outputs
    from .supervisor import driver_of

    definition, report = task.definition(), task.report()
    paths = definition["program"].get("outputs", []) if definition else []
    state = report["state"] if report and report["starts"] else None
    frames.write(out, {"kind": "task", "id": task_id, "state": state, "outputs": len(paths)})
    if not (definition and state and paths):
        return
    commands.adopt_environment(definition["environment"])
    try:
        for header, data in driver_of(task, definition).outputs(paths):
            frames.write(out, header, data)
    except JobError as error:
        frames.write(out, *outputs.problem("", str(error)))
