"""Decides which GPUs and CPUs make up each block of a host. shim/shares.py picks among the blocks."""

from collections import defaultdict
from collections.abc import Sequence

from gpufleet.model.hardware import Cpu, Gpu, HostFacts, Shape
from gpufleet.model.queues import Block, Layout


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
