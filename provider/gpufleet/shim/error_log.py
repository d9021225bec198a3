"""Keeps a long-lived process going after an error."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from . import logs
from .folder import Folder


@contextmanager
def logging_errors(folder: Folder) -> Iterator[None]:
    """Notes an error in the shim's log, and goes on after the block."""
    try:
        yield
    except Exception as error:
        logs.note(folder.log, f"{type(error).__name__}: {error}")
