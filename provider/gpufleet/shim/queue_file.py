"""The file that holds one stack's queue. docs/jobs.md describes its lines.

An entry leaves by a change of one byte in place. That is atomic, needs no room on the disk, and costs the
same however long the queue is. Only a holder of the folder's lock writes.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator, NamedTuple

from .errors import Refusal
from .folder import Folder, Json, entry_name, replace

FORMAT = 1
_ARRAY, _QUEUED, _LEFT = b"#", b"+", b"-"


class Array(NamedTuple):
    offset: int
    settings: Json  # all of a TaskArray but its entries
    entries: list[int]  # the offsets of those that are queued


def path_of(folder: Folder, owner: str) -> Path:
    return folder.queue / f"{entry_name(owner, owner)}.queue"


def paths(folder: Folder) -> list[Path]:
    return sorted(folder.queue.glob("*.queue"))


def write(folder: Folder, header: Json, arrays: Iterable[Json]) -> None:
    """Replaces the queue of the header's `owner`."""
    lines = [_first_line(), _line(b"", header)]
    for array in arrays:
        lines.append(_line(_ARRAY, {key: value for key, value in array.items() if key != "entries"}))
        lines += [_line(_QUEUED, entry) for entry in array["entries"]]
    replace(path_of(folder, header["owner"]), b"".join(lines))


def read_each(files: Iterable[Path]) -> Iterator[QueueFile]:
    """Yields those of the files that exist. Each is open until the next is asked for."""
    for path in files:
        try:
            file = path.open("rb")
        except FileNotFoundError:
            continue
        with file:
            yield QueueFile(path, file)


def _first_line() -> bytes:
    return _line(b"", {"format": FORMAT, "stamp": os.urandom(8).hex()})


def _line(mark: bytes, value: Json) -> bytes:
    return mark + json.dumps(value).encode() + b"\n"


class QueueFile:
    """An open queue. Its `stamp` changes whenever a call changes it, which tells a reader to start afresh."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        first = self._parse(file.readline())
        if first["format"] > FORMAT:
            raise Refusal(
                f"{path} has format {first['format']}, and this gpufleet reads only up to format {FORMAT}: "
                "upgrade pulumi-gpufleet"
            )
        self.stamp: str = first["stamp"]
        self.header = self._parse(file.readline())  # the owner, its layout and its login's environment
        self._start = file.tell()

    def arrays(self) -> list[Array]:
        """Returns the arrays that have an entry left, in order."""
        found, offset = [], self._file.seek(self._start)
        for line in self._file:
            if line.startswith(_ARRAY):
                found.append(Array(offset, self._parse(line[1:]), []))
            elif line.startswith(_QUEUED):
                found[-1].entries.append(offset)
            offset += len(line)
        return [array for array in found if array.entries]

    def at(self, offset: int) -> Json:
        """Returns an entry, or an array's settings."""
        self._file.seek(offset + 1)
        return self._parse(self._file.readline())

    def mark_started(self, offset: int) -> None:
        """Takes off an entry that is a task now. A power cut may undo this, but the task outranks it."""
        with self.path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), _LEFT, offset)

    def withdraw(self, offsets: Iterable[int]) -> None:
        """Takes off these entries for good, and also those that were marked as started."""
        with self.path.open("r+b", buffering=0) as file:
            file.write(_first_line())
            for offset in offsets:
                os.pwrite(file.fileno(), _LEFT, offset)
            os.fsync(file.fileno())

    def _parse(self, line: bytes) -> Json:
        try:
            return dict(json.loads(line))
        except ValueError as error:
            raise Refusal(f"{self.path} is damaged ({error}): delete it, and run `pulumi up`") from error
