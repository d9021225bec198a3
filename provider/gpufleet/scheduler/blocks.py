"""Splits hosts into blocks: how many there are, how many equal ones a job takes, and which are busy."""

from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.backends import capabilities
from gpufleet.model.hardware import Shape
from gpufleet.model.offers import Offer
from gpufleet.model.placement import Host
from gpufleet.model.requirements import Blocks, Requirements, Span
from gpufleet.scheduler.matching import (
    Mismatch,
    kind_mismatch,
    nominal_memory_mib,
    shared_disk_mismatch,
    size_mismatch,
)
from gpufleet.scheduler.topology import first_vendors_gpus, has_slices, host_layout
from gpufleet.shim import shares


def is_tpu(shape: Shape) -> bool:
    return any(gpu.vendor == "google" for gpu in shape.gpus[:1])


def has_fixed_disk(offer: Offer) -> bool:
    """Returns whether the offer's root disk has one size, which no job can make larger."""
    return capabilities(offer.backend).fixed_disks or is_tpu(offer.shape)


def divisible(shape: Shape, blocks: Blocks) -> bool:
    """Returns whether the shape can be split into that many equal blocks."""
    if isinstance(blocks, str) or is_tpu(shape):
        return True
    gpus = first_vendors_gpus(shape.gpus)
    # Somebody else may cut a GPU at any time, which must not stop the stack.
    gpus_divide = len(gpus) >= blocks if has_slices(gpus) else len(gpus) % blocks == 0
    return gpus_divide and shape.cpus % blocks == 0


def block_count(shape: Shape, blocks: Blocks) -> int:
    """Returns how many blocks the shape is split into. Raises if `blocks` does not divide it."""
    if is_tpu(shape):
        return 1
    if blocks == "flexible":
        return max(1, len(shape.gpus))
    gpus = len(first_vendors_gpus(shape.gpus))
    if blocks == "auto":
        return max(1, min(shape.cpus, gpus or shape.cpus))
    if not divisible(shape, blocks):
        counts = [str(count) for count in range(1, shape.cpus + 1) if divisible(shape, count)]
        raise GpufleetError(
            f"{shape.cpus} CPUs and {gpus} GPUs cannot be split into {blocks} equal blocks: "
            f"set `blocks` to {', '.join(counts)}, auto or flexible"
        )
    return blocks


def blocks_needed(
    requirements: Requirements, shape: Shape, blocks: int, whole: bool = False
) -> int | Mismatch:
    """Returns the fewest like blocks that meet the requirements, all of them for `whole`, or why none do."""
    if mismatch := kind_mismatch(requirements, shape) or shared_disk_mismatch(requirements, shape.disk_gb):
        return mismatch
    amounts = _amounts(requirements, shape, blocks)
    enough = max(1, *(-(-(span.min or 0) // max(1, size)) for span, size in amounts))
    count = blocks if whole else min(blocks, enough)
    mismatch = _share_mismatch(requirements, shape, blocks, count)
    allowed = min(
        (span.max // size for span, size in amounts if span.max is not None and size), default=count
    )
    if mismatch and not whole and 0 < allowed < count:
        # One maximum stops it from taking more blocks, so say what those that it may take are short of.
        short = _share_mismatch(requirements, shape, blocks, allowed) or mismatch
        return replace(short, hint=short.hint or mismatch.hint)
    return mismatch or count


def _amounts(requirements: Requirements, shape: Shape, blocks: int) -> list[tuple[Span, int]]:
    """Returns what is wanted of each resource, and how much of it a block has."""
    gpus = shape.gpus[: len(shape.gpus) // blocks]
    return [
        (requirements.cpus, shape.cpus // blocks),
        (requirements.memory_mib, shape.memory_mib // blocks),
        (requirements.gpu_count, len(gpus)),
        (requirements.gpu_total_memory_mib, sum(nominal_memory_mib(gpu.memory_mib) for gpu in gpus)),
    ]


def _share_mismatch(requirements: Requirements, shape: Shape, blocks: int, count: int) -> Mismatch | None:
    cpus, memory, gpus = (
        total // blocks * count for total in (shape.cpus, shape.memory_mib, len(shape.gpus))
    )
    return size_mismatch(requirements, cpus, memory, shape.gpus[:gpus], in_blocks(count, blocks))


def in_blocks(count: int, blocks: int) -> str:
    """Returns the end of a mismatch's wording, for `count` of a host's blocks."""
    return "" if count == blocks else " in a block" if count == 1 else f" in {count} blocks"


def busy_blocks(host: Host) -> set[int]:
    """Returns the blocks that running tasks hold, also if `blocks` was edited since they started."""
    if not host.held:
        return set()
    return shares.busy_blocks(host_layout(host).as_json(), [vars(held.share) for held in host.held])
