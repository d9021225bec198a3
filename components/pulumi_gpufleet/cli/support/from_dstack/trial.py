"""Tries fleets and jobs on the planner, as `gpufleet plan` would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds.catalog.source import OfferSource
from gpufleet.convert.containers import why_vm_only
from gpufleet.convert.requirements import filters_of, requirements_of
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet, DesiredState, Job
from gpufleet.model.nodes import Node
from gpufleet.model.requirements import Requirements
from gpufleet.scheduler.matching import filters_mismatch
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.provisioning import ProvisioningSpec
from gpufleet.views.offline_plan import OfflinePlan, plan_offline
from pulumi_gpufleet.cli.support.uncontacted_hosts import host_fleet_nodes


@dataclass(frozen=True)
class Fit:
    """Where a job would run if it were alone. It has no nodes on SSH hosts, which are not contacted."""

    fleet: str
    nodes: Sequence[Node] = ()


class Trial:
    """Plans with no cloud or host. It reads the catalog once for each set of backends."""

    def __init__(self) -> None:
        self._source = cache(
            lambda accounts: OfferSource(list(map(Account, accounts)), None, None, SYSTEM_CLOCK)
        )
        self._with_no_catalog: set[str] = set()
        self._nodes = cache(lambda fleets: host_fleet_nodes(DesiredState(host_fleets=fleets)))

    def plan(self, desired: DesiredState) -> OfflinePlan:
        hosts = self._nodes(desired.host_fleets)
        return plan_offline(desired, hosts, self._offers(desired).search, SYSTEM_CLOCK.now())

    def fleet_obstacle(self, desired: DesiredState, fleet: CloudFleet) -> str | None:
        """Returns why the fleet could buy nothing, or None."""
        found = self._offers(desired).search(fleet, ())
        return None if found.offers else found.explanation

    def fit(self, desired: DesiredState, job: Job, fleets: Mapping[str, FleetSpec]) -> Fit | str:
        """Returns where the job would run among the cloud and local `fleets`, or why it could run on none."""
        names = [name for name, fleet in fleets.items() if not fleet.ssh_config]
        alone = replace(
            desired,
            jobs=(replace(job, after=()),),
            cloud_fleets=tuple(fleet for fleet in desired.cloud_fleets if fleet.name in names),
            host_fleets=tuple(fleet for fleet in desired.host_fleets if fleet.name in names),
        )
        plan = self.plan(alone)
        if why := plan.capacity_plan.unplaced.get(job.name):
            return why.reason
        used = {placement.node for placement in plan.capacity_plan.placements[job.name]}
        nodes = [node for node in plan.nodes if node.name in used]
        return Fit(nodes[0].fleet, nodes)

    def sellers(self, entry: ProvisioningSpec) -> list[str]:
        """Returns the clouds that sell a machine which suits a fleet or a job.

        Those whose idle nodes switch themselves off come first.
        """
        requirements = requirements_of(entry.resources) if entry.resources else Requirements()
        filters = replace(filters_of(entry), spot_policy=entry.spot_policy or "on-demand")
        fleet = CloudFleet("any", requirements=requirements, filters=filters)
        clouds = [cloud for cloud in entry.supported_backends or CLOUDS if cloud in CLOUDS]
        if isinstance(entry, FleetSpec):
            cluster = entry.placement == "cluster"
            fleet = replace(fleet, cluster=cluster, shim=entry.shim, tags=entry.tags or {})
        elif isinstance(entry, JobSpec):
            fleet = replace(fleet, cluster=entry.nodes > 1)
            if entry.privileged or why_vm_only(entry):  # it has yet to get the stack's default image
                clouds = [cloud for cloud in clouds if not capabilities(cloud).containers]
        found = []
        for cloud in sorted(clouds, key=lambda name: not capabilities(name).switches_off):
            if cloud not in self._with_no_catalog:
                try:
                    found += [cloud] * bool(self._source((cloud,)).search(fleet, ()).offers)
                except GpufleetError:
                    # A folder need not have every cloud's, and each try at a download may take its timeout.
                    self._with_no_catalog.add(cloud)
        return found

    def _offers(self, desired: DesiredState) -> OfferSource:
        return self._source(tuple(account.backend for account in desired.accounts))


def fit_on_ssh_hosts(job: JobSpec, fleets: Mapping[str, FleetSpec]) -> Fit | str | None:
    """Returns an SSH fleet whose hosts may suit the job, or why none can. None if it may use no SSH fleet."""
    reasons = []
    for name in [fleet.name for fleet in job.fleets or ()] or fleets:
        if not (name in fleets and (config := fleets[name].ssh_config)):
            continue
        mismatch = filters_mismatch(
            filters_of(job), backend="remote", region=None, zones=None, instance_type=None, spot=False,
            price=None, reservation=None,
        )  # fmt: skip
        if job.nodes > 1 and not (fleets[name].placement == "cluster" and len(config.hosts) >= job.nodes):
            reasons.append(f"fleet {name} is not a cluster of {job.nodes} hosts")
        elif any(mount.name for mount in job.volumes):
            reasons.append(f"the hosts of fleet {name} can't attach a cloud's volume")
        elif mismatch:
            reasons.append(f"the hosts of fleet {name} {mismatch.wording}")
        else:
            return Fit(name)
    return "; ".join(reasons) or None
