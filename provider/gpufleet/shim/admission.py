"""Makes the record of a new task, whether it was sent directly or comes from a queue."""

from __future__ import annotations

from . import active, archives, gpu_indices
from .errors import Refusal
from .folder import Json, reserve_room
from .tasks import Task

_FOR_EVER = {"events": ["error", "interruption"], "duration": 1 << 40}


def with_devices(definition: Json, found: list[Json]) -> Json:
    """Returns the definition with the GPUs of its share and the host's vendor."""
    wanted, gpus = definition["share"]["gpus"], {gpu["index"]: gpu for gpu in found}
    for index in wanted:
        if index not in gpus:
            name = gpu_indices.label(index)
            raise Refusal(f"job {definition['job']} was given GPU {name}, but the host has {len(gpus)} GPUs")
    vendor = found[0]["vendor"] if found else None
    return {**definition, "gpus": [gpus[index] for index in wanted], "host_vendor": vendor}


def for_any_supervisor(program: Json) -> Json:
    """Returns the program with the nearest thing to `restart_always` that the first release knows."""
    return {**program, "retry": _FOR_EVER} if program["restart_always"] else program


def prepare_folder(task: Task, files: str) -> None:
    """Makes a task's folder with its files. The task exists once its definition is saved there."""
    active.make_folder(task)
    reserve_room(task.path)
    if files:
        archives.link(task.folder, files, task.archive)
