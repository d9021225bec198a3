"""Describes a host or an offer by all that decides what a job would take of it."""

from dataclasses import dataclass, replace
from functools import cached_property

from gpufleet.model.hardware import Gpu, HostFacts, Shape
from gpufleet.model.placement import Host
from gpufleet.model.requirements import Blocks
from gpufleet.scheduler.blocks import block_count
from gpufleet.scheduler.matching import compute_capability
from gpufleet.scheduler.topology import gpus_in_order, lay_out, usable_memory_mib
from gpufleet.shim.rules import Json


@dataclass(frozen=True)
class Hardware:
    """A shape and the way in which it is split."""

    shape: Shape  # its GPUs are in the order of the blocks, and have their indices only if they differ
    blocks: int
    flexible: bool
    usable_memory_mib: int
    container_disk_gb: int | None
    for_sale: bool = False

    @cached_property
    def is_mixed(self) -> bool:
        """Returns whether its GPUs differ."""
        return len(set(self.shape.gpus)) > 1

    @cached_property
    def has_slices(self) -> bool:
        return any(gpu.slice_of is not None for gpu in self.shape.gpus)

    @cached_property
    def layout(self) -> Json:
        """Returns a layout with the right amounts, and none of a certain host's topology."""
        facts = HostFacts(replace(self.shape, memory_mib=self.usable_memory_mib))
        return lay_out(self.shape, facts, self.blocks, self.flexible).as_json()


def host_hardware(host: Host) -> Hardware:
    shape, facts = host.shape, host.facts
    gpus = tuple(map(_kind, shape.gpus))
    if len(set(gpus)) > 1:
        gpus = tuple(replace(_kind(gpu), index=gpu.index) for gpu in gpus_in_order(shape, facts))
    store_gb = facts and facts.container_disk_gb
    if host.offer and store_gb and shape.disk_gb:
        store_gb = max(store_gb, shape.disk_gb)  # a job fits what was bought for it
    memory_mib = usable_memory_mib(shape, facts)
    return Hardware(
        replace(shape, gpus=gpus), host.blocks, host.flexible, memory_mib, store_gb or shape.disk_gb
    )


def offer_hardware(shape: Shape, blocks: Blocks) -> Hardware:
    """Returns the hardware of a machine that is yet to be bought. Raises if `blocks` does not divide it."""
    plain = replace(shape, gpus=tuple(map(_kind, shape.gpus)))
    count = block_count(shape, blocks)
    return Hardware(plain, count, blocks == "flexible", shape.memory_mib, shape.disk_gb, for_sale=True)


def _kind(gpu: Gpu) -> Gpu:
    """Returns the GPU without its ids and topology."""
    capability, slice_of = compute_capability(gpu), None if gpu.slice_of is None else 0
    return Gpu(gpu.vendor, gpu.name, gpu.memory_mib, compute_capability=capability, slice_of=slice_of)
