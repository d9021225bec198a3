"""Tells every provider process of an operation that a Claim is about to be made."""

import hashlib
import tempfile
from pathlib import Path
from typing import IO


class NewClaims:
    """The Claims that have been checked and not yet made, as files.

    An operation that replaces the provider has a second process, which serves only the deletes.
    """

    def __init__(self, operation: str) -> None:
        self._prefix = f"gpufleet-{hashlib.sha256(operation.encode()).hexdigest()[:16]}-"
        self._files: dict[str, IO[bytes]] = {}  # by owner

    def add(self, owner: str) -> None:
        self._files[owner] = tempfile.NamedTemporaryFile(prefix=self._prefix)  # noqa: SIM115

    def discard(self, owner: str) -> None:
        if file := self._files.pop(owner, None):
            file.close()

    def take_all(self) -> bool:
        """Returns whether there are any, and removes their files, since the operation is then to fail."""
        paths = list(Path(tempfile.gettempdir()).glob(f"{self._prefix}*"))
        for path in paths:
            path.unlink(missing_ok=True)
        return bool(paths)
