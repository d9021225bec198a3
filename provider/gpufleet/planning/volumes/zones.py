"""Where to make volumes that neither their own settings nor a job ties to a zone."""

from collections.abc import Collection, Sequence

from gpufleet.errors import GpufleetError
from gpufleet.model.desired import CloudFleet, Volume, Wants
from gpufleet.model.nodes import Node
from gpufleet.model.requirements import Filters
from gpufleet.planning.capacity.provisioning import Search
from gpufleet.spec.unknown import holds_unknown


def spare_zones(wants: Wants, made: Collection[str], nodes: Sequence[Node], search: Search) -> dict[str, str]:
    used = {name for job in wants.jobs for use in job.volumes for rank in use.by_rank for name in rank}
    spare = [v for v in wants.volumes if not (v.zone or v.volume_id or v.name in made or v.name in used)]
    return {volume.name: _spare_zone(volume, wants, nodes, search) for volume in spare}


def _spare_zone(volume: Volume, wants: Wants, nodes: Sequence[Node], search: Search) -> str:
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
