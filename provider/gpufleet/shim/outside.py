"""Finds the compute processes that no shim started, on the GPUs that they keep from jobs.

Process ids can't tell ours from others': a container's processes are no descendants of ours, and a host that
is itself a container is shown ids of another namespace. But a task holds its GPUs until all of its processes
are gone. So a GPU is judged only while no task of any shim holds it, and whatever is on it then counts. That
includes what a job had another service start, such as a container by `docker run -d`.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import Callable, Iterable

from . import active, claims, commands, home, inventory, kernel, process_parsers
from .errors import Refusal
from .folder import Folder, Json
from .process_parsers import GpuProcess
from .tasks import Task

MOST_MEMORY = 0.05  # the part of a GPU's that they may hold together
READ_SECONDS = 10
FREEING_SECONDS = 15  # for a driver to free the memory of a process that has ended
MOST_LISTED = 8  # on one GPU
_NAME_LENGTH = 64
_AMD_COMPUTE = "/sys/class/kfd/kfd/proc"  # has a folder for each process that uses ROCm
# These use compute as well as graphics, as to encode or decode video.
_DESKTOP = re.compile(
    r"Xorg|Xwayland|gnome-.*|kwin.*|plasmashell|mutter.*|cinnamon|xfwm4|sway|nautilus|snapd-desktop.*"
    r"|firefox.*|chrome|chromium.*|code|sunshine|nxnode.*|dcvagent"
)


def find(folder: Folder, gpus: list[Json], spare_ended: bool) -> list[Json] | None:
    """Returns the outside processes on each GPU where they hold too much, or None if a tool doesn't answer.

    With `spare_ended`, it overlooks what may be left of a task that has just ended.
    """
    held = _held(folder, gpus)
    free = [gpu for gpu in gpus if gpu["index"] not in held and gpu["memory_mib"]]
    listed = _read(free)
    if listed is None:
        return None
    if listed:
        held |= _held(folder, gpus)  # a task may have started meanwhile
    has_unseen = any(not each["user"] for each in listed)
    freeing = _just_freed(folder) if spare_ended and has_unseen else set()
    found = []
    for gpu in (gpu for gpu in free if gpu["index"] not in held):
        on_it = [each for each in listed if each["gpu"] == gpu["index"]]
        on_it = [each for each in on_it if each["user"] or gpu["index"] not in freeing]
        if sum(each["memory_mib"] for each in on_it) > gpu["memory_mib"] * MOST_MEMORY:
            found += sorted(on_it, key=lambda each: -each["memory_mib"])[:MOST_LISTED]
    return found


def exist(folder: Folder) -> bool:
    return bool(find(folder, inventory.last_seen(folder).gpus, spare_ended=True))


def _held(folder: Folder, gpus: list[Json]) -> set[int]:
    """Returns the GPUs of every shim's tasks, and of those of ours whose supervisor has died."""
    held = {claim.gpu for claim in claims.claimed(gpus, [])}
    return held | _gpus_of(active.tasks(folder, is_locked=False) if gpus else [], lambda task: True)


def _just_freed(folder: Folder) -> set[int]:
    since = time.time() - FREEING_SECONDS
    return _gpus_of(Task.all(folder), lambda task: (task.status()["ended_at"] or 0) > since)


def _gpus_of(tasks: Iterable[Task], counts: Callable[[Task], bool]) -> set[int]:
    gpus: set[int] = set()
    for task in tasks:
        with suppress(Refusal):  # a damaged record must not hide the others
            if counts(task) and (definition := task.definition()):
                gpus.update(definition["share"]["gpus"])
    return gpus


def _read(gpus: list[Json]) -> list[Json] | None:
    """Returns the compute processes on these GPUs but for a desktop's, or None if a tool doesn't answer."""
    found: dict[tuple[int, int], Json] = {}
    for vendor in sorted({gpu["vendor"] for gpu in gpus} & {"nvidia", "amd", "intel"}):
        own = [gpu for gpu in gpus if gpu["vendor"] == vendor]
        listed = _ask(vendor, any(gpu.get("card_uuid") for gpu in own))
        if listed is None:
            return None
        indices = {_device(gpu): gpu["index"] for gpu in own}
        for each in (each for each in listed if each.device is not None and each.device in indices):
            name, gpu = _name(each.command), indices[each.device]
            if not _DESKTOP.fullmatch(name):
                record = {"gpu": gpu, "pid": each.pid, "memory_mib": each.memory_mib, "name": name}
                found[gpu, each.pid] = {**record, "user": _user(each.pid)}
    return list(found.values())


def _device(gpu: Json) -> object:
    if gpu.get("card_uuid"):
        return gpu["card_uuid"], gpu["device"]
    return gpu["uuid"] if gpu["vendor"] == "nvidia" else inventory.tool_index(gpu)


def _ask(vendor: str, has_slices: bool) -> list[GpuProcess] | None:
    if vendor == "amd":
        argv, parse = ["amd-smi", "process", "--json"], process_parsers.amd
    elif vendor == "intel":
        argv, parse = ["hl-smi"], process_parsers.gaudi
    elif has_slices:
        argv, parse = ["nvidia-smi", "-q", "-x"], process_parsers.nvidia_with_slices
    else:
        query = "--query-compute-apps=" + ",".join(process_parsers.NVIDIA_FIELDS)
        argv, parse = ["nvidia-smi", query, inventory.CSV], process_parsers.nvidia
    answer = commands.run(argv, READ_SECONDS)
    if answer.status == commands.TIMED_OUT:
        return None
    listed = list(parse(answer.text))  # whatever the status, which one failed GPU spoils
    if vendor == "amd" and os.path.isdir(_AMD_COMPUTE):  # amd-smi lists graphics too
        return [each for each in listed if os.path.exists(f"{_AMD_COMPUTE}/{each.pid}")]
    return listed


def _name(command: str) -> str:
    """Returns a program's name, without its folder or its arguments, which may be secret."""
    words = [] if command.startswith("[") or command == "N/A" else command.split()
    return "".join(filter(str.isprintable, os.path.basename(words[0])))[:_NAME_LENGTH] if words else ""


def _user(pid: int) -> str:
    """Returns whose a process is, or "" if it can't be seen. Some sandboxes give 1 for every process."""
    uid = re.search(r"^Uid:\s+([0-9]+)", kernel.read(f"/proc/{pid}/status"), re.MULTILINE)
    return home.user_name(int(uid[1])) if uid and pid != 1 else ""
