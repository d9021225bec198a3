"""Gives a container its files, and its user the folders that they and the mounts need."""

from __future__ import annotations

import io
import os
import tarfile
import tempfile
import time
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Iterable, Iterator, NamedTuple

from . import container_users, kernel, uploads
from .container_users import User
from .driver import Bind, resolve
from .errors import JobError
from .folder import Json
from .runtime import Runtime
from .tasks import Task

HOSTFILE = "/etc/gpufleet/hostfile"
NO_HOME = "/nonexistent"  # Debian's name for the home of an account that must have none


class Places(NamedTuple):
    """Where a job's things are in its container, by their absolute paths."""

    user: User
    working_dir: str
    binds: list[Bind]
    uploads: list[str]
    new_folders: list[str]  # those that we make, parents first


def find_places(runtime: Runtime, container: str, image: Json, program: Json, binds: list[Bind]) -> Places:
    """Returns a job's places. For any user but root it looks into the image, in a container of that name.

    The job's own container would not tell, since Docker makes the missing folders in it, as root's.
    """
    config = image.get("Config") or {}
    name = program["user"] or config.get("User") or ""
    if name.partition(":")[0] in ("", "0", "root"):
        return _resolved(User(), config, program, binds)
    runtime.run("create", f"--name={container}", "--workdir=/", "--entrypoint=true", image["Id"])
    try:
        accounts = container_users.read_table(runtime, container, "/etc/passwd")
        places = _resolved(container_users.find(runtime, container, name, accounts), config, program, binds)
        wanted = [os.path.dirname(path) for path in [*places.uploads, *(b.target for b in places.binds)]]
        wanted += [places.working_dir, program.get("virtualenv") or "/"]
        wanted += [] if places.user.home == NO_HOME else [resolve("~", places.user.home, "/")]
        return places._replace(new_folders=_missing(runtime, container, wanted, places.binds))
    finally:
        runtime.remove(container)


def _resolved(user: User, config: Json, program: Json, binds: list[Bind]) -> Places:
    working_dir = resolve(program["working_dir"] or ".", user.home, config.get("WorkingDir") or "/")
    binds = [bind._replace(target=resolve(bind.target, user.home, working_dir)) for bind in binds]
    paths = [resolve(upload["path"], user.home, working_dir) for upload in program["uploads"]]
    return Places(user, working_dir, binds, paths, [])


def _bind_of(path: str, binds: list[Bind]) -> Bind | None:
    """Returns the innermost of the binds that hold a path."""
    holders = (bind for bind in binds if kernel.is_within(path, bind.target))
    return max(holders, key=lambda bind: len(bind.target), default=None)


def _missing(runtime: Runtime, container: str, folders: Iterable[str], binds: list[Bind]) -> list[str]:
    """Returns those of the folders and their parents that neither the image nor a bind has."""

    @lru_cache(maxsize=None)
    def is_missing(path: str) -> bool:
        bind = _bind_of(path, binds)
        if bind is None:
            return path != "/" and not runtime.entries(container, path, most=1)
        try:
            os.lstat(bind.source + path[len(bind.target) :])
        except OSError as error:  # one that is closed to us may well exist
            return isinstance(error, FileNotFoundError) and not bind.read_only
        return False

    found = set()
    for path in folders:
        while is_missing(path):
            found.add(path)
            path = os.path.dirname(path)
    return sorted(found)


def copy_in(runtime: Runtime, task: Task, definition: Json, places: Places) -> None:
    """Puts the new folders, the uploads and our own files into a task's container, before it starts."""
    container, program, user = task.unique_name, definition["program"], places.user
    folders = places.new_folders
    if program["working_dir"] and not user.uid and not runtime.entries(container, places.working_dir, most=1):
        folders = [places.working_dir]  # Docker has made it, but Podman does not
    destinations = {
        number: path
        for number, (upload, path) in enumerate(zip(program["uploads"], places.uploads))
        if not (upload["skip_if_exists"] and runtime.entries(container, path) > 1)
    }

    def mount_of(path: str) -> str:
        bind = _bind_of(path, places.binds)
        return bind.target if bind and os.path.isdir(bind.source) else "/"

    # Podman unpacks an archive into one mount, and the others would hide what belongs in them.
    for mount in sorted({"/", *map(mount_of, [*folders, *destinations.values()])}):
        with _unpacked(runtime, task, mount) as tar:
            for folder in folders:
                if mount_of(folder) == mount:
                    tar.addfile(_entry(_seen_from(mount, folder), tarfile.DIRTYPE, 0o755, user))
            own = {n: _seen_from(mount, path) for n, path in destinations.items() if mount_of(path) == mount}
            uploads.repack(task.archive, own, tar, (user.uid, user.gid))
            if mount == "/":
                _add_own_files(tar, task, definition, user)


def _seen_from(mount: str, path: str) -> str:
    return str("/" / PurePosixPath(path).relative_to(mount))


def _entry(path: str, kind: bytes, mode: int, user: User) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path[1:])
    entry.type, entry.mode, entry.mtime = kind, mode, int(time.time())
    entry.uid, entry.gid = user.uid, user.gid
    return entry


def _add_own_files(tar: tarfile.TarFile, task: Task, definition: Json, user: User) -> None:
    hostfile, text = _entry(HOSTFILE, tarfile.REGTYPE, 0o644, User()), definition["hostfile"].encode()
    hostfile.size = len(text)
    tar.addfile(hostfile, io.BytesIO(text))
    if definition.get("peers"):
        from .peer_client import set_up_container

        set_up_container(task, definition, tar, user.uid, user.gid)


@contextmanager
def _unpacked(runtime: Runtime, task: Task, folder: str) -> Iterator[tarfile.TarFile]:
    """Yields an archive to fill, and then unpacks it into a folder of the task's container."""
    with tempfile.TemporaryFile(dir=task.path) as packed:
        with tarfile.open(fileobj=packed, mode="w") as tar:
            yield tar
        packed.seek(0)
        copied = runtime.unpack(task.unique_name, packed, folder)
    if not copied.ok:
        raise JobError(f"cannot copy its files into the container: {copied.error_text}")
