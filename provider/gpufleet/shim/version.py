"""The shim's versions, and their order. A version is `REVISION-HASH`, where the hash is that of its file."""

from __future__ import annotations

import re

from .digests import short_digest

# Raised for each release that changes the shim. The first release had none, which counts as 0.
REVISION = 1


def version_of(source: bytes) -> str:
    revisions = re.findall(rb"\\nREVISION = ([0-9]+)", source)  # the bundle holds each module on one line
    return f"{int(revisions[-1]) if revisions else 0}-{short_digest(source)}"


def revision_of(version: str | None) -> int:
    revision, dash, _ = (version or "").partition("-")
    return int(revision) if dash and revision.isdigit() else 0


def is_outdated(installed: str | None, ours: str) -> bool:
    """Returns whether our shim should replace the installed one. One of a later revision stays."""
    return installed != ours and revision_of(installed) <= revision_of(ours)
