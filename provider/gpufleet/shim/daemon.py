"""The daemon, which works between operations: it recovers after a reboot, and checks health."""

from __future__ import annotations

import signal
import subprocess
import threading
import time
from functools import partial
from typing import Callable

from . import commands, health, inventory, logs, processes, volumes
from .alarm import Alarm
from .folder import Folder, save
from .tasks import Task

SCAN_SECONDS = 5
CHECK_SECONDS = 60


def serve(folder: Folder) -> None:
    """Starts a supervisor for each task that needs one, until the shim is uninstalled."""
    settings = folder.require_settings()
    commands.adopt_environment(settings["environment"])
    alarm = Alarm(signal.SIGUSR1)
    save(folder.daemon, processes.own_identity())
    logs.note(folder.log, f"shim {folder.installed_version()} started")
    # Threads, since a vendor tool or a disk may hang, and new tasks must not wait for that.
    for loop in (_check_health, _keep_volumes):
        threading.Thread(target=loop, args=(folder,), daemon=True).start()
    supervisors: dict[str, subprocess.Popen[bytes]] = {}
    while folder.settings.exists():
        for name in [name for name, child in supervisors.items() if child.poll() is not None]:
            del supervisors[name]
        for task in Task.all(folder):
            wanted = task.path.name not in supervisors and _logging_errors(folder, task.needs_supervisor)
            if wanted and not processes.host_is_going_down():
                supervisors[task.path.name] = processes.detach(folder.command("supervise", task.path.name))
        alarm.sleep(SCAN_SECONDS)


def _logging_errors(folder: Folder, step: Callable[[], object]) -> object:
    try:
        return step()
    except Exception as error:
        logs.note(folder.log, f"{type(error).__name__}: {error}")
        return None


def _check_health(folder: Folder) -> None:
    def check() -> None:
        found = inventory.take(folder)
        inventory.remember(folder, found)
        health.record(folder, found, folder.require_settings()["service"] == "sudo")

    health.enable_dcgm_watches()
    while True:
        _logging_errors(folder, check)
        time.sleep(CHECK_SECONDS)


def _keep_volumes(folder: Folder) -> None:
    while True:
        for mount in volumes.reports(folder):
            _logging_errors(folder, partial(volumes.restore, folder, mount["owner"], mount["volume"]))
        time.sleep(CHECK_SECONDS)
