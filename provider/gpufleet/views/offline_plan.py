"""What a first `up` would give, worked out with no engine, cloud or host."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpufleet.model.capacity import CapacityPlan, Observation
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.model.runs import DiskLocation, JobPlan
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.jobs.snapshot import mounts_of, multi_attach
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.spec.unknown import UNKNOWN
from gpufleet.views.outputs import Outputs, fleet_outputs, hourly_cost, job_outputs, volume_outputs


@dataclass(frozen=True)
class OfflinePlan:
    capacity_plan: CapacityPlan
    nodes: list[Node]
    outputs: Outputs


def plan_offline(wants: DesiredState, hosts: Sequence[Node], search: SearchOffers, now: float) -> OfflinePlan:
    """Offers' own placements stand in for Schedule's, which saves solving the stack twice."""
    # A disk that is given by its id can't be looked up, just as one whose id a preview doesn't know yet.
    unseen = tuple(replace(v, volume_id=UNKNOWN) if v.volume_id else v for v in wants.volumes)
    situation = CapacityInputs(
        replace(wants, volumes=unseen), CapacityPlan(), Observation(tuple(hosts)), "", {}, now
    )
    decision = plan_capacity(situation, search)
    nodes = sort_nodes([*decision.nodes, *decision.planned])
    job_plan = _job_plan(wants, decision, nodes)
    fleets = {fleet.name for fleet in wants.cloud_fleets} | {node.fleet for node in nodes}
    result = {
        "hourly_cost": hourly_cost(nodes),
        "fleets": fleet_outputs(fleets, nodes, job_plan),
        "volumes": volume_outputs(wants.volumes, {}, job_plan, {}),
        "jobs": job_outputs(job_plan),
        "optimal": decision.optimal,
        "bound": decision.gpu_bound,
        "cost_bound": round(decision.cost_bound, 6),
    }
    return OfflinePlan(decision, nodes, result)


def _job_plan(wants: DesiredState, decision: CapacityPlan, nodes: Sequence[Node]) -> JobPlan:
    busy: Counter[str] = Counter()
    for run in decision.runs.values():
        for rank in run.ranks:
            busy[rank.node] += len(rank.share.blocks)
    mounts = mounts_of(decision.runs.values(), wants.jobs, multi_attach(wants.volumes, {}))
    node_zones = {node.name: node.zone for node in nodes}
    zones = decision.spare_zones | {mount.volume: node_zones[mount.node] or "" for mount in mounts.values()}
    return JobPlan(
        nodes=tuple(nodes),
        runs=decision.runs,
        unplaced=decision.unplaced,
        mounts=tuple(mounts[key] for key in sorted(mounts)),
        disks={
            volume.name: DiskLocation(volume.zone or zones.get(volume.name, "")) for volume in wants.volumes
        },
        busy_blocks=busy,
    )
