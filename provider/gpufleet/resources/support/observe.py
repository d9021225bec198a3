"""Looks at everything that Offers decides on. It changes nothing."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from gpufleet.clock import Clock
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import with_retries
from gpufleet.model.access import Keyring
from gpufleet.model.capacity import CapacityPlan, Observation
from gpufleet.model.cloud import Account, Disk, Machine, Ref
from gpufleet.model.desired import DesiredState, Volume
from gpufleet.model.nodes import Node, ProbeFailed, Probes
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes import discovery
from gpufleet.planning.volumes.discovery import can_be_looked_up, tagged_disk, with_disk_users
from gpufleet.resources.volume import declare_volumes


def observe(
    wants: DesiredState,
    previous: CapacityPlan,
    *,
    owner: str,
    keys: Keyring,
    accounts: Mapping[str, Account],
    clouds: Mapping[str, Cloud],
    find_offer: discovery.FindOffer,
    clock: Clock,
) -> Observation:
    nodes = [node for fleet in wants.host_fleets for node in discovery.own_nodes(fleet, previous.nodes)]
    nodes += discovery.cloud_nodes(
        wants, accounts, _machines(previous, owner, clouds, clock), previous, find_offer
    )
    unknown = discovery.unknown_uids(wants, nodes)
    asked = [node for node in nodes if node.uid not in unknown and discovery.should_probe(node)]
    probes: Probes = {}
    version = ""
    if asked:
        from gpufleet.hosts.bundle import shim_version
        from gpufleet.hosts.probe import probe_hosts

        probes, version = probe_hosts(asked, keys, wants.timeouts.connect), shim_version()
    # A volume is looked for as it was last defined first, so that an edit can't hide its disk.
    disks = find_disks((*previous.volumes, *wants.volumes), previous.disks, owner, clouds, clock)
    declare_volumes(owner, wants.volumes)
    return Observation(
        nodes=tuple(nodes),
        probes=probes,
        impaired=_impaired(nodes, probes, clouds, clock),
        disks={name: with_disk_users(name, disk, nodes, probes, owner) for name, disk in disks.items()},
        shim_version=version,
    )


def _machines(previous: CapacityPlan, owner: str, clouds: Mapping[str, Cloud], clock: Clock) -> list[Machine]:
    calls = [
        partial(clouds[territory.account.backend].machines, region, owner)
        for territory in previous.territories
        for region in territory.regions
    ]
    return [
        machine for listed in in_parallel(lambda call: with_retries(call, clock), calls) for machine in listed
    ]


def _impaired(
    nodes: Sequence[Node], probes: Probes, clouds: Mapping[str, Cloud], clock: Clock
) -> frozenset[Ref]:
    silent: dict[str, list[Ref]] = {}
    for node in nodes:
        if node.machine and node.machine.state == "running" and isinstance(probes.get(node.uid), ProbeFailed):
            silent.setdefault(node.backend, []).append(node.machine.ref)
    calls = [partial(clouds[backend].impaired, refs) for backend, refs in silent.items()]
    return frozenset(ref for call in calls for ref in with_retries(call, clock))


def find_disks(
    volumes: Iterable[Volume],
    known: Mapping[str, Disk],
    owner: str,
    clouds: Mapping[str, Cloud],
    clock: Clock,
) -> dict[str, Disk]:
    """Of several definitions of one name, the first that has a disk counts."""
    ours: dict[tuple[str, str], list[Disk]] = {}

    def by_id(backend: str, region: str, disk_id: str) -> Disk | None:
        return with_retries(partial(clouds[backend].find_disk, region, disk_id), clock)

    def find(volume: Volume) -> Disk | None:
        where = volume.backend, volume.region
        if volume.volume_id:
            return by_id(*where, volume.volume_id)
        if where not in ours:
            ours[where] = with_retries(partial(clouds[volume.backend].disks, volume.region, owner), clock)
        if volume.name not in known:
            return tagged_disk(volume.name, ours[where])
        # Listings lag, and tags get edited or copied, so a disk that was seen once goes by its id.
        ref = known[volume.name].ref
        listed = next((disk for disk in ours[where] if disk.ref == ref), None)
        return listed or by_id(ref.backend, ref.region, ref.id)

    disks: dict[str, Disk] = {}
    for volume in volumes:
        if volume.name not in disks and can_be_looked_up(volume) and (disk := find(volume)):
            disks[volume.name] = disk
    return disks
