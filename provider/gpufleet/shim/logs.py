"""Rotated logs: writing, reading and following."""

from __future__ import annotations

import os
import time
import zlib
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO, Callable, Iterator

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


class Reader:
    """Reads a log as it grows, across rotations. It begins at the start, or at the last `tail` lines."""

    def __init__(self, path: Path, tail: int | None = None) -> None:
        self._path = path
        self._files = _open_after(path, None)
        if tail is not None:
            _seek_to_tail(self._files, tail)
            while len(self._files) > 1 and not _unread(self._files[0]):
                self._files.pop(0).close()

    def position(self) -> list[int]:
        """Returns how far it has read, for another reader's `seek`. It is empty while there is no log."""
        return _position(self._files[0], self._files[0].tell()) if self._files else []

    def seek(self, position: list[int]) -> bool:
        """Goes on from a position. If rotation has dropped that, it returns false and stays at the start."""
        for number, file in enumerate(self._files if position else []):
            if _position(file, position[1]) == position:
                file.seek(position[1])
                for older in self._files[:number]:
                    older.close()
                del self._files[:number]
                return True
        return not position

    def chunks(self) -> Iterator[bytes]:
        """Yields what has been written since the last call."""
        self._files += _open_after(self._path, self._files[-1] if self._files else None)
        while self._files:
            left = _unread(self._files[0])  # no more, or a fast writer would keep us here
            while left > 0 and (chunk := self._files[0].read(min(left, _CHUNK))):
                left -= len(chunk)
                yield chunk
            if len(self._files) == 1:
                return
            self._files.pop(0).close()

    def close(self) -> None:
        for file in self._files:
            file.close()


def _unread(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def _position(file: BinaryIO, offset: int) -> list[int]:
    # A new part may get the inode of one that was dropped, so the bytes before the offset count too.
    start = max(0, offset - 256)
    before = os.pread(file.fileno(), offset - start, start)
    return [os.fstat(file.fileno()).st_ino, offset, zlib.crc32(before)]


def copy(path: Path, out: BinaryIO, tail: int | None, keep_following: Callable[[], bool]) -> None:
    """Writes a log, or its last `tail` lines, to `out`, and then its new lines while `keep_following`."""
    from .frames import pause

    began = time.monotonic()
    with closing(Reader(path, tail)) as reader:
        while True:
            following = keep_following()  # asked first, so that the last lines are not missed
            out.writelines(reader.chunks())
            if not following or not pause(out, time.monotonic() - began, 0.2):
                return out.flush()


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
