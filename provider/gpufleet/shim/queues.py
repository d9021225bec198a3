"""What calls do to the stacks' queues: replace them, take entries off them, and report them."""

from __future__ import annotations

import time
from typing import Callable, Collection, Iterable, Iterator

from . import archives, commands, queue_file
from .folder import Folder, Json, delete_tree, locked, save, sync_filesystem, sync_folder
from .tasks import Task

_MANY = 100  # from here on, one sync of the filesystem is quicker than one of each file


def exist(folder: Folder) -> bool:
    return bool(queue_file.paths(folder))


def replace(folder: Folder, owner: str, layout: Json, arrays: list[Json]) -> None:
    """Replaces an owner's queue. The caller holds the folder's lock."""
    if arrays:
        header = {"owner": owner, "layout": layout, "environment": commands.login_environment()}
        queue_file.write(folder, header, arrays)
    else:
        queue_file.path_of(folder, owner).unlink(missing_ok=True)
    sync_folder(folder.queue)  # or a power cut could bring back entries that now run elsewhere


def clear(folder: Folder, is_meant: Callable[[str], bool]) -> None:
    """Deletes the queues of some owners. The caller holds the folder's lock."""
    for queue in queue_file.read_each(queue_file.paths(folder)):
        if is_meant(queue.header["owner"]):
            replace(folder, queue.header["owner"], {}, [])


def withdraw(folder: Folder, owner: str, ids: Collection[str], stopped: Collection[str] = ()) -> None:
    """Takes entries off a queue, so that each has started by now or never will.

    Those of `stopped` become tasks that the user has stopped.
    """
    path, stopped = queue_file.path_of(folder, owner), set(stopped)
    leaving = stopped.union(ids)
    if not leaving or not path.exists():
        return
    with locked(folder.path):
        for queue in queue_file.read_each([path]):
            queued = [(array, at, queue.at(at)) for array in queue.arrays() for at in array.entries]
            ended = (definition_of(queue.header, a.settings, e) for a, _, e in queued if e["id"] in stopped)
            _record_stopped(folder, ended, is_many=len(stopped) > _MANY)
            offsets = [at for _, at, entry in queued if entry["id"] in leaving]
            queue.withdraw(offsets)
            if len(offsets) == len(queued):
                path.unlink()


def definition_of(header: Json, array: Json, entry: Json) -> Json:
    """Returns an entry as a task's definition, with the share that it is reported with while it is queued."""
    return {
        **{key: header[key] for key in ("owner", "environment")},
        **{key: array[key] for key in ("share", "labels", "hostfile", "files")},
        **{key: entry[key] for key in ("id", "job")},
        "program": {**array["program"], "env": {**array["program"]["env"], **entry["env"]}},
        "from_queue": True,
    }


def _record_stopped(folder: Folder, definitions: Iterable[Json], is_many: bool) -> None:
    """Makes tasks that the user has stopped. Each status goes first, since a task with none would start."""
    status = {
        "state": "stopped",
        "reason": "stopped on request",
        "stopped_by": "user",
        "ended_at": time.time(),
    }
    drafts = []
    for definition in definitions:
        task = Task.named(folder, definition["owner"], definition["id"])
        if not task.spec_file.exists():
            delete_tree(task.path)  # what an interrupted start left
            task.path.mkdir()
            drafts.append((task.path / "draft.json", task.spec_file))
            save(task.status_file, status, durable=not is_many)
            save(drafts[-1][0], {**definition, "gpus": [], "host_vendor": None}, durable=not is_many)
    if drafts and is_many:
        sync_filesystem(folder.tasks)
    for draft, spec_file in drafts:
        draft.replace(spec_file)


def files_by_id(folder: Folder, owner: str) -> dict[str, str]:
    """Returns the digest of the files of each of an owner's entries that has any."""
    return {
        queue.at(offset)["id"]: array.settings["files"]
        for queue in queue_file.read_each([queue_file.path_of(folder, owner)])
        for array in queue.arrays()
        if array.settings["files"]
        for offset in array.entries
    }


def delete_unused_archives(folder: Folder) -> None:
    """Deletes the archives that no task or queue refers to. The caller holds the folder's lock."""
    if archives.stored(folder):
        files = queue_file.read_each(queue_file.paths(folder))
        archives.delete_unused(folder, {array.settings["files"] for each in files for array in each.arrays()})


def read_all(folder: Folder) -> list[Json]:
    """Returns every queue's arrays, each with its owner and the id and job of its entries."""
    return [
        {
            "owner": queue.header["owner"],
            **{key: array.settings[key] for key in ("share", "labels", "after")},
            "entries": [(entry["id"], entry["job"]) for entry in map(queue.at, array.entries)],
        }
        for queue in queue_file.read_each(queue_file.paths(folder))
        for array in queue.arrays()
    ]


def reports(arrays: list[Json], tasks: list[Json]) -> Iterator[Json]:
    """Yields a report for each of `read_all`'s arrays, without the entries that are among the tasks.

    An entry becomes a task before it leaves its queue. So if the tasks were read last, each is reported once.
    """
    states = {(task["owner"], task["id"]): task["state"] for task in tasks}
    for array in arrays:
        owner = array["owner"]
        yield {
            **{key: array[key] for key in ("owner", "share", "labels")},
            "blocked": any(states.get((owner, each)) != "done" for each in array["after"]),
            "entries": [entry for entry in array["entries"] if (owner, entry[0]) not in states],
        }
