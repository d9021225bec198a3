"""Chooses among a host's free blocks those that are nearest to each other in its hardware."""

from __future__ import annotations

from typing import Collection, Iterable, Iterator, Sequence

from .rules import Json


def choose_blocks(layout: Json, free: Collection[int], count: int) -> tuple[int, ...]:
    """Returns the `count` free blocks that span the fewest islands and NUMA nodes.

    Among equals, it returns those that leave the largest aligned ranges. Where GPUs differ in size, it takes
    the largest of which there are enough, so that no job gets a display card beside an idle GPU.
    """
    spare, total = _bits(free), len(layout["blocks"])

    def preference(numbers: Sequence[int]) -> tuple[object, ...]:
        blocks = [layout["blocks"][number] for number in numbers]
        islands = {block["island"] if block["island"] is not None else ~n for n, block in enumerate(blocks)}
        taken = _bits(numbers)
        ranges = [*_aligned_ranges(spare & ~taken, total), *_aligned_ranges(taken, total)]
        numa_nodes = {block["numa_node"] for block in blocks}
        return (len(islands), len(numa_nodes), [-n for n in ranges], numbers[-1] - numbers[0], numbers)

    return min(_windows(layout["blocks"], _largest(layout["blocks"], free, count), count), key=preference)


def _largest(blocks: Sequence[Json], free: Collection[int], count: int) -> list[int]:
    """Returns the free blocks of the largest size that has `count`, or else the largest of any size."""
    sizes = sorted((blocks[number]["gpu_memory_mib"] for number in free), reverse=True)
    alike = next((size for size, later in zip(sizes, sizes[count - 1 :]) if size == later), None)
    wanted = set(sizes[:count]) if alike is None else {alike}
    return sorted(number for number in free if blocks[number]["gpu_memory_mib"] in wanted)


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
