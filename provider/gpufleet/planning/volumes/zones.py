"""Decides the zone in which each volume's disk is made.

That is the volume's own zone, or the zone of its first job's node. A volume with no zone and no job gets a
spare zone. One that a cloud takes only in a launch is made before any node, where the volume says.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Disk
from gpufleet.model.desired import CloudFleet, DesiredState, Volume
from gpufleet.model.job_plan import DiskLocation
from gpufleet.model.nodes import Node
from gpufleet.model.requirements import Filters
from gpufleet.model.workloads import takes_volumes_at_launch
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.spec.unknown import holds_unknown


def spare_zones(
    desired: DesiredState, made: Collection[str], nodes: Sequence[Node], search: SearchOffers
) -> dict[str, str]:
    """Returns a zone for each volume that is not in `made`, and that has no zone and no job."""
    used = {name for job in desired.jobs for use in job.volumes for rank in use.by_rank for name in rank}
    spare = [v for v in desired.volumes if not (v.zone or v.volume_id or v.name in made or v.name in used)]
    spare = [volume for volume in spare if not takes_volumes_at_launch(volume.backend)]
    return {volume.name: _spare_zone(volume, desired, nodes, search) for volume in spare}


def _spare_zone(volume: Volume, desired: DesiredState, nodes: Sequence[Node], search: SearchOffers) -> str:
    """Returns the zone of a node in the volume's region, else one where a fleet would buy, else any."""
    region = (volume.backend, volume.region)
    if holds_unknown(region):
        return ""
    for node in nodes:
        if node.offer and (node.offer.backend, node.offer.region) == region:
            return node.zone or ""
    anywhere = CloudFleet(
        volume.name, filters=Filters((volume.backend,), (volume.region,), spot_policy="auto")
    )
    for fleet in (*desired.cloud_fleets, anywhere):
        for offer in search(fleet, ()).offers:
            if (offer.backend, offer.region) == region:
                return offer.zones[0] if offer.zones else ""
    raise GpufleetError(f"volumes.{volume.name}: no zone of {volume.region} is known. Set availability_zone.")


def disk_locations(
    volumes: Sequence[Volume],
    disks: Mapping[str, Disk],
    node_by_volume: Mapping[str, Node],
    spare_zones: Mapping[str, str],
    before: Mapping[str, DiskLocation],
) -> dict[str, DiskLocation]:
    """Returns where each volume is, or is to be made. One with no zone is left out until it has a node."""
    locations = {}
    for volume in volumes:
        name, node = volume.name, node_by_volume.get(volume.name)
        if disk := disks.get(name):
            locations[name] = DiskLocation(disk.ref.zone, disk.type, disk.ref.region)
        elif node and node.offer:
            disk_type = volume.type or next(iter(node.offer.disk_types or ()), None)
            locations[name] = DiskLocation(node.zone or "", disk_type, volume.region)
        elif (
            volume.zone or volume.volume_id or name in spare_zones or takes_volumes_at_launch(volume.backend)
        ):
            locations[name] = DiskLocation(
                volume.zone or spare_zones.get(name, ""), volume.type, volume.region
            )
        elif name in before and before[name].region == volume.region:
            # It may exist unlisted as yet, and must not drop out of the state.
            locations[name] = replace(before[name], type=volume.type or before[name].type)
    return locations


def zones_beside(
    spare_zones: Mapping[str, str], volumes: Sequence[Volume], nodes: Sequence[Node]
) -> dict[str, str]:
    """Returns the spare zones, each moved to that of a node in the volume's region where there is one.

    A launch may have failed over from the zone that the capacity plan chose.
    """
    zones = {(node.ref.backend, node.ref.region): node.ref.zone for node in reversed(nodes) if node.ref}
    return {
        volume.name: zones.get((volume.backend, volume.region), spare_zones[volume.name])
        for volume in volumes
        if volume.name in spare_zones
    }
