"""The dispatcher, a process that starts queued tasks as soon as they fit. It ends with the last queue.

It may be killed at any point. An entry has started once its task's definition is saved, and only then leaves
its queue. Calls take entries off under the same lock, so none is both withdrawn and started.
"""

from __future__ import annotations

import signal
import time
from pathlib import Path
from typing import cast

from . import (
    active,
    admission,
    claims,
    commands,
    dispatcher_service,
    drain,
    health,
    inventory,
    occupancy,
    pauses,
    processes,
    queue_file,
    service,
    startup,
    supervisor_pool,
)
from .alarm import Alarm
from .backlog import Backlog, QueuedArray
from .error_log import logging_errors
from .errors import Refusal
from .folder import Folder, Json, load, locked, open_lock, save
from .gpu_check import GpuCheck
from .queue_rule import next_starts
from .tasks import Task

POLL_SECONDS = 1  # for what sends no signal, such as another shim's GPUs or the end of a pause


def dispatch(folder: Folder) -> None:
    """Starts queued tasks until no queue is left, unless another dispatcher does."""

    def took_over() -> bool:
        with locked(folder.queue, wait=False) as held:
            if held:
                Dispatcher(folder).run()
            return held or not dispatcher_service.is_needed(folder)

    processes.wait_until(took_over, 5)


class Dispatcher:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.alarm = Alarm(signal.SIGUSR1, signal.SIGCHLD)
        self.supervisors = supervisor_pool.SupervisorPool()
        self.backlogs: dict[Path, Backlog] = {}
        self.running: list[Task] = []  # as of the last pass
        self.checked_at: float | None = None
        self.gpu_check = GpuCheck(folder)
        commands.adopt_environment(folder.require_settings()["environment"])

    def run(self) -> None:
        save(self.folder.dispatcher, processes.own_identity())
        while self.folder.settings.exists():
            was_asked = self.folder.dispatch_request.exists()
            with logging_errors(self.folder):
                if not self.gpu_check.read_if_due():
                    self._check_health(was_asked)
            with locked(self.folder.path) as held:
                if not held:
                    return
                with logging_errors(self.folder):
                    self._make_pass()
                if was_asked and not self.gpu_check.is_awaited:
                    self.folder.dispatch_request.unlink(missing_ok=True)
                if not queue_file.paths(self.folder):
                    # Under the lock, so that the call that brings the next queue starts another dispatcher.
                    self.folder.dispatcher.unlink(missing_ok=True)
                    return
            if not self.gpu_check.is_awaited:
                self.alarm.sleep(POLL_SECONDS)

    def _check_health(self, was_asked: bool) -> None:
        """Checks the GPUs where the daemon's last check may not do."""
        if startup.is_running(self.folder):
            return
        now = time.monotonic()
        if (
            was_asked
            or self.checked_at is None
            or (now - self.checked_at > health.CHECK_SECONDS and not service.is_running(self.folder))
        ):
            self.checked_at = now
            health.check(self.folder)

    def _make_pass(self) -> None:
        self.running = active.tasks(self.folder)
        self.supervisors.replace_lost(self.running)
        self._read_queues()
        if not (
            startup.is_running(self.folder)
            or pauses.hold(self.folder)
            or drain.find(self.folder)
            or health.has_failed(self.folder)
        ):
            while not self._start_what_fits():
                pass
        for backlog in self.backlogs.values():
            if backlog.is_empty():
                backlog.path.unlink()

    def _read_queues(self) -> None:
        known, self.backlogs = self.backlogs, {}
        for path in queue_file.paths(self.folder):
            with logging_errors(self.folder):  # one stack's damaged queue holds up no other
                for queue in queue_file.read_each([path]):
                    is_known = path in known and known[path].stamp == queue.stamp
                    self.backlogs[path] = known[path] if is_known else Backlog(self.folder, queue)

    def _start_what_fits(self) -> bool:
        """Starts what the rule says. Returns false to be called again, if an entry was a task already."""
        turns: list[str] = load(self.folder.turns) or []  # the owner of the latest start is last
        backlogs = sorted(
            self.backlogs.values(), key=lambda each: turns.index(each.owner) if each.owner in turns else -1
        )
        gpus = inventory.last_seen(self.folder).gpus
        holders = [(task, definition) for task in self.running if (definition := task.definition())]
        occupants = [occupancy.of_task(*holder) for holder in holders]
        layouts, owners = [each.layout for each in backlogs], [each.owner for each in backlogs]
        occupants += occupancy.of_gpus_out_of_reach(layouts, gpus, owners, occupants)
        occupants += occupancy.of_unusable_gpus(self.gpu_check.unusable())
        others = [definition for _, definition in holders]
        for key, share in next_starts([backlog.ready() for backlog in backlogs], occupants):
            if not self.gpu_check.clears(share, others):
                break
            array = cast(QueuedArray, key)
            definition = occupancy.with_share(array.next_definition(), share)
            task = Task.named(self.folder, definition["owner"], definition["id"])
            if task.spec_file.exists():
                array.mark_started()
                return False
            definition = occupancy.with_master_port(admission.with_devices(definition, gpus), others)
            if not service.may_start_tasks(self.folder) or not self._start(task, definition):
                break
            array.mark_started()
            others.append(definition)
            if turns[-1:] != [definition["owner"]]:
                turns = [*(owner for owner in turns if owner != definition["owner"]), definition["owner"]]
                save(self.folder.turns, turns)
        return True

    def _start(self, task: Task, definition: Json) -> bool:
        """Makes the task and its supervisor, or returns false if another shim has just claimed its GPUs."""
        try:
            held = claims.take(definition["gpus"], definition["owner"])
        except Refusal:
            return False
        try:
            admission.prepare_folder(task, definition["files"])
            # Locked before it exists, or the daemon could give it a supervisor that lacks the claims.
            with open_lock(task.path) as lock:
                save(task.spec_file, definition)
                self.running.append(task)
                self.supervisors.start(task, lock, held)
        finally:
            claims.release(held)
        return True
