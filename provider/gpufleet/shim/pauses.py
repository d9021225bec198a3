"""Keeps the queues from taking the shares that a deploy frees for its own tasks."""

from __future__ import annotations

import time
from contextlib import contextmanager, suppress
from typing import Iterator

from . import kernel, processes
from .folder import Folder, Json, load, locked, save

SECONDS = 120


@contextmanager
def pausing(folder: Folder, owner: str) -> Iterator[None]:
    """Pauses the queues while this process is in the block, and for SECONDS after that."""
    call = processes.own_identity()
    with locked(folder.path) as held:
        if held:
            _extend(folder, owner, call, is_running=True)
    try:
        yield
    finally:
        with locked(folder.path) as held:
            if held and _read(folder).get(owner, {}).get("call") == call:  # or else a delivery has ended it
                _extend(folder, owner, call, is_running=False)


def end(folder: Folder, owner: str) -> None:
    """Ends an owner's pause. The caller holds the folder's lock."""
    pauses = _read(folder)
    if pauses.pop(owner, None):
        save(folder.pauses, pauses)


def hold(folder: Folder) -> bool:
    """Returns whether any stack's pause holds."""
    return any(
        time.monotonic() < pause["until"] or (pause["is_running"] and processes.is_alive(pause["call"]))
        for pause in _read(folder).values()
        if pause["call"]["boot"] == kernel.boot_id()
    )


def _read(folder: Folder) -> Json:
    return load(folder.pauses) or {}


def _extend(folder: Folder, owner: str, call: Json, is_running: bool) -> None:
    pause = {"call": call, "is_running": is_running, "until": time.monotonic() + SECONDS}
    with suppress(OSError):  # a full disk must not keep a job from being stopped
        save(folder.pauses, {**_read(folder), owner: pause})
