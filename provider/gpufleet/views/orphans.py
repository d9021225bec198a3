"""Finds orphans: cloud resources with gpufleet's tags that no resource in state accounts for."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import AuxResource, Disk, Group, Machine, Ref
from gpufleet.planning.nodes.discovery import has_ended

# A network's other parts, such as firewall rules, serve all of a region's machines, and a cloud may not
# say so.
_KINDS_THAT_SHOW_THEIR_USE = ("address", "interface", "os-disk", "scale-set")

CloudResource = Machine | Disk | Group | AuxResource


@dataclass(frozen=True)
class RegionListing:
    """The cloud resources with gpufleet's tags in one region."""

    machines: tuple[Machine, ...] = ()
    disks: tuple[Disk, ...] = ()
    groups: tuple[Group, ...] = ()
    aux_resources: tuple[AuxResource, ...] = ()


def _key(ref: Ref) -> tuple[str, str, str]:
    return ref.backend, ref.region, ref.key


def _is_spare(aux_resource: AuxResource) -> bool:
    """Returns whether its cloud says that no machine needs it."""
    of_networks = capabilities(aux_resource.ref.backend).networks
    return not aux_resource.in_use and (aux_resource.kind in _KINDS_THAT_SHOW_THEIR_USE or not of_networks)


def kind_of(resource: CloudResource) -> str:
    """Returns the word by which users know this kind of resource."""
    if isinstance(resource, AuxResource):
        return resource.kind
    return "machine" if isinstance(resource, Machine) else "volume" if isinstance(resource, Disk) else "group"


def orphans_in(
    listing: RegionListing,
    owned: Iterable[Ref],
    owners: Collection[str] | None,
    nodes: Sequence[Machine] = (),
) -> list[CloudResource]:
    """Returns the orphans of `owners`, or anybody's with None, in an order in which they can be deleted.

    `nodes` are the machines in state. A new one may not be listed yet, and still needs its auxiliary
    resources.
    """
    return [
        resource
        for resource in _unaccounted(listing, owned, nodes)
        if owners is None or resource.owner in owners
    ]


def _unaccounted(
    listing: RegionListing, owned: Iterable[Ref], nodes: Sequence[Machine]
) -> Iterator[CloudResource]:
    """Yields the listed resources that are neither in `owned` nor needed by a machine that is."""
    known = {_key(ref) for ref in owned}
    live = [machine for machine in listing.machines if not has_ended(machine)]
    kept = [*nodes, *(machine for machine in live if _key(machine.ref) in known)]
    known |= {_key(machine.group) for machine in kept if machine.group}
    resources: list[CloudResource] = [*live, *listing.disks, *listing.groups]
    yield from (resource for resource in resources if _key(resource.ref) not in known)
    present = {(machine.owner, machine.ref.backend, machine.ref.region) for machine in kept}
    for aux_resource in listing.aux_resources:
        where = aux_resource.owner, aux_resource.ref.backend, aux_resource.ref.region
        if _is_spare(aux_resource) or where not in present:
            yield aux_resource


def freed_since(before: RegionListing, after: RegionListing, owners: Collection[str]) -> list[AuxResource]:
    """Returns the auxiliary resources of machines that were terminated between the two listings.

    No listing says beforehand which machine they belong to.
    """
    used = {aux_resource.ref for aux_resource in before.aux_resources if aux_resource.in_use}
    return [
        aux_resource
        for aux_resource in after.aux_resources
        if aux_resource.ref in used and aux_resource.owner in owners and _is_spare(aux_resource)
    ]
