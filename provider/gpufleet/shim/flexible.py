"""Picks a share of a host with `blocks: flexible`: just the GPUs, CPUs and memory that a task asks for.

CPUs or memory that a job leaves unwritten are handed out so that they keep no job off the host:

- With GPUs, it gets their fair part of what is free, once a margin is set aside for jobs with no GPUs.
- With none, it gets the default, less whatever the free GPUs could not do without.
- Either waits only if less than `least_of` is free. Where no CPU is left over for it, it is not pinned.
"""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import NamedTuple, Sequence

from .nearness import choose_blocks
from .rules import Json, is_unusable

DEFAULTS = {"cpus": 2, "memory_mib": 8 * 1024}
_MARGIN = 8  # the margin is the default, but at most the host's amount divided by this


class Room(NamedTuple):
    """What no share holds."""

    blocks: set[int]
    cpus: int
    memory_mib: int


def room(layout: Json, held: Sequence[Json]) -> Room:
    """Returns what the shares leave free, also if they were made from another layout."""
    if any(share["whole_host"] for share in held):
        return Room(set(), 0, 0)
    gpus = {gpu for share in held for gpu in share["gpus"]}
    blocks = {n for n, block in enumerate(layout["blocks"]) if gpus.isdisjoint(block["gpus"])}
    cpus, memory = (max(0, _total(layout, key) - sum(amount_of(s, key) for s in held)) for key in DEFAULTS)
    return Room({n for n in blocks if layout["blocks"][n]["gpus"]}, cpus, memory)


def amount_of(share: Json, key: str) -> int:
    """Returns the "cpus" or the "memory_mib" that a share counts for."""
    return int(len(share["cpus"]) or share.get("unpinned_cpus", 0) if key == "cpus" else share[key])


def least_of(layout: Json, request: Json, key: str) -> int:
    """Returns the "cpus" or the "memory_mib" that must be free for a request to start."""
    total, gpus = _total(layout, key), _gpu_count(layout)
    if request["whole"]:
        return total
    if request[key] is not None:
        return int(request[key])
    if request["blocks"]:
        return _least_for_gpus(layout, request["blocks"], key)
    return _margin(layout, key) if gpus else min(_default(layout, key), total)


def at_its_least(layout: Json, request: Json) -> Json:
    """Returns the request with `least_of` written in place of what it leaves unwritten."""
    return {**request, **{key: least_of(layout, request, key) for key in DEFAULTS}}


def leaves_room(
    layout: Json, held: Sequence[Json], endless: Sequence[Json], waiting: Sequence[tuple[Json, int]]
) -> bool:
    """Returns whether the CPUs and memory that are free will do for the tasks that wait for GPUs.

    `waiting` has their requests, each with a count, and `endless` those of `held` that never end. A GPU that
    comes free brings its last task's CPUs and memory with it, so only the rest must be free now.
    """
    free, lasting = room(layout, held), room(layout, endless)
    wanted = sum(request["blocks"] * count for request, count in waiting)
    for key in DEFAULTS:
        brings = {gpu: amount_of(s, key) / len(s["gpus"]) for s in held for gpu in s["gpus"]}
        for request, _ in waiting:
            if least := least_of(layout, request, key):
                at_once = min(wanted, getattr(lasting, key) // least * request["blocks"])
                gpus = (layout["blocks"][n]["gpus"][0] for n in _suitable(layout, request, lasting.blocks))
                lacks = sorted((least / request["blocks"] - brings.get(gpu, 0) for gpu in gpus), reverse=True)
                if round(sum(max(0, lack) for lack in lacks[:at_once]), 3) > getattr(free, key):
                    return False
    return True


def pick(
    layout: Json, request: Json, held: Sequence[Json], beside: Sequence[Json], spared: set[int]
) -> Json | None:
    """Returns the share for `shares.pick_share`, with none of the `spared` blocks."""
    blocks, free = layout["blocks"], room(layout, held)
    choice = _suitable(layout, request, free.blocks - spared)
    is_short = any(least_of(layout, request, key) > getattr(free, key) for key in DEFAULTS)
    if is_short or len(choice) < request["blocks"]:
        return None
    if request["whole"] and not all(map(is_unusable, held)):
        return None
    numbers = choose_blocks(layout, choice, request["blocks"]) if request["blocks"] else ()
    cpus, memory = (_amount(layout, request, held, beside, free, key) for key in DEFAULTS)
    pinned = _choose_cpus(layout, numbers, free.blocks.difference(numbers), held, cpus)
    return {
        "blocks": tuple(sorted(numbers)),
        "gpus": tuple(sorted(gpu for number in numbers for gpu in blocks[number]["gpus"])),
        "cpus": pinned,
        "memory_mib": memory,
        "whole_host": request["whole"],
        "unpinned_cpus": 0 if pinned else cpus,
        "flexible": True,
    }


def _suitable(layout: Json, request: Json, numbers: set[int]) -> set[int]:
    if request["suitable"] is None:
        return numbers
    return {n for n in numbers if set(layout["blocks"][n]["gpus"]) <= set(request["suitable"])}


def _total(layout: Json, key: str) -> int:
    return int(layout["flexible"]["cpu_count" if key == "cpus" else key])


def _default(layout: Json, key: str) -> int:
    return DEFAULTS[key] if key == "cpus" else int(layout["flexible"]["default_memory_mib"])


def _gpu_count(layout: Json) -> int:
    return sum(bool(block["gpus"]) for block in layout["blocks"])


def _margin(layout: Json, key: str) -> int:
    return min(_default(layout, key), _total(layout, key) // _MARGIN)


def _least_for_gpus(layout: Json, count: int, key: str) -> int:
    """Returns half of what the GPUs would get of an empty host, but no more than the default."""
    fair = (_total(layout, key) - _margin(layout, key)) * count // max(1, _gpu_count(layout))
    return min(_default(layout, key), fair // 2)


def _amount(
    layout: Json, request: Json, held: Sequence[Json], beside: Sequence[Json], free: Room, key: str
) -> int:
    """Returns the "cpus" or the "memory_mib" that a request gets, given that its least is free."""
    least, count = least_of(layout, request, key), request["blocks"]
    if request["whole"] or request[key] is not None:
        return least
    available: int = getattr(free, key)
    most = available - sum(least_of(layout, other, key) for other in beside)
    # An unusable GPU keeps its part, or no task could start on it once it is back.
    unheld = len(room(layout, [share for share in held if not is_unusable(share)]).blocks)
    if not count:
        idle = max(0, unheld - sum(other["blocks"] for other in beside))
        return max(least, min(_default(layout, key), most - idle * _least_for_gpus(layout, 1, key)))
    written = [other for other in beside if other["blocks"] and other[key] is not None]
    sharers = max(count, unheld - sum(other["blocks"] for other in written))
    without_gpus = sum(least_of(layout, other, key) for other in beside if not other["blocks"])
    margin = _margin(layout, key) - sum(amount_of(share, key) for share in held if not share["gpus"])
    pool = available - sum(other[key] for other in written) - max(margin, without_gpus)
    part = pool * count // sharers
    if key == "cpus":
        if _total(layout, key) < _gpu_count(layout):
            return 0  # or the last jobs to start would be pinned to a CPU that the others use too
        threads = _threads_per_core(layout)
        if part >= 2 * threads:
            part = min(round(pool * count / sharers / threads), min(pool, most) // threads) * threads
        elif part > threads:
            part = threads
    return int(max(least, min(part, most)))


def _threads_per_core(layout: Json) -> int:
    cpus = layout["flexible"]["cpus"]
    return sum(_core(cpu) == _core(cpus[0]) for cpu in cpus) or 1


def _core(cpu: Json) -> object:
    return cpu["id"] if cpu["core"] is None else (cpu["numa_node"], cpu["core"])


def _choose_cpus(
    layout: Json, numbers: Sequence[int], idle: set[int], held: Sequence[Json], count: int
) -> tuple[int, ...]:
    """Returns `count` free CPUs in whole cores, near the GPUs of these blocks, or none if nobody is pinned.

    What those NUMA nodes lack comes from the ones that have the most to spare for each `idle` block.
    """
    cpus, blocks = layout["flexible"]["cpus"], layout["blocks"]
    taken = {cpu for share in held for cpu in share["cpus"]}
    free = [cpu for cpu in cpus if cpu["id"] not in taken]
    if len(cpus) < _total(layout, "cpus") or len(free) < count:
        return ()
    threads = _threads_per_core(layout)
    cores: dict[int | None, list[list[int]]] = {}
    for _, siblings in groupby(free, _core):
        core = list(siblings)
        cores.setdefault(core[0]["numa_node"], []).append([cpu["id"] for cpu in core])
    chosen: list[int] = []
    for numa_node, gpus in Counter(blocks[number]["numa_node"] for number in numbers).items():
        part = -(-count * gpus // (len(numbers) * threads)) * threads
        chosen += _take(cores.get(numa_node, []), min(part, count - len(chosen)), threads)
    own, waiting = ([blocks[n]["numa_node"] for n in each] for each in (numbers, idle))

    def preference(numa_node: int | None) -> tuple[bool, bool, float]:
        spare = sum(map(len, cores[numa_node]))
        return numa_node not in own, spare < count - len(chosen), -spare / (1 + waiting.count(numa_node))

    for numa_node in sorted(cores, key=preference):
        chosen += _take(cores[numa_node], count - len(chosen), threads)
    return tuple(sorted(chosen))


def _take(cores: list[list[int]], count: int, threads: int) -> list[int]:
    """Removes up to `count` CPUs from the cores. Whole cores go whole, and a rest fills a broken one."""
    taken: list[int] = []
    while cores and len(taken) < count:
        wanted = min(threads, count - len(taken))
        core = min(cores, key=lambda ids: (len(ids) < wanted, abs(len(ids) - wanted)))
        taken += core[:wanted]
        del core[:wanted]
        if not core:
            cores.remove(core)
    return taken
