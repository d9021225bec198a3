"""Decides which GPUs and CPUs make up each block of a host, and which free blocks a job should get."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpufleet.model.hardware import Cpu, Gpu, HostFacts, Shape
from gpufleet.model.tasks import Share


@dataclass(frozen=True)
class Block:
    """One of a host's equal parts."""

    gpus: tuple[int, ...]
    cpus: tuple[int, ...]
    numa_node: int | None = None
    island: int | None = None


@dataclass(frozen=True)
class Layout:
    """A host's blocks. Neighbours in the hardware have neighbouring numbers."""

    blocks: tuple[Block, ...]
    block_memory_mib: int

    def share(self, numbers: Iterable[int]) -> Share:
        """Returns the share that is made of these blocks."""
        taken = tuple(sorted(numbers))
        return Share(
            blocks=taken,
            gpus=tuple(sorted(gpu for number in taken for gpu in self.blocks[number].gpus)),
            cpus=tuple(sorted(cpu for number in taken for cpu in self.blocks[number].cpus)),
            memory_mib=self.block_memory_mib * len(taken),
            whole_host=len(taken) == len(self.blocks),
        )


def lay_out(shape: Shape, facts: HostFacts | None, count: int) -> Layout:
    """Splits a host into `count` blocks. It depends on the hardware alone, never on what runs."""
    gpus = _sort_gpus(_gpus_of(shape, facts))
    size = len(gpus) // count
    groups = [gpus[number * size : (number + 1) * size] for number in range(count)]
    cpus = _sort_cpus(_cpus_of(shape, facts))
    size = shape.cpus // count
    if size * count > len(cpus):
        size = 0  # the host has fewer than its offer said, so nobody is pinned
    numa_nodes = [group[0].numa_node if group else cpus[i * size].numa_node for i, group in enumerate(groups)]
    blocks = (
        Block(tuple(gpu.index for gpu in group), ids, numa_node, group[0].island if group else None)
        for group, numa_node, ids in zip(
            groups, numa_nodes, _assign_cpus(cpus, numa_nodes, size), strict=True
        )
    )
    return Layout(tuple(blocks), shape.memory_mib // count)


def _gpus_of(shape: Shape, facts: HostFacts | None) -> Sequence[Gpu]:
    gpus = facts.shape.gpus if facts and len(facts.shape.gpus) == len(shape.gpus) else shape.gpus
    if len({gpu.index for gpu in gpus}) == len(gpus):
        return gpus
    return [Gpu(gpu.vendor, gpu.name, gpu.memory_mib, index) for index, gpu in enumerate(gpus)]


def _cpus_of(shape: Shape, facts: HostFacts | None) -> Sequence[Cpu]:
    if facts and facts.cpus:
        return facts.cpus
    return [Cpu(number) for number in range(max(1, (facts.shape if facts else shape).cpus))]


def _sort_gpus(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs in index order, but with each NUMA node's in a row, and within it each island's."""
    by_index = sorted(gpus, key=lambda gpu: gpu.index)
    numa_starts = {gpu.numa_node: gpu.index for gpu in reversed(by_index)}
    island_starts: dict[int | None, int] = {
        gpu.island: gpu.index for gpu in reversed(by_index) if gpu.island is not None
    }
    return sorted(by_index, key=lambda g: (numa_starts[g.numa_node], island_starts.get(g.island, g.index)))


def _sort_cpus(cpus: Sequence[Cpu]) -> list[Cpu]:
    """Returns the CPUs by NUMA node, with the threads of each core in a row."""
    by_id = sorted(cpus, key=lambda cpu: cpu.id)
    starts: dict[tuple[int | None, int | None], int] = {
        (cpu.numa_node, cpu.core): cpu.id for cpu in reversed(by_id) if cpu.core is not None
    }
    return sorted(by_id, key=lambda c: (c.numa_node or 0, starts.get((c.numa_node, c.core), c.id)))


def _assign_cpus(cpus: list[Cpu], numa_nodes: list[int | None], size: int) -> list[tuple[int, ...]]:
    """Returns `size` CPUs for each block: from its own NUMA node, and only then from what others left."""
    left: dict[int | None, list[int]] = defaultdict(list)
    for cpu in cpus:
        left[cpu.numa_node].append(cpu.id)
    nearby = []
    for numa_node in numa_nodes:
        nearby.append(left[numa_node][:size])
        del left[numa_node][:size]
    spare = (cpu for ids in left.values() for cpu in ids)
    return [(*near, *(next(spare) for _ in range(size - len(near)))) for near in nearby]


def choose_blocks(layout: Layout, free: Collection[int], count: int) -> tuple[int, ...]:
    """Returns the `count` free blocks that span the fewest islands and NUMA nodes.

    Among equals, it returns those that leave the largest aligned ranges.
    """
    spare = _bits(free)

    def preference(numbers: Sequence[int]) -> tuple[object, ...]:
        blocks = [layout.blocks[number] for number in numbers]
        islands = {block.island if block.island is not None else ~n for n, block in enumerate(blocks)}
        taken, total = _bits(numbers), len(layout.blocks)
        ranges = [*_aligned_ranges(spare & ~taken, total), *_aligned_ranges(taken, total)]
        numa_nodes = {block.numa_node for block in blocks}
        return (len(islands), len(numa_nodes), [-n for n in ranges], numbers[-1] - numbers[0], numbers)

    return min(_windows(layout, sorted(free), count), key=preference)


def _windows(layout: Layout, free: list[int], count: int) -> Iterator[tuple[int, ...]]:
    """Yields each row of `count` free blocks, over the host and within each island."""
    islands = {layout.blocks[number].island for number in free}
    rows = [
        [n for n in free if layout.blocks[n].island == island] for island in islands if island is not None
    ]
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
        counts.append((free & starts).bit_count())
        free &= free >> length
        length *= 2
    return counts[::-1]
