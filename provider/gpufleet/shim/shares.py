"""Picks a task's share of a host. The planner goes by the same rules, so they do no I/O.

A layout lists a host's blocks as one stack splits it, and a request says how much of that a task takes.
"""

from __future__ import annotations

from typing import Collection, Iterable, Iterator, Sequence

from .rules import Json, conflict


def pick_share(layout: Json, request: Json, held: Sequence[Json]) -> Json | None:
    """Returns the best share for the request beside the shares that are held, or None if it has no room.

    Nothing else in the shim reads a request, so a new way to ask for a share needs only a case here.
    """
    free = set(range(len(layout["blocks"]))) - busy_blocks(layout, held)
    if len(free) < request["blocks"]:
        return None
    return share_of(layout, choose_blocks(layout, free, request["blocks"]))


def share_of(layout: Json, numbers: Iterable[int]) -> Json:
    """Returns the share that is made of these blocks."""
    taken, blocks = tuple(sorted(numbers)), layout["blocks"]
    return {
        "blocks": taken,
        "gpus": tuple(sorted(gpu for number in taken for gpu in blocks[number]["gpus"])),
        "cpus": tuple(sorted(cpu for number in taken for cpu in blocks[number]["cpus"])),
        "memory_mib": layout["block_memory_mib"] * len(taken),
        "whole_host": len(taken) == len(blocks),
    }


def busy_blocks(layout: Json, held: Sequence[Json]) -> set[int]:
    """Returns the blocks that the shares hold, also if they were made from another layout."""
    if not held:
        return set()
    numbers = range(len(layout["blocks"]))
    blocks = (share_of(layout, [number]) for number in numbers)
    busy = {number for number, block in enumerate(blocks) if any(conflict(block, share) for share in held)}
    memory = sum(share["memory_mib"] for share in held)
    # Each block's memory was rounded down, by less than 1 MiB. Any task at all rules out the whole host.
    needed = max(1, -(-memory // (layout["block_memory_mib"] + 1)))
    spare = [number for number in numbers if number not in busy]
    return busy | set(spare[: max(0, needed - len(busy))])


def choose_blocks(layout: Json, free: Collection[int], count: int) -> tuple[int, ...]:
    """Returns the `count` free blocks that span the fewest islands and NUMA nodes.

    Among equals, it returns those that leave the largest aligned ranges.
    """
    spare, total = _bits(free), len(layout["blocks"])

    def preference(numbers: Sequence[int]) -> tuple[object, ...]:
        blocks = [layout["blocks"][number] for number in numbers]
        islands = {block["island"] if block["island"] is not None else ~n for n, block in enumerate(blocks)}
        taken = _bits(numbers)
        ranges = [*_aligned_ranges(spare & ~taken, total), *_aligned_ranges(taken, total)]
        numa_nodes = {block["numa_node"] for block in blocks}
        return (len(islands), len(numa_nodes), [-n for n in ranges], numbers[-1] - numbers[0], numbers)

    return min(_windows(layout["blocks"], sorted(free), count), key=preference)


def _windows(blocks: Sequence[Json], free: list[int], count: int) -> Iterator[tuple[int, ...]]:
    """Yields each row of `count` free blocks, over the host and within each island."""
    islands = {blocks[number]["island"] for number in free}
    rows = [[n for n in free if blocks[n]["island"] == island] for island in islands if island is not None]
    for row in (free, *rows):
        for start in range(len(row) - count + 1):
            yield tuple(row[start : start + count])


def _bits(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def _aligned_ranges(free: int, total: int) -> list[int]:
    """Counts the free ranges of ..., 4, 2 and 1 blocks that start at a multiple of their length."""
    counts, length = [], 1
    while length <= total:
        starts = ((1 << (total // length * length)) - 1) // ((1 << length) - 1)
        counts.append(bin(free & starts).count("1"))
        free &= free >> length
        length *= 2
    return counts[::-1]
