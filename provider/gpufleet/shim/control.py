"""Starts, stops and removes tasks."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Callable, Iterator

from . import commands, inventory, processes, rules
from .errors import Refusal
from .folder import Folder, Json, delete_tree, load, locked, reserve_room, save
from .tasks import ACTIVE, Task, why_lost

START_SECONDS = 60
KILL_SECONDS = 600
_DAEMON_SECONDS = 10


def start_all(folder: Folder, requests: list[Json], files: BinaryIO) -> Json:
    """Records the tasks, and makes sure that each has a supervisor. Returns each id's report or error.

    A request has a `task`, and the `size` of its archive in `files`, or None.
    """
    settings, environment = folder.require_settings(), commands.login_environment()
    starts = [_Start(folder, {**request["task"], "environment": environment}) for request in requests]
    with tempfile.TemporaryDirectory(dir=folder.path, prefix=".upload-") as staging:
        for number, (start, request) in enumerate(zip(starts, requests)):
            if request["size"] is not None:
                with start.noting_errors():
                    start.archive = _receive(files, request["size"], Path(staging, f"{number}.tar"))
        with locked(folder.path):
            _record_all(folder, _unrefused(starts))
            _supervise_all(folder, _unrefused(starts), settings)
    _await_each(_unrefused(starts), _has_started, START_SECONDS)
    return {start.definition["id"]: start.reply() for start in starts}


class _Start:
    """One task on its way through `start_all`."""

    def __init__(self, folder: Folder, definition: Json) -> None:
        self.definition = definition
        self.task = Task.named(folder, definition["owner"], definition["id"])
        self.archive: Path | None = None
        self.is_new = False
        self.error: str | None = None

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Keeps a failure as this task's reply, so that the others go on."""
        try:
            yield
        except Refusal as refusal:
            self.error = str(refusal)
        except OSError as error:
            self.error = f"job {self.definition['job']} cannot start: {error}"

    def reply(self) -> Json:
        report = None if self.error else self.task.report()
        if report:
            return {"report": report}
        return {"error": self.error or f"job {self.definition['job']} was removed while it started"}


def _unrefused(starts: list[_Start]) -> list[_Start]:
    return [start for start in starts if not start.error]


def _receive(files: BinaryIO, size: int, path: Path) -> Path:
    """Saves the next `size` bytes. It reads them all even if it fails, since the next archive follows."""
    chunks = _read(files, size)
    try:
        with path.open("wb") as archive:
            archive.writelines(chunks)
    except OSError:
        path.unlink(missing_ok=True)
        for _ in chunks:
            pass
        raise
    return path


def _read(files: BinaryIO, size: int) -> Iterator[bytes]:
    while size:
        chunk = files.read(min(size, 1 << 20))
        if not chunk:
            raise Refusal("the job's files arrived incomplete")
        size -= len(chunk)
        yield chunk


def _record_all(folder: Folder, starts: list[_Start]) -> None:
    """Records the tasks in order. It reads the host's other tasks and lists its GPUs once for them all."""
    new = [start.definition for start in starts if not start.task.spec_file.exists()]
    holders = _holders(folder) if new else []
    if any(definition["share"]["gpus"] for definition in new):
        gpus = inventory.take(folder).gpus
    else:
        gpus = (load(folder.gpus) or {}).get("gpus", [])
    for start in starts:
        with start.noting_errors():
            start.is_new = _record(start, holders, gpus)
            if start.is_new:
                holders.append(start.definition)


def _holders(folder: Folder) -> list[Json]:
    """Returns the reports of the tasks that hold their shares. It first ends those that were lost."""
    active = [(task, report) for task in Task.all(folder) if task.is_active() and (report := task.report())]
    with suppress(Refusal):  # one that cannot be ended keeps its share, and blocks nothing else
        # Their processes may have outlived their supervisors.
        stop([task for task, report in active if report["state"] == "lost"])
    return [report for task, report in active if task.is_active()]


def _record(start: _Start, holders: list[Json], gpus: list[Json]) -> bool:
    """Saves a task's definition and files, and returns whether it is new. One that is not keeps its share."""
    task, definition = start.task, start.definition
    earlier = task.definition()
    if earlier:
        definition.update(share=earlier["share"], gpus=earlier["gpus"], host_vendor=earlier["host_vendor"])
    else:
        _refuse_overlap(definition, holders)
        definition.update(_devices(definition, gpus))
        delete_tree(task.path)  # what an interrupted removal left
        task.path.mkdir(parents=True)
        reserve_room(task.path)
    if start.archive:
        start.archive.replace(task.archive)
    if definition != earlier:
        save(task.spec_file, definition)
        processes.notify(task.status().get("supervisor"), signal.SIGHUP)
    return not earlier


def _refuse_overlap(definition: Json, holders: list[Json]) -> None:
    for holder in holders:
        shared = rules.conflict(definition["share"], holder["share"])
        if shared:
            stack = "" if holder["owner"] == definition["owner"] else f" of stack {holder['owner']}"
            whose = f"job {holder['job']}{stack}"
            if definition["share"]["whole_host"]:
                raise Refusal(f"job {definition['job']} cannot have the whole host: {whose} is on it")
            raise Refusal(f"job {definition['job']} cannot start: {shared} is held by {whose}")


def _devices(definition: Json, found: list[Json]) -> Json:
    """Returns the definition's entries for the GPUs of its share and the host's vendor."""
    wanted, gpus = definition["share"]["gpus"], {gpu["index"]: gpu for gpu in found}
    for index in wanted:
        if index not in gpus:
            raise Refusal(f"job {definition['job']} was given GPU {index}, but the host has {len(gpus)} GPUs")
    return {"gpus": [gpus[index] for index in wanted], "host_vendor": found[0]["vendor"] if found else None}


def _supervise_all(folder: Folder, starts: list[_Start], settings: Json) -> None:
    """Gets each task a supervisor, and removes a new one whose supervisor cannot claim its GPUs."""

    def is_supervised(task: Task) -> bool:
        return not task.needs_supervisor()

    waiting = [start for start in starts if start.task.needs_supervisor()]
    daemon = load(folder.daemon)
    if waiting and settings["service"] != "detached" and processes.is_alive(daemon):
        # As the daemon's children they are outside the login session, which systemd may empty at logout.
        processes.notify(daemon, signal.SIGUSR1)
        waiting = _await_each(waiting, is_supervised, _DAEMON_SECONDS)
    for start in waiting:
        with start.noting_errors():
            processes.detach(folder.command("supervise", start.task.path.name))
    for start in _await_each(_unrefused(waiting), is_supervised, START_SECONDS):
        start.error = f"the supervisor of job {start.definition['job']} did not start: see {folder.log}"
    for start in starts:
        with start.noting_errors():
            refusal = start.is_new and start.task.status().get("refused")
            if refusal:
                remove([start.task])
                raise Refusal(f"job {start.definition['job']} cannot start: {refusal}")


def _await_each(starts: list[_Start], is_ready: Callable[[Task], bool], seconds: float) -> list[_Start]:
    """Waits until all are ready, or `seconds` pass in which none becomes so. Returns those that are not."""
    waiting = list(starts)

    def made_progress() -> bool:
        count = len(waiting)
        # In order, so that a poll reads one task that is not ready, however many there are.
        while waiting and is_ready(waiting[0].task):
            del waiting[0]
        return len(waiting) < count

    while waiting and processes.wait_until(made_progress, seconds):
        pass
    return [start for start in waiting if not is_ready(start.task)]


def _has_started(task: Task) -> bool:
    status = task.status()
    return status["state"] != "starting" or bool(status["reason"]) or not task.spec_file.exists()


def stop(tasks: list[Task], wait: bool = True) -> None:
    """Stops the tasks, and returns when nothing of them runs, or without `wait` once they are signalled."""
    pending = [task for task in tasks if task.is_active()]
    for task in pending:
        with suppress(OSError):  # on a full disk the signal alone does it
            task.stop_request.touch()

    def all_stopped() -> bool:
        pending[:] = [task for task in pending if not _try_to_stop(task)]
        return not pending

    if all_stopped() or not wait:
        return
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
        from .supervisor import STOPPED_ON_REQUEST, Outcome, kill_orphans

        kill_orphans(task, definition)
        outcome = Outcome("lost", why_lost(supervisor)) if supervisor else STOPPED_ON_REQUEST
        task.update(
            state=outcome.state,
            reason=outcome.reason,
            stopped_by=outcome.stopped_by,
            ended_at=time.time(),
            ports=[],
        )
        return True


def vacate(folder: Folder, owner: str | None) -> None:
    """Stops the tasks of an owner, or of all, and unmounts their volumes. Tasks' records and logs stay."""
    from . import volumes

    failures = []
    try:
        stop([task for task in Task.all(folder) if owner in (None, (task.definition() or {}).get("owner"))])
    except Refusal as refusal:
        failures.append(str(refusal))
    # The machine goes whatever fails here, so every volume that can be is unmounted.
    for mount in volumes.reports(folder):
        try:
            if owner in (None, mount["owner"]):
                volumes.unmount(folder, mount["owner"], mount["volume"])
        except Refusal as refusal:
            failures.append(str(refusal))
    if failures:
        raise Refusal("; ".join(failures))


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
