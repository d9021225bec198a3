"""Stops and removes tasks, queued or started."""

from __future__ import annotations

import os
import signal
import time
from contextlib import ExitStack, suppress

from . import pauses, processes, queue_file, queues
from .errors import Refusal
from .folder import Folder, Json, delete_tree, locked
from .tasks import ACTIVE, Task, why_lost

KILL_SECONDS = 600


def answer_stop(folder: Folder, request: Json) -> None:
    """Carries out ShimClient.stop."""
    owner, ids, by_user = request["owner"], request["ids"], request["by"] == "user"
    with ExitStack() as stack:
        if request["pause"]:
            stack.enter_context(pauses.pausing(folder, owner))
        # First, or a queued one would take the share of one that has stopped.
        queues.withdraw(folder, owner, [*ids, *request["take_back"]], stopped=ids if by_user else ())
        stop([Task.named(folder, owner, task_id) for task_id in ids], request["wait"], by_user)


def answer_remove(folder: Folder, owner: str, ids: list[str]) -> None:
    """Carries out ShimClient.remove."""
    queues.withdraw(folder, owner, ids)
    remove([Task.named(folder, owner, task_id) for task_id in ids])
    if folder.uploads.exists() or queues.exist(folder):
        with locked(folder.path):
            # The new stamp makes the dispatcher forget that these were done.
            for queue in queue_file.read_each([queue_file.path_of(folder, owner)]):
                queue.withdraw([])
            queues.delete_unused_archives(folder)


def stop(tasks: list[Task], wait: bool = True, by_user: bool = False) -> None:
    """Stops the tasks, and returns when nothing of them runs, or without `wait` once they are signalled."""
    pending = [task for task in tasks if task.is_active()]
    for task in pending:
        with suppress(OSError):  # on a full disk the signal alone does it
            task.request_stop(by_user)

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
    """Ends the queues and tasks of an owner, or of all, and unmounts their volumes. Records stay."""
    from . import volumes

    if queues.exist(folder):
        with locked(folder.path):
            queues.clear(folder, lambda each: owner in (None, each))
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
