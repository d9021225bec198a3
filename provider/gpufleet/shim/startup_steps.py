"""Takes a cloud node through its start-up, in a process of its own. startup.py has the record.

It may be killed at any point, and the daemon then starts another. That one waits for a script that has been
started in this boot, and never starts it again.
"""

from __future__ import annotations

import os
import signal
import subprocess
import time

from . import commands, dispatcher_service, fabric, health, kernel, logs, pod, processes, startup
from .folder import Folder, Json, load, locked, save

UPGRADE_SECONDS = 600
SYSTEM_SECONDS = 120
MOST_REBOOTS = 3  # in a row, before a script has ended

_UPGRADERS = ("apt-daily", "apt-daily-upgrade", "dnf-automatic", "dnf-automatic-install")
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_MARKER = "gpufleet-startup"
# The exit status goes to a file, since the process that waits for it may not be its parent.
_WRAPPER = 'umask 022; "$@"; echo $? > "$0"'


def start_up(folder: Folder) -> None:
    """Takes the steps that are left in this boot, unless another process does."""
    with locked(folder.startup, wait=False) as held:
        status = startup.status(folder)
        if held and status and status["state"] == "running":
            _StartUp(folder, status).run()


def look_again(folder: Folder) -> None:
    """Clears a failure of the fabric, once that has come up after all."""
    status = startup.status(folder) or {}
    if (status.get("state"), status.get("step")) == ("failed", "fabric") and not fabric.obstacle():
        save(folder.startup_status, {**status, "state": "done", "error": "", "failure": ""})


class _StartUp:
    def __init__(self, folder: Folder, status: Json) -> None:
        self.folder, self.status = folder, status
        self.definition: Json = load(folder.startup_definition)

    def run(self) -> None:
        if (reboots := self.status.get("reboots", 0)) > MOST_REBOOTS:
            self._record(step="script")
            return self._finish(f"its startup script has rebooted it {reboots} times in a row")
        if self.status["step"] == "system":
            self._prepare_system()
            if self.definition["script"]:
                self._start_script()
        error = self._await_script() if self.status["step"] == "script" else ""
        if _is_about_to_reboot():  # the script has asked for that, and then runs again
            return None
        if not error:
            self._record(step="fabric")
            error = fabric.await_fabric()
        return self._finish(error)

    def _prepare_system(self) -> None:
        if pod.is_this_host():
            return
        if self.status["is_first"]:
            _turn_off_upgrades()
        if self.definition["script"]:  # it may need the network, or a lock that cloud-init holds
            commands.run(["systemctl", "is-system-running", "--wait"], SYSTEM_SECONDS)

    def _start_script(self) -> None:
        folder = self.folder
        for earlier in (folder.startup_exit, folder.startup_log):
            earlier.unlink(missing_ok=True)
        self._record(step="script", deadline=time.monotonic() + self.definition["seconds"])
        interpreter = [] if self.definition["script"].startswith("#!") else ["bash", "-e"]
        argv = commands.as_root(
            ["env", "DEBIAN_FRONTEND=noninteractive", *interpreter, str(folder.startup_script)]
        )
        # A file and not a pipe, so that the daemons that it starts can outlive this process.
        with folder.startup_log.open("ab") as log:
            child = subprocess.Popen(
                ["/bin/sh", "-c", _WRAPPER, str(folder.startup_exit), *argv],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, processes.MARKER: _MARKER},
                start_new_session=True,
            )
        self._record(script=processes.identity_of(child.pid))

    def _await_script(self) -> str:
        """Waits until the script has ended, and returns why it failed, if it did."""
        script = self.status.get("script")

        def has_ended() -> bool:
            startup.cut_log(self.folder)
            return not processes.is_alive(script)

        if processes.wait_until(has_ended, self.status["deadline"] - time.monotonic()):
            exit_status = kernel.read(self.folder.startup_exit)
            if exit_status:
                return "" if exit_status == "0" else f"its startup script exited with status {exit_status}"
            error = "its startup script was killed"
        else:
            error = f"its startup script did not end in {self.definition['seconds']} s (timeouts.startup)"
        processes.send(processes.family(_MARKER), signal.SIGKILL)
        return error

    def _finish(self, error: str) -> None:
        folder = self.folder
        output = commands.one_line(" | ".join(startup.output_tail(folder)[-5:]))
        failure = f"{error}: {output}" if error and output and self.status["step"] == "script" else error
        self._record(error=error, failure=failure)
        health.check(folder)  # the script may have installed the driver
        if self.status["is_first"]:
            folder.last_busy.touch()
        self._record(state="failed" if error else "done")
        logs.note(folder.log, f"start-up: {failure or 'done'}")
        dispatcher_service.wake(folder)

    def _record(self, **changes: object) -> None:
        self.status.update(changes)
        save(self.folder.startup_status, self.status)


def _is_about_to_reboot() -> bool:
    """Returns whether a shutdown has begun, or waits for a program that may delay it."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    answer = commands.run(["busctl", "get-property", *_LOGIND, "PreparingForShutdown"], timeout=5)
    return "true" in answer.text or processes.host_is_going_down()


def _turn_off_upgrades() -> None:
    """Disables the timers of unattended upgrades, and waits for any upgrade that they have begun."""

    def active(kind: str) -> list[str]:
        units = [f"{name}.{kind}" for name in _UPGRADERS]
        states = commands.run(["systemctl", "is-active", *units]).text.split()
        return [unit for unit, state in zip(units, states) if state in ("active", "activating")]

    timers = active("timer")
    if timers:
        commands.run(commands.as_root(["systemctl", "disable", "--now", *timers]))
    processes.wait_until(lambda: not active("service"), UPGRADE_SECONDS)
