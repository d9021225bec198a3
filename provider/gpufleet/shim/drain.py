"""Closes a host to new tasks, and opens it again.

A drain is kept in the shim's folder, which only its user can read. For the shims of the machine's other users
it has a notice, which is an empty file in /var/tmp. The kernel says whose a notice is, and keeps other users
from removing it. Nothing is read from one but its name and its owner.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from .folder import Folder, Json, digest, load, locked, save, sync_folder
from .home import user_name

_NOTICES = Path("/var/tmp")


def find(folder: Folder) -> Json | None:
    """Returns the drain that closes the host: this shim's own, or else another user's."""
    own: Json | None = load(folder.drain)
    return own or next(filter(None, map(_of_another_user, _notices())), None)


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
            _post_notice(folder, load(folder.drain))
        except OSError as error:
            return f"cannot write in {_NOTICES}: {error.strerror}"
    return ""


def end(folder: Folder) -> None:
    """Ends this shim's own drain, if it has one. The caller holds the folder's lock."""
    folder.drain.unlink(missing_ok=True)
    sync_folder(folder.path)
    for notice in _notices():
        if notice.name.startswith(_own_prefix(folder)) and _owner(notice) == os.getuid():
            notice.unlink(missing_ok=True)


def renew_notice(folder: Folder) -> None:
    """Keeps a drain's notice in place, since some systems empty /var/tmp at boot, or of what is old."""
    with suppress(OSError):
        if own := load(folder.drain):
            notice = _post_notice(folder, own)
            if load(folder.drain) != own:  # it takes no lock, so an undo may have come between
                notice.unlink()


def _prefix() -> str:
    return f"gpufleet-drain-{digest(os.uname().nodename)}-"  # hosts with no disk may share the folder


def _own_prefix(folder: Folder) -> str:
    return f"{_prefix()}{digest(str(folder.path))}-"


def _post_notice(folder: Folder, own: Json) -> Path:
    notice = _NOTICES / f"{_own_prefix(folder)}{int(own['at'] * 1e6)}"
    with suppress(FileExistsError):
        os.close(os.open(notice, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    os.utime(notice, follow_symlinks=False)
    return notice


def _notices() -> list[Path]:
    prefix = _prefix()
    with suppress(OSError):
        return sorted(_NOTICES / name for name in os.listdir(_NOTICES) if name.startswith(prefix))
    return []


def _owner(notice: Path) -> int | None:
    with suppress(OSError):
        return notice.lstat().st_uid
    return None


def _of_another_user(notice: Path) -> Json | None:
    """Returns the drain that a notice tells of, unless it is this user's, who has one shim on a host."""
    owner, microseconds = _owner(notice), re.fullmatch(r".*-([0-9]{1,17})", notice.name)
    if owner is None or owner == os.getuid() or not microseconds:
        return None
    return {"by": user_name(owner), "at": int(microseconds[1]) / 1e6, "notice": str(notice)}
