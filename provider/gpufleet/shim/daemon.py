"""The daemon, which works between operations: it recovers after a reboot, watches GPUs, and switches off."""

from __future__ import annotations

import math
import signal
import subprocess
import threading
import time

from . import active, commands, dispatcher_service, drain, health, holds, logs, processes, startup, volumes
from .alarm import Alarm
from .error_log import logging_errors
from .folder import Folder, load, locked, save
from .sampler import keep_sampling

SCAN_SECONDS = 5
_LOCK_SECONDS = 0.2
_RESTORE_SECONDS = 60


def serve(folder: Folder) -> None:
    """Starts the supervisors and the dispatcher that are needed, until the shim is uninstalled."""
    settings = folder.require_settings()
    commands.adopt_environment(settings["environment"])
    alarm = Alarm(signal.SIGUSR1)
    save(folder.daemon, processes.own_identity())
    logs.note(folder.log, f"shim {folder.installed_version()} started")
    with logging_errors(folder):
        drain.renew_notice(folder)
    # Threads, since a vendor tool or a disk may hang, and new tasks must not wait for that.
    for loop in (_check_health, keep_sampling, _keep_volumes):
        threading.Thread(target=loop, args=(folder,), daemon=True).start()
    children: dict[tuple[str, ...], subprocess.Popen[bytes]] = {}
    while folder.settings.exists():
        children = {argv: child for argv, child in children.items() if child.poll() is None}
        pause: float = SCAN_SECONDS
        with logging_errors(folder):
            if not startup.is_running(folder):  # until then the start-up does it, and more often
                startup.cut_log(folder)
            needed, must_wait = _needed_commands(folder)
            pause = _LOCK_SECONDS if must_wait else SCAN_SECONDS
            if (left := _seconds_to_power_off(folder)) > 0:
                pause = min(pause, left)
            else:
                needed.append(folder.command("power-off"))
            for argv in map(tuple, needed):
                if argv not in children and not processes.host_is_going_down():
                    children[argv] = processes.detach(argv)
        alarm.sleep(pause)


def _needed_commands(folder: Folder) -> tuple[list[list[str]], bool]:
    """Returns the commands of the processes that are missing, and whether one must wait for the lock."""
    is_starting_up = startup.is_running(folder)
    needed = [folder.command("start-up")] if is_starting_up else []
    # It never waits for the lock, whose holder may be waiting for us.
    with locked(folder.path, wait=False) as held:
        for task in active.tasks(folder, is_locked=held):
            with logging_errors(folder):
                if task.needs_supervisor():
                    needed.append(folder.command("supervise", task.path.name))
        if folder.node_settings.exists() and not is_starting_up:  # outputs may be on what a script mounts
            from . import outbox

            with logging_errors(folder):
                needed += [folder.command("send")] if outbox.is_due(folder) else []
        if not dispatcher_service.is_needed(folder):
            return needed, False
    # The lock's holder may be an install, which is about to replace the dispatcher's program.
    return ([*needed, dispatcher_service.command(folder)], False) if held else (needed, True)


def _seconds_to_power_off(folder: Folder) -> float:
    if (load(folder.power_off) or {}).get("process"):  # it went off before this boot, and left its marks
        return 0
    if not folder.node_settings.exists() or active.tasks(folder, is_locked=False):
        return math.inf
    if startup.is_running(folder):
        return math.inf
    from .idle import seconds_left

    return seconds_left(folder)


def _check_health(folder: Folder) -> None:
    with logging_errors(folder):
        processes.wait_until(lambda: not startup.is_running(folder), None)
    health.enable_dcgm_watches()
    while True:
        with logging_errors(folder):
            drain.renew_notice(folder)
            if startup.failure(folder):
                from .startup_steps import look_again

                look_again(folder)
            health.check(folder)
        time.sleep(health.CHECK_SECONDS)


def _keep_volumes(folder: Folder) -> None:
    while True:
        for mount in () if holds.is_going_off(folder) else volumes.reports(folder):
            with logging_errors(folder):
                volumes.restore(folder, mount["owner"], mount["volume"])
        time.sleep(_RESTORE_SECONDS)
