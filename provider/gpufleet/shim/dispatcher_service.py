"""Keeps the dispatcher running while there is a queue, and wakes it.

It runs from its own copy of the program, so it goes on when a stack of the first release puts its shim back.
"""

from __future__ import annotations

import signal
from contextlib import suppress

from . import processes, queue_file, version
from .folder import Folder, load, replace

START_SECONDS = 10
PASS_SECONDS = 90  # its check of the GPUs may take a minute


def is_running(folder: Folder) -> bool:
    return processes.is_alive(load(folder.dispatcher))


def is_needed(folder: Folder) -> bool:
    """Returns whether there is a queue, and no dispatcher."""
    return not is_running(folder) and bool(queue_file.paths(folder))


def command(folder: Folder) -> list[str]:
    return folder.command("dispatch", program=folder.dispatcher_program)


def install(folder: Folder, source: bytes) -> None:
    """Gives the dispatcher a program if it has none: the installed shim, unless that knows no queues."""
    if not folder.dispatcher_program.exists():
        folder.queue.mkdir(exist_ok=True)
        replace(folder.dispatcher_program, folder.program.read_bytes() if _knows_queues(folder) else source)


def upgrade(folder: Folder) -> None:
    """Brings the dispatcher to the installed shim's version. The caller holds the folder's lock."""
    if folder.dispatcher_program.exists():
        source, own = folder.program.read_bytes(), folder.dispatcher_program.read_bytes()
        if version.is_outdated(version.version_of(own), version.version_of(source)):
            end(folder)
            replace(folder.dispatcher_program, source)


def end(folder: Folder) -> None:
    """Ends the dispatcher. The caller holds the folder's lock, so it is not in the middle of a start."""
    processes.notify(load(folder.dispatcher), signal.SIGKILL)
    processes.wait_until(lambda: not is_running(folder), START_SECONDS)


def wake(folder: Folder) -> None:
    """Tells the dispatcher that something may fit now, and starts it if need be."""
    if not is_needed(folder):
        return processes.notify(load(folder.dispatcher), signal.SIGUSR1)
    daemon = load(folder.daemon)
    if (folder.read_settings() or {}).get("service") != "detached" and _knows_queues(folder):
        # As the daemon's child it is outside the login session, which systemd may empty at logout.
        processes.notify(daemon, signal.SIGUSR1)
        processes.wait_until(lambda: not is_needed(folder) or not processes.is_alive(daemon), START_SECONDS)
    if is_needed(folder):
        child = processes.detach(command(folder))
        processes.wait_until(lambda: not is_needed(folder) or child.poll() is not None, START_SECONDS)
    return None


def start_what_fits(folder: Folder) -> bool:
    """Wakes the dispatcher, and waits until it has gone through the queues. Returns whether it has."""
    if not queue_file.paths(folder):
        return True
    with suppress(OSError):  # a full disk has no room for a task either
        folder.dispatch_request.touch()
    wake(folder)
    processes.wait_until(lambda: not folder.dispatch_request.exists() or not is_running(folder), PASS_SECONDS)
    return not folder.dispatch_request.exists()


def _knows_queues(folder: Folder) -> bool:
    return version.revision_of(folder.installed_version()) > 0
