"""Decides which GPUs and CPUs make up each block of a host. shim/shares.py picks among the blocks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpufleet.model.hardware import Cpu, Gpu, HostFacts, Shape
from gpufleet.model.placement import Host
from gpufleet.model.queues import Block, Flexible, Layout
from gpufleet.scheduler.matching import nominal_memory_mib
from gpufleet.shim.flexible import DEFAULTS


def host_layout(host: Host) -> Layout:
    return lay_out(host.shape, host.facts, host.blocks, host.flexible)


def lay_out(shape: Shape, facts: HostFacts | None, count: int, flexible: bool = False) -> Layout:
    """Splits a host into `count` blocks. It depends on the hardware alone, never on what runs."""
    gpus, memory_mib = gpus_in_order(shape, facts), usable_memory_mib(shape, facts)
    groups = gpus_by_block(gpus, count, flexible)
    cpus = _sort_cpus(_cpus_of(shape, facts))
    if flexible:
        gpu_blocks = tuple(_block(group, (), group[0].numa_node if group else None) for group in groups)
        default_mib = DEFAULTS["memory_mib"] * memory_mib // max(1, shape.memory_mib)
        return Layout(gpu_blocks, 0, Flexible(shape.cpus, memory_mib, tuple(cpus), default_mib))
    # A quota is of time and not of certain CPUs, so the blocks divide all that can be seen.
    has_quota = facts is not None and facts.shape.cpus < len(facts.cpus)
    size = (len(cpus) if has_quota else shape.cpus) // count
    if size * count > len(cpus):
        size = 0  # the host has fewer than its offer said, so nobody is pinned
    numa_nodes = [group[0].numa_node if group else cpus[i * size].numa_node for i, group in enumerate(groups)]
    blocks = map(_block, groups, _assign_cpus(cpus, numa_nodes, size), numa_nodes)
    return Layout(tuple(blocks), memory_mib // count)


def usable_memory_mib(shape: Shape, facts: HostFacts | None) -> int:
    """Returns the memory that shares may add up to. A machine's kernel has less than its offer says."""
    return min(shape.memory_mib, facts.shape.memory_mib) if facts else shape.memory_mib


def gpus_in_order(shape: Shape, facts: HostFacts | None) -> list[Gpu]:
    """Returns the host's GPUs in the order of its blocks."""
    gpus = _gpus_of(shape, facts)
    return sorted(_sort_gpus(gpus), key=lambda gpu: gpu.vendor != gpus[0].vendor)


def first_vendors_gpus(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs that equal blocks divide. Another vendor's, such as an integrated one, are extras."""
    return [gpu for gpu in gpus if gpu.vendor == gpus[0].vendor]


def has_slices(gpus: Sequence[Gpu]) -> bool:
    return any(gpu.slice_of is not None for gpu in gpus)


def gpus_by_block(gpus: Sequence[Gpu], count: int, flexible: bool = False) -> list[list[Gpu]]:
    """Returns the GPUs of each block, given in order. The extras are dealt to the blocks in turn."""
    divided = list(gpus) if flexible else first_vendors_gpus(gpus)
    # With MIG slices, later blocks may have one more, so that none is left over.
    dealt = len(divided) if has_slices(divided) else len(divided) // count * count
    bounds, extras = [n * dealt // count for n in range(count + 1)], gpus[len(divided) :]
    return [[*divided[bounds[n] : bounds[n + 1]], *extras[n::count]] for n in range(count)]


def _block(gpus: Sequence[Gpu], cpus: tuple[int, ...], numa_node: int | None) -> Block:
    smallest = min((nominal_memory_mib(gpu.memory_mib) for gpu in gpus), default=0)
    return Block(
        tuple(gpu.index for gpu in gpus), cpus, numa_node, gpus[0].island if gpus else None, smallest
    )


def _gpus_of(shape: Shape, facts: HostFacts | None) -> Sequence[Gpu]:
    gpus = facts.shape.gpus if facts and len(facts.shape.gpus) == len(shape.gpus) else shape.gpus
    if len({gpu.index for gpu in gpus}) == len(gpus):
        return gpus
    return [replace(gpu, index=index) for index, gpu in enumerate(gpus)]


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
