"""Starts, stops and removes tasks."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from . import commands, inventory, processes
from .errors import Refusal
from .folder import Folder, Json, delete_tree, load, locked, reserve_room, save
from .tasks import ACTIVE, Task, why_lost

START_SECONDS = 60
KILL_SECONDS = 600
_DAEMON_SECONDS = 10


def start(folder: Folder, definition: Json, files: BinaryIO, size: int | None) -> Json:
    """Records a task, makes sure that it has a supervisor, and returns its report."""
    settings = folder.require_settings()
    task = Task.named(folder, definition["owner"], definition["id"])
    definition = {**definition, "environment": commands.login_environment()}
    with tempfile.TemporaryDirectory(dir=folder.path, prefix=".upload-") as staging:
        archive = None if size is None else _receive(files, size, Path(staging) / "files.tar")
        with locked(folder.path):
            is_new = _record(task, definition, archive)
            if task.needs_supervisor():
                _start_supervisor(task, settings)
            refusal = task.status().get("refused")
            if is_new and refusal:
                remove([task])
                raise Refusal(f"job {definition['job']} cannot start: {refusal}")
    processes.wait_until(lambda: _has_started(task), START_SECONDS)
    report = task.report()
    if report is None:
        raise Refusal(f"job {definition['job']} was removed while it started")
    return report


def _receive(files: BinaryIO, size: int, path: Path) -> Path:
    with path.open("wb") as archive:
        while size:
            chunk = files.read(min(size, 1 << 20))
            if not chunk:
                raise Refusal("the job's files arrived incomplete")
            size -= archive.write(chunk)
    return path


def _record(task: Task, definition: Json, archive: Path | None) -> bool:
    """Saves a task's definition and files, and returns whether it is new. One that is not keeps its share."""
    earlier = task.definition()
    if earlier:
        definition.update(share=earlier["share"], gpus=earlier["gpus"], host_vendor=earlier["host_vendor"])
    else:
        _refuse_overlap(task.folder, definition)
        definition.update(_devices(task.folder, definition))
        delete_tree(task.path)  # what an interrupted removal left
        task.path.mkdir(parents=True)
        reserve_room(task.path)
    if archive:
        archive.replace(task.archive)
    if definition != earlier:
        save(task.spec_file, definition)
        processes.notify(task.status().get("supervisor"), signal.SIGHUP)
    return not earlier


def _refuse_overlap(folder: Folder, definition: Json) -> None:
    for other in Task.all(folder):
        held = other.report()
        if not held or not other.is_active():
            continue
        if held["state"] == "lost":
            stop([other])  # its processes may have outlived their supervisor
            continue
        whose = f"job {held['job']}" + (
            "" if held["owner"] == definition["owner"] else f" of stack {held['owner']}"
        )
        for key, word in (("gpus", "GPU"), ("blocks", "block"), ("cpus", "CPU")):
            shared = set(definition["share"][key]) & set(held["share"][key])
            if shared:
                raise Refusal(
                    f"job {definition['job']} cannot start: {word} {min(shared)} is held by {whose}"
                )
        if definition["share"]["whole_host"] or held["share"]["whole_host"]:
            raise Refusal(
                f"job {definition['job']} cannot share the host with {whose}: one of them takes all of it"
            )


def _devices(folder: Folder, definition: Json) -> Json:
    """Returns the definition's entries for the GPUs of its share and the host's vendor."""
    wanted = definition["share"]["gpus"]
    remembered = (load(folder.gpus) or {}).get("gpus", [])
    gpus = {gpu["index"]: gpu for gpu in (inventory.take(folder).gpus if wanted else remembered)}
    for index in wanted:
        if index not in gpus:
            raise Refusal(f"job {definition['job']} was given GPU {index}, but the host has {len(gpus)} GPUs")
    vendor = next((gpu["vendor"] for gpu in gpus.values()), None)
    return {"gpus": [gpus[index] for index in wanted], "host_vendor": vendor}


def _start_supervisor(task: Task, settings: Json) -> None:
    def is_supervised() -> bool:
        return not task.needs_supervisor()

    daemon = load(task.folder.daemon)
    if settings["service"] != "detached" and processes.is_alive(daemon):
        # As the daemon's child it is outside the login session, which systemd may empty at logout.
        processes.notify(daemon, signal.SIGUSR1)
        if processes.wait_until(is_supervised, _DAEMON_SECONDS):
            return
    processes.detach(task.folder.command("supervise", task.path.name))
    if not processes.wait_until(is_supervised, START_SECONDS):
        raise Refusal(f"the job's supervisor did not start: see {task.folder.log}")


def _has_started(task: Task) -> bool:
    status = task.status()
    return status["state"] != "starting" or bool(status["reason"]) or not task.spec_file.exists()


def stop(tasks: list[Task]) -> None:
    """Stops the tasks, and returns when nothing of them runs."""
    pending = [task for task in tasks if task.is_active()]
    for task in pending:
        with suppress(OSError):  # on a full disk the signal alone does it
            task.stop_request.touch()

    def all_stopped() -> bool:
        pending[:] = [task for task in pending if not _try_to_stop(task)]
        return not pending

    graces = [
        definition["program"]["stop_duration"] for definition in filter(None, map(Task.definition, pending))
    ]
    limit = None if None in graces else max(graces, default=0) + KILL_SECONDS
    if not processes.wait_until(all_stopped, limit):
        job = (pending[0].definition() or {}).get("job")
        raise Refusal(
            f"job {job} still runs {KILL_SECONDS:g} s after its stop_duration, and keeps its share. "
            "It may be stuck in a GPU driver or on a disk: reboot the host, and try again"
        )


def _try_to_stop(task: Task) -> bool:
    """Signals a task's supervisor, or ends a task that has none. Returns whether it has ended."""
    with locked(task.path, wait=False) as unsupervised:
        status, definition = task.status(), task.definition()
        supervisor = status.get("supervisor")
        if definition is None or status["state"] not in ACTIVE:
            return True
        if not unsupervised:
            processes.notify(supervisor, signal.SIGUSR1)
            return False
        from .supervisor import kill_orphans

        kill_orphans(task, definition)
        state, reason = ("lost", why_lost(supervisor)) if supervisor else ("stopped", "stopped on request")
        task.update(state=state, reason=reason, ended_at=time.time(), ports=[])
        return True


def remove(tasks: list[Task]) -> None:
    """Stops the tasks, and deletes their folders."""
    stop(tasks)
    for task in tasks:
        with locked(task.path) as held:
            if held:
                ended, marker = task.status()["ended_at"], task.folder.last_busy
                if ended and marker.exists() and ended > marker.stat().st_mtime:
                    os.utime(marker, (ended, ended))
                # The record goes late, so that a removal that fails is seen and tried again.
                delete_tree(task.job_folder)
                task.spec_file.unlink(missing_ok=True)
        delete_tree(task.path)
