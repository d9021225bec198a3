"""Carries several things in one stream of bytes. A frame is a line of JSON, and then `size` bytes of data."""

from __future__ import annotations

import json
import select
from typing import IO, Iterator, Tuple

from .folder import Json

Frame = Tuple[Json, bytes]

CHUNK_BYTES = 1 << 18
_MAX_HEADER_BYTES = 1 << 16
_MAX_DATA_BYTES = 1 << 26  # a report of some 100,000 tasks


def write(out: IO[bytes], header: Json, data: bytes = b"") -> None:
    out.write(json.dumps({**header, "size": len(data)}).encode() + b"\n")
    out.write(data)


def read(stream: IO[bytes]) -> Iterator[Frame]:
    """Yields the frames of a stream. Raises ValueError for one that is damaged, too large or cut short."""
    while line := stream.readline(_MAX_HEADER_BYTES):
        try:
            header = json.loads(line)
            size = header.pop("size")
        except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
            raise ValueError("a frame has no valid header") from None
        if not isinstance(size, int) or not 0 <= size <= _MAX_DATA_BYTES:
            raise ValueError("a frame has no valid size")
        data = stream.read(size)
        if len(data) < size:
            raise ValueError("a frame is cut short")
        yield header, data


def pause(out: IO[bytes], waited: float, longest: float) -> bool:
    """Flushes, sleeps, and returns whether the reader is still there.

    The sleep grows with the seconds `waited` so far, so that a short job's end is seen soon.
    """
    out.flush()
    reader = select.poll()
    reader.register(out, 0)  # wakes only when the reader has gone
    return not reader.poll(min(0.01 + waited / 10, longest) * 1000)
