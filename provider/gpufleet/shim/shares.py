"""Picks a task's share of a host. The planner goes by the same rules, so they do no I/O.

A layout lists a host's blocks as one stack splits it, and a request says how much of that a task takes.
Equal blocks are picked here, and flexible shares in flexible.py.
"""

from __future__ import annotations

from typing import Iterable, Sequence

from . import flexible
from .nearness import choose_blocks
from .rules import Json, conflict, is_unusable


def pick_share(layout: Json, request: Json, held: Sequence[Json], beside: Sequence[Json] = ()) -> Json | None:
    """Returns the best share for the request, given the shares that are held, or None if it has no room.

    `beside` are the requests of the tasks that are to start next. The share leaves them room where it can.
    """
    wanted = {gpu for other in beside if other["blocks"] for gpu in other["suitable"] or ()}
    if wanted:
        # Where GPUs differ, it first tries the blocks that none of the others depends on.
        spared = {n for n, block in enumerate(layout["blocks"]) if wanted.intersection(block["gpus"])}
        share = _pick(layout, request, held, beside, spared)
        if share:
            return share
    return _pick(layout, request, held, beside, set())


def pick_shares(layout: Json, requests: Sequence[Json], held: Sequence[Json]) -> list[Json | None]:
    """Returns a share for each of the requests, in their order, for tasks that start together.

    Those with the fewest GPUs to choose from pick first, and then the largest.
    """

    def turn(index: int) -> tuple[object, ...]:
        request = requests[index]
        return not request["blocks"], len(_suitable_gpus(layout, request)), -request["blocks"]

    order, held = sorted(range(len(requests)), key=turn), list(held)
    picked: list[Json | None] = [None] * len(requests)
    for position, index in enumerate(order):
        share = pick_share(layout, requests[index], held, [requests[i] for i in order[position + 1 :]])
        picked[index] = share
        held += [share] if share else []
    return picked


def queued_share(layout: Json, request: Json) -> Json | None:
    """Returns the share that a task has while it is queued: its part of an empty host, without its CPUs."""
    share = pick_share(layout, request, [])
    return share and {**share, "cpus": ()}


def _pick(
    layout: Json, request: Json, held: Sequence[Json], beside: Sequence[Json], spared: set[int]
) -> Json | None:
    if layout["flexible"]:
        return flexible.pick(layout, request, held, beside, spared)
    return _pick_equal_blocks(layout, request, held, spared)


def _pick_equal_blocks(layout: Json, request: Json, held: Sequence[Json], spared: set[int]) -> Json | None:
    """Returns equal blocks, with those of their GPUs that suit the request and can be used."""
    blocks, count = layout["blocks"], request["blocks"]
    usable = set(_suitable_gpus(layout, request)).difference(*(share["gpus"] for share in held))
    sizes = {n: len(usable.intersection(block["gpus"])) for n, block in enumerate(blocks)}
    free = set(sizes) - busy_blocks(layout, held) - spared
    if len(free) < count:
        return None
    # Blocks with fewer such GPUs are taken only where those with more are too few.
    fewest = sorted(sizes[n] for n in free)[-count] if request["least_gpus"] else 0
    better = [n for n in free if sizes[n] > fewest] if request["least_gpus"] else []
    rest = {n for n in free if sizes[n] >= fewest}.difference(better)
    share = share_of(layout, [*better, *choose_blocks(layout, rest, count - len(better))])
    gpus = tuple(gpu for gpu in share["gpus"] if gpu in usable)[: request["most_gpus"]]
    return {**share, "gpus": gpus} if len(gpus) >= request["least_gpus"] else None


def _suitable_gpus(layout: Json, request: Json) -> Sequence[int]:
    suitable: Sequence[int] | None = request["suitable"]
    return [gpu for block in layout["blocks"] for gpu in block["gpus"]] if suitable is None else suitable


def unusable_share(gpus: Iterable[int]) -> Json:
    """Returns the share that keeps these GPUs from every task, and holds nothing else."""
    nothing = {"blocks": (), "cpus": (), "memory_mib": 0, "whole_host": False}
    return {**nothing, "gpus": tuple(sorted(gpus)), "unusable": True}


def share_of(layout: Json, numbers: Iterable[int]) -> Json:
    """Returns the share that is made of these equal blocks."""
    taken, blocks = tuple(sorted(numbers)), layout["blocks"]
    return {
        "blocks": taken,
        "gpus": tuple(sorted(gpu for number in taken for gpu in blocks[number]["gpus"])),
        "cpus": tuple(sorted(cpu for number in taken for cpu in blocks[number]["cpus"])),
        "memory_mib": layout["block_memory_mib"] * len(taken),
        "whole_host": len(taken) == len(blocks),
    }


def busy_blocks(layout: Json, held: Sequence[Json]) -> set[int]:
    """Returns the blocks that the shares hold, also if they were made from another layout.

    Unusable GPUs hold a block only if it has no others.
    """
    if not held:
        return set()
    numbers = range(len(layout["blocks"]))
    if layout["flexible"]:
        return set(numbers) - flexible.room(layout, held).blocks
    unusable = {gpu for share in held if is_unusable(share) for gpu in share["gpus"]}
    held = [share for share in held if not is_unusable(share)]
    blocks = [share_of(layout, [number]) for number in numbers]
    overlapped = [{n for n in numbers if conflict(blocks[n], share)} for share in held]
    busy = {n for each in overlapped for n in each}
    busy |= {n for n in numbers if blocks[n]["gpus"] and unusable.issuperset(blocks[n]["gpus"])}
    memory = sum(_memory_of(s, len(each) * layout["block_memory_mib"]) for s, each in zip(held, overlapped))
    # Each block's memory was rounded down, by less than 1 MiB. Any task at all rules out the whole host.
    needed = max(bool(held), -(-memory // (layout["block_memory_mib"] + 1)))
    spare = [number for number in numbers if number not in busy]
    return busy | set(spare[: max(0, needed - len(busy))])


def _memory_of(share: Json, of_its_blocks: int) -> int:
    """Returns the memory that a share counts for, given that of the blocks that it overlaps.

    The CPUs of equal blocks tell their part of the host. The first release gave them that part of more memory
    than there is: the catalog's, or the machine's in a container.
    """
    memory: int = share["memory_mib"]
    return min(memory, of_its_blocks) if share["cpus"] and not share.get("flexible") else memory
