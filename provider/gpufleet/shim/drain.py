"""Closes a host to new tasks, and opens it again.

A drain is kept in the shim's folder, which only its user can read. For the shims of the machine's other users
it has a notice, which is an empty file in /var/tmp. The kernel says whose a notice is, and keeps other users
from removing it. So that none closes a machine for ever, a notice lapses unless its shim keeps renewing it.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from .folder import Folder, Json, digest, load, locked, save, sync_folder
from .home import user_name

NOTICE_DAYS = 7
_NOTICES = Path("/var/tmp")


def find(folder: Folder) -> Json | None:
    """Returns the drain that closes the host: this shim's own, or else another user's."""
    own: Json | None = load(folder.drain)
    return own or next(filter(None, map(_of_another_user, _notices(_prefix()))), None)


def refusal(found: Json, job: str) -> str:
    return f"job {job} cannot start: {found['by']} has drained the host"


def begin(folder: Folder, by: str) -> str:
    """Drains the host. Returns why other users' shims will not know of that, or else nothing.

    Tasks are made under the same lock, so none is made once this has returned.
    """
    with locked(folder.path):
        folder.require_settings()
        if not folder.drain.exists():
            save(folder.drain, {"by": by, "at": time.time()})
            sync_folder(folder.path)
        try:
            _post_notice(notice_of(folder, load(folder.drain)))
        except OSError as error:
            return f"cannot write in {_NOTICES}: {error.strerror}"
    return ""


def end(folder: Folder) -> None:
    """Ends this shim's own drain, if it has one. The caller holds the folder's lock."""
    folder.drain.unlink(missing_ok=True)
    sync_folder(folder.path)
    _remove_old_notices(folder)


def renew_notice(folder: Folder) -> None:
    """Keeps the drain's notice in place and recent, and removes any that has no drain."""
    with suppress(OSError):
        if own := load(folder.drain):
            _post_notice(notice_of(folder, own))
        _remove_old_notices(folder)  # last, since it takes no lock, and an undo may have come between


def notice_of(folder: Folder, own: Json) -> Path:
    """Returns the path of the notice for one of this shim's drains."""
    return _NOTICES / f"{_own_prefix(folder)}{int(own['at'] * 1e6)}"


def _prefix() -> str:
    return f"gpufleet-drain-{digest(os.uname().nodename)}-"  # hosts with no disk may share the folder


def _own_prefix(folder: Folder) -> str:
    return f"{_prefix()}{digest(str(folder.path))}-"


def _post_notice(notice: Path) -> None:
    with suppress(FileExistsError):
        os.close(os.open(notice, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    os.utime(notice, follow_symlinks=False)


def _remove_old_notices(folder: Folder) -> None:
    """Removes this shim's notices of drains that have ended."""
    for notice in _notices(_own_prefix(folder)):
        own = load(folder.drain)  # after the listing, since a drain is saved before its notice
        if not own or notice != notice_of(folder, own):
            with suppress(OSError):
                notice.unlink()


def _notices(prefix: str) -> list[Path]:
    with suppress(OSError):
        return sorted(_NOTICES / name for name in os.listdir(_NOTICES) if name.startswith(prefix))
    return []


def _of_another_user(notice: Path) -> Json | None:
    """Returns the drain that a notice tells of, unless it has lapsed or is this user's."""
    try:
        file, microseconds = notice.lstat(), re.fullmatch(r".*-([0-9]{1,17})", notice.name)
    except OSError:
        return None
    if not microseconds or file.st_uid == os.getuid() or time.time() - file.st_mtime > NOTICE_DAYS * 86400:
        return None
    return {"by": user_name(file.st_uid), "at": int(microseconds[1]) / 1e6, "notice": str(notice)}
