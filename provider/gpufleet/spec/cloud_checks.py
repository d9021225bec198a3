"""Checks each fleet and job against the clouds that it may buy from.

An ask is an error only if none of them can honour it. Otherwise the planner leaves out some offers.
"""

from collections.abc import Collection, Iterator

from gpufleet.model.backends import CLOUDS
from gpufleet.spec.cloud_abilities import Ask, refusals, rents_vms
from gpufleet.spec.diagnostics import Diagnostic
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.provisioning import ProvisioningSpec
from gpufleet.spec.stack import StackSpec

_JOBS_IMAGE = "Give each job its image"


def check_clouds(spec: StackSpec, fleet_names: Collection[str]) -> Iterator[Diagnostic]:
    """Yields an error for each thing that an entry's clouds can't do.

    `fleet_names` has every fleet that a job may use, or none while some are not known.
    """
    clouds = {name: _allowed(fleet, spec.backends) for name, fleet in spec.fleets.items() if fleet.in_cloud}
    for name, allowed in clouds.items():
        where = spec.origins["fleets", name].where
        yield from (each.under(where) for each in _fleet_refusals(spec, name, allowed))
    for name, job in spec.jobs.items():
        nodes = Ask(
            "nodes", job.nodes if job.nodes > 1 else None, "clusters", lambda can: can.clusters, "Write 1"
        )
        if any(ask.value for ask in (nodes, *_shared_asks(job))):
            found = refusals([nodes, *_shared_asks(job)], _clouds_of_job(job, clouds, fleet_names))
            yield from (each.under(spec.origins["jobs", name].where) for each in found)


def _allowed(entry: ProvisioningSpec, among: Collection[str]) -> list[str]:
    """Returns those of the clouds that the entry allows or, with none of them, the clouds that it names."""
    named = entry.supported_backends
    return [name for name in among if named is None or name in named] or list(named or ())


def _clouds_of_job(job: JobSpec, of_fleets: dict[str, list[str]], fleet_names: Collection[str]) -> list[str]:
    """Returns the clouds that a job may run on, or none if it may also run on the user's own hosts."""
    if any(name not in CLOUDS for name in job.supported_backends or ()):
        return []
    fleets = [fleet.name for fleet in job.fleets or ()] or fleet_names
    if job.backends is None and not all(of_fleets.get(name) for name in fleets):
        return []
    return _allowed(
        job, [cloud for cloud in CLOUDS if any(cloud in of_fleets.get(name, ()) for name in fleets)]
    )


def _shared_asks(entry: ProvisioningSpec) -> list[Ask]:
    spot = entry.spot_policy if entry.spot_policy == "spot" else None
    return [
        Ask("availability_zones", entry.availability_zones, "zones", lambda can: can.zones),
        Ask("reservation", entry.reservation, "reservations", lambda can: can.reservations),
        Ask("spot_policy", spot, "spot machines", lambda can: can.spot, "Write on-demand or auto"),
    ]


def _fleet_refusals(spec: StackSpec, name: str, clouds: list[str]) -> Iterator[Diagnostic]:
    fleet = spec.fleets[name]
    images = fleet.image or {}
    of_any_cloud = {place: image for place, image in images.items() if place not in CLOUDS}
    cluster = fleet.placement if fleet.placement == "cluster" else None
    asks = [
        *_shared_asks(fleet),
        Ask("placement", cluster, "clusters", lambda can: can.clusters),
        Ask("shim", None if fleet.shim else False, "bare machines", rents_vms),
        Ask("image", of_any_cloud, "machine images", rents_vms, _JOBS_IMAGE),
        Ask("tags", fleet.tags, "tags", lambda can: can.tags),
    ]
    yield from refusals(asks, clouds)
    for cloud in clouds:
        own = Ask(f"image.{cloud}", images.get(cloud), "machine images", rents_vms, _JOBS_IMAGE)
        yield from refusals([own], [cloud])
