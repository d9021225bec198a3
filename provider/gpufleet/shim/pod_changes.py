"""Puts a job's folders, files and volumes in their places on a pod, and takes them away again.

A pod allows no mounts, and its next job gets the same filesystem. So each path is noted before it is
changed, and what the image had there is set aside until the job has ended.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress

from . import commands, kernel, pod, uploads
from .errors import JobError
from .folder import Json
from .tasks import Task

_TRANSFER_SECONDS = 3600


def move(source: str, target: str) -> None:
    """Moves a file or folder with its owners. One from an image's layer can only be copied and deleted."""
    try:
        os.rename(source, target)
    except OSError:
        _transfer(["mv"], source, target)


def copy(source: str, target: str, as_hard_links: bool) -> None:
    _transfer(["cp", "-al" if as_hard_links else "-a"], source, target)


def _transfer(command: list[str], source: str, target: str) -> None:
    """Runs the command so that the target appears only once it is whole."""
    draft = f"{target}.gpufleet-part"
    delete(draft)  # of one that was cut short
    done = commands.run([*command, source, draft], _TRANSFER_SECONDS)
    if not done.ok:
        delete(draft)
        raise OSError(done.error_text)
    os.rename(draft, target)


def delete(path: str) -> None:
    """Deletes whatever is at a path. It follows no link, so it never reaches into a volume."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        os.unlink(path)


def _give(path: str, user: Json) -> None:
    with suppress(PermissionError):  # a network filesystem may have no owners
        os.lchown(path, user["uid"], user["gid"])


def _located(path: str) -> str:
    """Returns where an entry really is. One that is a link stands for itself."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


class Changes:
    """What one attempt of a task has changed. What it writes on the pod's volume stays there."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._file, self._aside = task.path / "changes", task.path / "aside"
        # Each path in the order of its change, with where the image's own is kept if there was one.
        lines = kernel.read(self._file).splitlines()
        self._paths: dict[str, str | None] = dict(json.loads(line) for line in lines if line.endswith("]"))

    def exist(self) -> bool:
        return bool(self._paths)

    def will_delete(self, real_path: str) -> bool:
        while real_path != "/" and real_path not in self._paths:
            real_path = os.path.dirname(real_path)
        return real_path != "/"

    def link(self, path: str, source: str, user: Json) -> None:
        self.make_folder(os.path.dirname(path), user)
        if os.path.realpath(path) != source:
            self._vacate(path)
            os.symlink(source, path)

    def make_folder(self, path: str, user: Json) -> None:
        """Makes a folder and its parents for the user, but for those that exist."""
        if not os.path.isdir(path):
            if os.path.lexists(path):
                raise JobError(f"cannot make the folder {path}, where there is a file")
            self.make_folder(os.path.dirname(path), user)
            self._vacate(path)
            os.mkdir(path)
            os.chmod(path, 0o755)
            _give(path, user)

    def expect(self, path: str) -> None:
        """Notes a path that the job itself may make."""
        if not os.path.lexists(path):
            self._vacate(path)

    def unpack(self, destinations: dict[int, str], user: Json) -> None:
        """Copies the uploads over what the image has, as into a container."""
        for path, entry, content in uploads.entries(self._task.archive, destinations):
            if entry.isdir():
                is_new = not os.path.isdir(path)
                self.make_folder(path, user)
                if is_new:
                    os.chmod(path, entry.mode & 0o777)
                continue
            self.make_folder(os.path.dirname(path), user)
            if os.path.isdir(path) and not os.path.islink(path):
                raise JobError(f"cannot copy a file to {path}, which is a folder")
            self._vacate(path)
            uploads.write(path, entry, content)
            _give(path, user)

    def undo(self) -> None:
        """Puts back what the image had. It may be cut short, and called again."""
        for path, kept in reversed(list(self._paths.items())):
            # A folder above it that has become a link may lead into a volume.
            if _located(path) != path or (kept and not os.path.lexists(kept)):
                continue
            delete(path)
            if kept and os.path.isdir(os.path.dirname(path)):
                move(kept, path)
        self._file.unlink(missing_ok=True)

    def _vacate(self, path: str) -> None:
        """Frees a path for the job, so that `undo` will clear it."""
        path = _located(path)
        if self.will_delete(path) or kernel.is_within(path, pod.VOLUME_FOLDER):
            if os.path.lexists(path):
                os.unlink(path)
            return
        kept = str(self._aside / str(len(self._paths))) if os.path.lexists(path) else None
        if os.path.isdir(path):
            self._check_movable(path)
        self._paths[path] = kept
        with self._file.open("a") as notes:
            notes.write(json.dumps([path, kept]) + "\n")
        if kept:
            self._aside.mkdir(exist_ok=True)
            move(path, kept)

    def _check_movable(self, path: str) -> None:
        needed = [pod.FOLDER, str(self._task.folder.path), *(mount.path for mount in kernel.mounts())]
        if held := next((each for each in needed if kernel.is_within(each, path)), None):
            raise JobError(f"cannot replace {path}, since the pod needs {held}: choose another path")
