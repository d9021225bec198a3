"""Reads the clouds and the hosts for a capacity plan. It changes nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.access import Keyring, Route
from gpufleet.model.capacity import CapacityPlan, Observation
from gpufleet.model.cloud import Account, Disk, Machine, Ref
from gpufleet.model.desired import DesiredState, Volume
from gpufleet.model.nodes import Node, ProbeFailed, Probes
from gpufleet.model.workloads import sells_containers
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.regions import regions_of
from gpufleet.planning.nodes import discovery
from gpufleet.planning.nodes.routes import with_earlier_pin
from gpufleet.planning.volumes.discovery import can_be_looked_up, tagged_disk, with_disk_users
from gpufleet.resources.support.base import log
from gpufleet.resources.support.outages import Outages
from gpufleet.resources.support.session import Session
from gpufleet.resources.support.tokenless import check_unlisted


def observe(
    session: Session,
    desired: DesiredState,
    previous: CapacityPlan,
    *,
    owner: str,
    keys: Keyring,
    accounts: Mapping[str, Account],
    find_offer: discovery.FindOffer,
    outages: Outages,
    routes: Mapping[str, Route],
    before: DesiredState,
) -> Observation:
    """Returns the stack's machines, its hosts' reports and its disks, as they are now."""
    clouds = session.clouds(accounts)
    nodes = [node for fleet in desired.host_fleets for node in discovery.own_nodes(fleet, previous.nodes)]
    machines = _machines(previous, owner, clouds, outages)
    # A volume is looked for as it was last defined first, so that an edit can't hide its disk.
    volumes, disks = (*previous.volumes, *desired.volumes), dict[str, Disk]()
    for backend in dict.fromkeys(volume.backend for volume in volumes):
        with outages.noting(backend):
            own = [volume for volume in volumes if volume.backend == backend and volume.name not in disks]
            disks |= {} if backend in outages else find_disks(own, previous.disks, owner, clouds)
    disks |= {name: disk for name, disk in previous.disks.items() if disk.ref.backend in outages}
    machines = [machine for machine in machines if machine.ref.backend not in outages]
    machines += [node.machine for node in previous.nodes if node.machine and node.backend in outages]
    for node in discovery.cloud_nodes(desired, accounts, machines, previous, find_offer, before.cloud_fleets):
        earlier = routes.get(node.uid)
        # A listing can lack a container's ports, which stay the same for as long as it runs.
        route = node.route or (earlier if sells_containers(node.backend) else None)
        nodes.append(replace(node, route=with_earlier_pin(route, earlier)))
    seen = {node.uid for node in nodes} | {Node(m.name, m.fleet, machine=m).uid for m in machines}
    unlisted = {uid: route for uid, route in routes.items() if uid not in seen}
    check_unlisted(session, unlisted, accounts.keys() - outages.keys(), keys, desired.timeouts.connect)
    unknown = discovery.unknown_uids(desired, nodes) | {node.uid for node in nodes if node.backend in outages}
    to_probe = [node for node in nodes if node.uid not in unknown and discovery.should_probe(node)]
    probes: Probes = {}
    version = ""
    if to_probe:
        from gpufleet.hosts.bundle import shim_version
        from gpufleet.hosts.probe import probe_hosts

        probes = probe_hosts(to_probe, keys, desired.timeouts.connect, session.open_transport)
        version = shim_version()
    return Observation(
        nodes=tuple(nodes),
        probes=probes,
        impaired=_impaired(nodes, probes, clouds),
        disks={name: with_disk_users(name, disk, nodes, probes, owner) for name, disk in disks.items()},
        shim_version=version,
        failed_backends=dict(outages),
    )


def _machines(
    previous: CapacityPlan, owner: str, clouds: Mapping[str, Cloud], outages: Outages
) -> list[Machine]:
    def list_in(backend: str, region: str) -> list[Machine]:
        with outages.noting(backend):
            return [] if backend in outages else clouds[backend].machines(region, owner)
        return []

    regions = sorted(regions_of(previous.territories))
    return [machine for listed in in_parallel(lambda pair: list_in(*pair), regions) for machine in listed]


def _impaired(nodes: Sequence[Node], probes: Probes, clouds: Mapping[str, Cloud]) -> frozenset[Ref]:
    """Returns the unreachable machines that their cloud calls broken."""
    unreachable: dict[str, list[Ref]] = {}
    for node in nodes:
        if node.machine and node.machine.state == "running" and isinstance(probes.get(node.uid), ProbeFailed):
            unreachable.setdefault(node.backend, []).append(node.machine.ref)
    impaired: set[Ref] = set()
    for backend, refs in unreachable.items():
        try:
            impaired.update(clouds[backend].impaired(refs))
        except CloudError as error:
            log(f"warning: {backend} did not say whether the silent nodes are impaired: {error}")
    return frozenset(impaired)


def find_disks(
    volumes: Iterable[Volume],
    known: Mapping[str, Disk],
    owner: str,
    clouds: Mapping[str, Cloud],
) -> dict[str, Disk]:
    """Returns the volumes' disks by name. Of one name's definitions, the first that has a disk counts."""
    ours: dict[tuple[str, str], list[Disk]] = {}

    def find(volume: Volume) -> Disk | None:
        where = volume.backend, volume.region
        if volume.volume_id:
            return clouds[volume.backend].find_disk(volume.region, volume.volume_id)
        if where not in ours:
            ours[where] = clouds[volume.backend].disks(volume.region, owner)
        if volume.name not in known:
            return tagged_disk(volume.name, ours[where])
        # Listings lag, and tags get edited or copied, so a disk that was seen once goes by its id.
        ref = known[volume.name].ref
        listed = next((disk for disk in ours[where] if disk.ref == ref), None)
        return listed or clouds[ref.backend].find_disk(ref.region, ref.id)

    disks: dict[str, Disk] = {}
    for volume in volumes:
        if volume.name not in disks and can_be_looked_up(volume) and (disk := find(volume)):
            disks[volume.name] = disk
    return disks
