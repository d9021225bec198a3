"""The dispatcher's supervisors. They are forked, since a GPU would idle while a new Python started."""

from __future__ import annotations

import ctypes  # noqa: F401 - each supervisor needs this and the driver, so they are loaded once
import os
import signal
import socket
from contextlib import suppress
from typing import BinaryIO, Callable, Collection

from . import dispatcher_service, process_driver, service  # noqa: F401
from .error_log import logging_errors
from .supervisor import Supervisor, supervise
from .tasks import Task


class SupervisorPool:
    def __init__(self) -> None:
        self._children: dict[int, str] = {}  # their tasks' names, by process id

    def start(self, task: Task, lock: BinaryIO, held: list[socket.socket]) -> None:
        """Starts a supervisor that inherits the task's lock and the claims on its GPUs."""

        def run() -> None:
            with lock:
                Supervisor(task).run(held)

        self._fork(task, run, {lock.fileno(), *(claim.fileno() for claim in held)})

    def replace_lost(self, tasks: list[Task]) -> None:
        """Starts a supervisor for each task that has none, which the daemon may not be there to do."""
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._children.pop(pid, None)
        for task in tasks:
            is_lost = task.path.name not in self._children.values() and task.needs_supervisor()
            if is_lost and service.may_start_tasks(task.folder):
                self._fork(task, lambda: supervise(task), ())  # noqa: B023 - it is called at once

    def _fork(self, task: Task, run: Callable[[], None], inherited: Collection[int]) -> None:
        pid = os.fork()
        if pid:
            self._children[pid] = task.path.name
            return
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for handle in map(int, os.listdir("/proc/self/fd")):
                if handle > 2 and handle not in inherited:  # above all, the dispatcher's own locks
                    with suppress(OSError):
                        os.close(handle)
            with logging_errors(task.folder):
                run()
                dispatcher_service.wake(task.folder)
        finally:
            os._exit(0)
