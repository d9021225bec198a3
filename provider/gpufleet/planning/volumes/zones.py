"""Where to make volumes that neither their own settings nor a job ties to a zone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Disk
from gpufleet.model.desired import CloudFleet, DesiredState, Volume
from gpufleet.model.nodes import Node
from gpufleet.model.requirements import Filters
from gpufleet.model.runs import DiskLocation
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.spec.unknown import holds_unknown


def spare_zones(
    wants: DesiredState, made: Collection[str], nodes: Sequence[Node], search: SearchOffers
) -> dict[str, str]:
    used = {name for job in wants.jobs for use in job.volumes for rank in use.by_rank for name in rank}
    spare = [v for v in wants.volumes if not (v.zone or v.volume_id or v.name in made or v.name in used)]
    return {volume.name: _spare_zone(volume, wants, nodes, search) for volume in spare}


def _spare_zone(volume: Volume, wants: DesiredState, nodes: Sequence[Node], search: SearchOffers) -> str:
    """Beside a node, else where a fleet would buy, else any zone."""
    place = (volume.backend, volume.region)
    if holds_unknown(place):
        return ""
    for node in nodes:
        if node.offer and (node.offer.backend, node.offer.region) == place:
            return node.zone or ""
    anywhere = CloudFleet(
        volume.name, filters=Filters((volume.backend,), (volume.region,), spot_policy="auto")
    )
    for fleet in (*wants.cloud_fleets, anywhere):
        for offer in search(fleet, ()).offers:
            if (offer.backend, offer.region) == place:
                return offer.zones[0] if offer.zones else ""
    raise GpufleetError(f"volumes.{volume.name}: no zone of {volume.region} is known. Set availability_zone.")


def disk_locations(
    volumes: Sequence[Volume],
    disks: Mapping[str, Disk],
    users: Mapping[str, Node],
    spare_zones: Mapping[str, str],
    before: Mapping[str, DiskLocation],
) -> dict[str, DiskLocation]:
    """Where each volume is, or is to be made. One with no zone waits until it has a node in `users`."""
    sites = {}
    for volume in volumes:
        name, node = volume.name, users.get(volume.name)
        if disk := disks.get(name):
            sites[name] = DiskLocation(disk.ref.zone, disk.type, disk.ref.region)
        elif node and node.offer:
            kind = volume.type or next(iter(node.offer.disk_types or ()), None)
            sites[name] = DiskLocation(node.zone or "", kind, volume.region)
        elif volume.zone or volume.volume_id or name in spare_zones:
            sites[name] = DiskLocation(volume.zone or spare_zones.get(name, ""), volume.type, volume.region)
        elif name in before and before[name].region == volume.region:
            # It may exist unlisted as yet, and must not drop out of the state.
            sites[name] = replace(before[name], type=volume.type or before[name].type)
    return sites


def zones_beside(
    spare_zones: Mapping[str, str], volumes: Sequence[Volume], nodes: Sequence[Node]
) -> dict[str, str]:
    """For volumes that no job uses. A launch may have failed over from the zone that Offers planned."""
    zones = {(node.ref.backend, node.ref.region): node.ref.zone for node in reversed(nodes) if node.ref}
    return {
        volume.name: zones.get((volume.backend, volume.region), spare_zones[volume.name])
        for volume in volumes
        if volume.name in spare_zones
    }
