"""Hashes with Python's own SHA-256 where it has one. OpenSSL's, in hashlib, adds 3 MiB to every process."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from types import ModuleType


def _lightest_module() -> ModuleType:
    for name in ("_sha2", "_sha256"):  # since Python 3.12, and before
        with suppress(ImportError):
            return import_module(name)
    return import_module("hashlib")


_sha256 = _lightest_module().sha256


def short_digest(data: bytes) -> str:
    """Returns the first 16 hex digits of the data's SHA-256."""
    return str(_sha256(data).hexdigest()[:16])
