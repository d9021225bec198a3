"""Lets one provider process of an operation read the sets that another has filled.

Once `--replace` has taken in the provider itself, the engine sends the deletes of older records to a second
process. That has seen no check, and would take them for a `destroy`.
"""

import hashlib
import os
import pickle
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

PREFIX = "gpufleet-declared-"


class SharedSets:
    """Sets that only grow, in a file that is named for the operation and for the process that writes it."""

    def __init__(self, operation: str) -> None:
        self._operation = hashlib.sha256(operation.encode()).hexdigest()[:16]
        self._lock = threading.Lock()
        self._file: str | None = None
        self._written: dict[str, set[Any]] = defaultdict(set)

    def write(self, sets: Mapping[str, set[Any]]) -> None:
        """Appends what is new in the sets."""
        with self._lock:
            if self._file is None:
                for path in (path for path, _, is_live in _files() if not is_live):
                    path.unlink(missing_ok=True)  # the engine kills a provider, which so can't clean up
                handle, self._file = tempfile.mkstemp(prefix=f"{PREFIX}{self._operation}-{os.getpid()}-")
                os.close(handle)
            new = {name: items - self._written[name] for name, items in sets.items()}
            with open(self._file, "ab") as file:
                file.write(pickle.dumps(new))
            for name, items in new.items():
                self._written[name] |= items

    def read_into(self, sets: Mapping[str, set[Any]]) -> None:
        """Adds what another live process of this operation has written, unless this is one that writes."""
        for path, operation, is_live in () if self._file else _files():
            if is_live and operation == self._operation:
                with path.open("rb") as file, suppress(EOFError):
                    while new := pickle.load(file):
                        for name, items in new.items():
                            sets[name].update(items)


def _files() -> Iterator[tuple[Path, str, bool]]:
    """Yields each of this user's files, with its operation and whether its process still runs."""
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*-*-*"):
        operation, pid, _ = path.name.removeprefix(PREFIX).split("-", 2)
        with suppress(FileNotFoundError):
            if path.lstat().st_uid == os.getuid():
                yield path, operation, _runs(int(pid))


def _runs(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
