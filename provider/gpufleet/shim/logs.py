"""Rotated logs: writing, reading and following."""

from __future__ import annotations

import os
import select
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Callable

PART_BYTES = 16 << 20
PARTS = 4
_CHUNK = 1 << 16


def _parts(path: Path) -> list[Path]:
    """Returns the paths of a log's parts, oldest first."""
    return [*(path.with_name(f"{path.name}.{age}") for age in range(PARTS - 1, 0, -1)), path]


def append(path: Path, data: bytes, limit: int = PART_BYTES) -> None:
    """Adds to a log, and rotates it at `limit` bytes.

    It drops what a full disk has no room for, since a job must not block or die of its log.
    """
    with suppress(OSError):
        if path.exists() and path.stat().st_size >= limit:
            parts = _parts(path)
            for older, newer in zip(parts, parts[1:]):
                with suppress(FileNotFoundError):
                    newer.replace(older)
        with open(path, "ab") as file:
            file.write(data)


def note(path: Path, message: str) -> None:
    """Adds a line to the shim's own log."""
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    append(path, f"{stamp} {message}\n".encode(errors="replace"), limit=1 << 18)


def copy(path: Path, out: BinaryIO, tail: int | None, keep_following: Callable[[], bool]) -> None:
    """Writes a log, or its last `tail` lines, to `out`, and then its new lines while `keep_following`."""
    files = _open_after(path, None)
    if tail is not None:
        _seek_to_tail(files, tail)
    reader = select.poll()
    reader.register(out, 0)  # wakes only when the reader has gone
    began = time.monotonic()
    while True:
        following = keep_following()  # asked first, so that the last lines are not missed
        files += _open_after(path, files[-1] if files else None)
        for file in files:
            shutil.copyfileobj(file, out)
        out.flush()
        for file in files[:-1]:
            file.close()
        del files[:-1]
        pause = min(0.01 + (time.monotonic() - began) / 10, 0.2)  # so that a short job's end is seen soon
        if not following or reader.poll(pause * 1000):
            return


def _open_after(path: Path, current: BinaryIO | None) -> list[BinaryIO]:
    """Opens the parts that are newer than `current`, oldest first."""
    known = os.fstat(current.fileno()).st_ino if current else None
    newer: dict[int, BinaryIO] = {}  # by inode, since a rotation meanwhile shows one part under two names
    for part in reversed(_parts(path)):
        with suppress(FileNotFoundError):
            file = part.open("rb")
            inode = os.fstat(file.fileno()).st_ino
            if inode == known:
                file.close()
                break
            newer[inode] = file
    return list(newer.values())[::-1]


def _seek_to_tail(files: list[BinaryIO], lines: int) -> None:
    for file in files:
        file.seek(0, os.SEEK_END)
    at_end = True
    for file in reversed(files if lines > 0 else []):
        end = file.tell()
        while end:
            start = max(0, end - _CHUNK)
            chunk = os.pread(file.fileno(), end - start, start)
            position = len(chunk) - at_end  # the log's last newline begins no line
            at_end = False
            while (position := chunk.rfind(b"\n", 0, position)) >= 0:
                lines -= 1
                if not lines:
                    file.seek(start + position + 1)
                    return
            end = start
        file.seek(0)
