"""An index of the active tasks, so that finding them costs the same however many have ended.

The first release makes tasks without entering them. So we set the time of `tasks/` to zero whenever the index
is complete: any folder made or deleted there changes that time, and the next reader goes through them all.
"""

from __future__ import annotations

import os
from contextlib import suppress

from . import kernel
from .errors import Refusal
from .folder import Folder, delete_tree, load, save
from .tasks import Task


def tasks(folder: Folder, is_locked: bool = True) -> list[Task]:
    """Returns the active tasks. A caller that holds the folder's lock also brings the index up to date."""
    names = _indexed(folder)
    found = []
    for task in Task.all(folder) if names is None else [Task(folder, name) for name in names]:
        if _may_be_active(task):
            found.append(task)
        elif is_locked:
            task.reserve.unlink(missing_ok=True)  # its last record is written
    if is_locked and names != [task.path.name for task in found]:
        with suppress(OSError):  # on a full disk, readers do without
            _save(folder, [task.path.name for task in found])
            os.utime(folder.tasks, (0, 0))
    return found


def make_folder(task: Task) -> None:
    """Makes a new task's empty folder, and enters it in the index. The caller holds the folder's lock."""
    names = _indexed(task.folder)
    if names is not None and task.path.name not in names:
        _save(task.folder, [*names, task.path.name])
    delete_tree(task.path)  # what an interrupted start or removal left
    task.path.mkdir(parents=True)
    if names is not None:
        os.utime(task.folder.tasks, (0, 0))


def _may_be_active(task: Task) -> bool:
    try:
        return task.is_active()
    except Refusal:  # a damaged record must not hide the other tasks
        return True


def _indexed(folder: Folder) -> list[str] | None:
    """Returns the names of all tasks that may be active, or None if the index cannot tell."""
    with suppress(OSError, Refusal):
        is_complete = folder.tasks.stat().st_mtime == 0
        index = load(folder.active)
        if is_complete and index and index["boot"] == kernel.boot_id():
            return list(index["tasks"])
    return None


def _save(folder: Folder, names: list[str]) -> None:
    save(folder.active, {"boot": kernel.boot_id(), "tasks": names}, durable=False)
