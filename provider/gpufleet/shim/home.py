"""Tells why the shim's folder cannot be used, and how to mend that."""

from __future__ import annotations

import errno
import os
import pwd
from contextlib import suppress

from . import kernel
from .folder import Folder


def user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def obstacle(folder: Folder) -> str:
    """Returns why nothing can be written in the folder, or else nothing. Finding that out writes nothing."""
    cause = _cause(folder)
    return cause and f"gpufleet keeps its files in {folder.path}, but {cause}"


def explain(folder: Folder, error: OSError) -> str:
    """Returns the message for an error. It names the cause and the fix where the folder is at fault."""
    if error.filename and not kernel.is_within(os.fsdecode(error.filename), folder.path):
        return str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        what = "that disk is full" if error.errno == errno.ENOSPC else "the user's quota there is used up"
        return f"gpufleet keeps its files in {folder.path}, but {what}: free some space, and try again"
    return obstacle(folder) or str(error)


def _cause(folder: Folder) -> str:
    path, user = kernel.nearest_existing(folder.path), user_name(os.getuid())
    if not path.is_dir():
        return f"{path} is not a folder: remove it, or give {user} another home"
    if path not in (folder.path, folder.path.parent) and os.access(path, os.X_OK):
        return f"{folder.path.parent} does not exist: make it for {user}, or log in as another user"
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return f"{path} is on a read-only filesystem: make that writable, or give {user} a home on another"
    if os.access(path, os.W_OK | os.X_OK):
        return ""
    owner = path.stat().st_uid
    if owner == os.getuid():
        return f"{user} may not write in {path}: run `chmod u+rwx` on it"
    return f"{path} belongs to {user_name(owner)}: have it given to {user}, or log in as another user"
