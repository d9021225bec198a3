"""Which of the things that carry gpufleet's tags no resource in state accounts for."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpufleet.model.cloud import AuxResource, Disk, Group, Machine, Ref
from gpufleet.planning.nodes.discovery import has_ended

# Other helpers, such as firewall rules, serve all of a region's machines, and a cloud may not say so.
_KINDS_THAT_SHOW_THEIR_USE = ("address", "interface", "os-disk", "scale-set")

CloudResource = Machine | Disk | Group | AuxResource


@dataclass(frozen=True)
class RegionListing:
    """What one region holds."""

    machines: tuple[Machine, ...] = ()
    disks: tuple[Disk, ...] = ()
    groups: tuple[Group, ...] = ()
    aux_resources: tuple[AuxResource, ...] = ()


def key_of(ref: Ref) -> tuple[str, str, str]:
    """Some clouds give an id back in another letter case."""
    return ref.backend, ref.region, ref.id.lower()


def kind_of(thing: CloudResource) -> str:
    if isinstance(thing, AuxResource):
        return thing.kind
    return "machine" if isinstance(thing, Machine) else "volume" if isinstance(thing, Disk) else "group"


def orphans_in(
    stock: RegionListing, owned: Iterable[Ref], owners: Collection[str] | None, nodes: Sequence[Machine] = ()
) -> list[CloudResource]:
    """In an order in which they can be deleted. With no `owners`, anybody's.

    `nodes` are the machines in state. A new one may not be listed yet, and still needs its helpers.
    """
    return [thing for thing in _unaccounted(stock, owned, nodes) if owners is None or thing.owner in owners]


def _unaccounted(
    stock: RegionListing, owned: Iterable[Ref], nodes: Sequence[Machine]
) -> Iterator[CloudResource]:
    known = {key_of(ref) for ref in owned}
    live = [machine for machine in stock.machines if not has_ended(machine)]
    kept = [*nodes, *(machine for machine in live if key_of(machine.ref) in known)]
    known |= {key_of(machine.group) for machine in kept if machine.group}
    things: list[CloudResource] = [*live, *stock.disks, *stock.groups]
    yield from (thing for thing in things if key_of(thing.ref) not in known)
    present = {(machine.owner, machine.ref.backend, machine.ref.region) for machine in kept}
    for aux_resource in stock.aux_resources:
        spare = aux_resource.kind in _KINDS_THAT_SHOW_THEIR_USE and not aux_resource.in_use
        if spare or (aux_resource.owner, aux_resource.ref.backend, aux_resource.ref.region) not in present:
            yield aux_resource


def freed_since(before: RegionListing, after: RegionListing, owners: Collection[str]) -> list[AuxResource]:
    """The helpers of machines that were just terminated. No listing says whose they were beforehand."""
    used = {aux_resource.ref for aux_resource in before.aux_resources if aux_resource.in_use}
    return [
        aux_resource
        for aux_resource in after.aux_resources
        if aux_resource.ref in used
        and aux_resource.owner in owners
        and aux_resource.kind in _KINDS_THAT_SHOW_THEIR_USE
        and not aux_resource.in_use
    ]
