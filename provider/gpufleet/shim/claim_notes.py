"""Tells the machine's other shims whose job holds a claim.

A claim's name is frozen, so a note is a second name in the same namespace, which refers to the claim's
socket. A shim that knows nothing of notes passes over them. Anybody could make one, so it decides nothing.
"""

from __future__ import annotations

import os
import pwd
import re
import socket
from contextlib import suppress
from typing import Iterable

from . import kernel
from .claims import Claim
from .folder import Json

_MAX_NAME_BYTES = 107
_MAX_USER, _MAX_STACK = 20, 32  # the job gets the rest, which is at least 28 characters
_SAFE = "A-Za-z0-9_./=,+-"  # all shims read the kernel's table as lines of words


def post(held: list[socket.socket], definition: Json) -> list[socket.socket]:
    """Notes the task on each of its claims. The notes last until the returned sockets are closed."""
    stack = definition["labels"].get("stack", "")
    words = (_account()[:_MAX_USER], stack[:_MAX_STACK], definition["job"]) if held else ()
    text = ":".join(re.sub(f"[^{_SAFE}]", "_", word) for word in words)
    notes = []
    for claim in held:
        with suppress(OSError):  # the job runs just as well with no note
            notes.append(socket.socket(socket.AF_UNIX))
            name = f"gpufleet-note-{os.fstat(claim.fileno()).st_ino}:{text}"
            notes[-1].bind("\0" + name[:_MAX_NAME_BYTES])
    return notes


def foreign_jobs(claimed: Iterable[Claim]) -> list[Json]:
    """Returns the jobs behind those of the claims that have a note, each with its GPUs."""
    claimed = sorted(claimed)
    table, word = kernel.read("/proc/net/unix") if claimed else "", f":([{_SAFE}]*)"
    found = re.findall(f" @gpufleet-note-([0-9]+){word * 3}$", table, re.MULTILINE)
    notes = {f"socket:[{inode}]": tuple(words) for inode, *words in found}
    gpus: dict[tuple[str, ...], list[int]] = {}
    for claim in claimed:
        if claim.socket in notes:
            gpus.setdefault(notes[claim.socket], []).append(claim.gpu)
    return [
        {"gpus": held, "user": user, "stack": stack, "job": job} for (user, stack, job), held in gpus.items()
    ]


def _account() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
