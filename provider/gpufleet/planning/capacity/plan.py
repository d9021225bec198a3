"""Offers' decision: which nodes stay, which go and which to buy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan, FleetProgress
from gpufleet.model.cloud import Machine
from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, report_of
from gpufleet.model.placement import Problem, Solution
from gpufleet.model.runs import Run
from gpufleet.planning.capacity import provisioning
from gpufleet.planning.capacity.budget import check_budget
from gpufleet.planning.capacity.disruption import expire, idle_too_long, leave, mark_for_removal
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.provisioning import FleetDemand
from gpufleet.planning.capacity.refresh import fleet_progress, refresh_nodes
from gpufleet.planning.capacity.termination import early_releases, freed_machines, slots_to_release
from gpufleet.planning.capacity.warnings import warnings_and_notes
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.planning.jobs.snapshot import (
    hosts_of,
    mounts_of,
    multi_attach,
    new_runs,
    pending_while_hosts_unknown,
    volume_states,
)
from gpufleet.planning.nodes.checks import host_errors
from gpufleet.planning.nodes.discovery import node_order
from gpufleet.planning.nodes.status import is_leaving, record_events
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.planning.volumes.protection import volume_errors
from gpufleet.planning.volumes.zones import spare_zones
from gpufleet.scheduler import solve


@dataclass(frozen=True)
class _Plan:
    ledger: Reconciliation
    demands: list[FleetDemand]
    solution: Solution
    warnings: list[str]


def plan_capacity(situation: CapacityInputs, search: SearchOffers) -> CapacityPlan:
    """Raises a GpufleetError for what must fail a preview. Unschedulable jobs are left to the caller."""
    wants, previous, observation = situation.wants, situation.previous, situation.observation
    _refuse(volume_errors(wants.volumes, previous.volumes, observation.disks, previous.disks))

    seen, runs = refresh_nodes(situation)
    situation = replace(situation, observation=replace(observation, nodes=tuple(seen)))
    memory = {fleet.name: fleet_progress(fleet, previous, seen) for fleet in wants.cloud_fleets}
    nodes = mark_for_removal(situation, runs, memory)
    _refuse(host_errors(wants, nodes, observation.probes))

    plan = _plan(situation, nodes, runs, memory, search)
    if expired := _expired(situation, plan):
        nodes = [expired.get(node.uid, node) for node in nodes]
        if plan.solution.unplaced:  # their room and their money may buy what a waiting job needs
            plan = _plan(situation, nodes, runs, memory, search)
    decision = _decision(situation, nodes, plan, memory, search)
    check_budget(wants, decision)
    warnings, notes = warnings_and_notes(wants, decision, runs)
    return replace(
        decision, warnings=(*dict.fromkeys(plan.warnings), *warnings, *early_releases(decision)), notes=notes
    )


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        raise GpufleetError("\n".join(faults))


def _plan(
    situation: CapacityInputs,
    nodes: Sequence[Node],
    runs: Mapping[str, Run],
    memory: Mapping[str, FleetProgress],
    search: SearchOffers,
) -> _Plan:
    wants, observation = situation.wants, situation.observation
    kept = [node for node in nodes if not is_leaving(node)]
    ledger = situation.ledger(kept, runs)
    demands = [
        FleetDemand(
            fleet,
            tuple(node for node in kept if node.fleet == fleet.name and node.machine),
            floor=fleet.min if memory[fleet.name].target == fleet.target else fleet.target,
        )
        for fleet in wants.cloud_fleets
    ]
    mounts = mounts_of(ledger.runs.values(), wants.jobs, multi_attach(wants.volumes, observation.disks))
    problem = Problem(
        jobs=tuple(ledger.waiting),
        hosts=hosts_of(kept, ledger, wants.jobs, observation.probes, situation.owner),
        volumes=volume_states(wants.volumes, observation.disks, mounts.values(), kept),
        budget=None if wants.budget is None else max(0.0, wants.budget - sum(node.price for node in kept)),
    )
    if not any(demand.missing for demand in demands):
        # Most deploys buy nothing, and need neither the catalog nor a cloud's offers.
        solution = solve(problem)
        fits_nothing = any(why.status == "unschedulable" for why in solution.unplaced.values())
        could_buy = any(
            demand.fleet.shim and (demand.room != 0 or fits_nothing or demand.unhealthy_idle)
            for demand in demands
        )
        if not solution.unplaced or not could_buy:
            return _Plan(ledger, demands, solution, [])

    return _shop(_Plan(ledger, demands, Solution(), []), problem, freed_machines(nodes), search, situation)


def _shop(
    plan: _Plan, problem: Problem, freed: Sequence[Machine], search: SearchOffers, situation: CapacityInputs
) -> _Plan:
    buyers = [demand for demand in plan.demands if demand.missing or (problem.jobs and demand.fleet.shim)]
    searches = [search(demand.fleet, freed) for demand in buyers]
    pools = tuple(map(provisioning.pool_of, buyers, searches))
    solution = solve(replace(problem, pools=pools))
    warnings: list[str] = []
    if smaller := _spread(replace(problem, pools=pools), solution, situation):
        solution = smaller
        warnings.append("The last `up` did not get the cheapest machines, so this one buys smaller ones.")
    for demand, found, pool in zip(buyers, searches, pools, strict=True):
        provisioning.check_minimum(demand, pool, [p for p in solution.purchases if p.fleet == pool.fleet])
        warnings += found.warnings
        if demand.unhealthy_idle and solution.unplaced:
            warnings.append(provisioning.unhealthy_idle_warning(demand))
        wanted = demand.missing or (solution.unplaced and demand.room != 0)
        if wanted and all(offer.unavailable for offer in pool.offers):
            warnings.append(provisioning.nothing_to_buy(demand, found))
    return replace(plan, solution=solution, warnings=warnings)


def _spread(problem: Problem, cheapest: Solution, situation: CapacityInputs) -> Solution | None:
    """Failover keeps a node's jobs together, so it would ask for a sold-out large machine for ever."""
    orders, nodes = situation.previous.orders, situation.observation.nodes
    pools = tuple(
        provisioning.without_undelivered(pool, orders.get(pool.fleet), nodes) for pool in problem.pools
    )
    if pools == problem.pools:
        return None
    other = solve(replace(problem, pools=pools))
    if len(other.purchases) > len(cheapest.purchases) and other.unplaced.keys() <= cheapest.unplaced.keys():
        return replace(other, unplaced={job: cheapest.unplaced[job] for job in other.unplaced}, optimal=False)
    return None


def _expired(situation: CapacityInputs, plan: _Plan) -> dict[str, Node]:
    """Idle nodes past their time that no waiting job took, by place."""
    wanted = {placement.node for placements in plan.solution.placements.values() for placement in placements}
    leaving: list[Node] = []
    for demand in plan.demands:
        expired = {
            node.uid
            for node in demand.kept
            if node.name not in wanted
            and idle_too_long(demand.fleet, node, report_of(node, situation.observation.probes))
        }
        leaving += expire(demand.fleet, demand.kept, expired, demand.floor)
    return {node.uid: node for node in leaving}


def _decision(
    situation: CapacityInputs,
    nodes: Sequence[Node],
    plan: _Plan,
    memory: Mapping[str, FleetProgress],
    search: SearchOffers,
) -> CapacityPlan:
    wants, previous, solution = situation.wants, situation.previous, plan.solution
    fleets = {fleet.name: fleet for fleet in wants.cloud_fleets}
    kept = [node for node in nodes if not is_leaving(node)]
    planned = [provisioning.planned_node(purchase, fleets[purchase.fleet]) for purchase in solution.purchases]
    leaving = [node for node in nodes if is_leaving(node)]
    listed = {node.uid for node in nodes}
    removed = [leave(n, "removed from the stack") for n in previous.nodes if n.uid not in listed]

    tenants: dict[str, list[Job]] = {}
    for job in plan.ledger.waiting:
        for placement in solution.placements.get(job.name, ()):
            tenants.setdefault(placement.node, []).append(job)
    orders, remembered = {}, {}
    for demand in plan.demands:
        name, was = demand.fleet.name, memory[demand.fleet.name]
        existing = [node for node in nodes if node.fleet == name]
        if purchases := [purchase for purchase in solution.purchases if purchase.fleet == name]:
            orders[name] = provisioning.order_of(demand, purchases, tenants, existing, was.generation)
        shrinks = demand.fleet.target < (was.target or 0) and len(existing) > len(demand.kept)
        target = was.target if demand.missing or shrinks else demand.fleet.target
        remembered[name] = FleetProgress(target, demand.fleet.target, was.generation)

    forecasts = new_runs(solution.placements, plan.ledger, [*kept, *planned], situation.fleet_envs, None)
    names = {volume.name for volume in wants.volumes}
    disks = {name: disk for name, disk in situation.observation.disks.items() if name in names}
    before = [*previous.leaving, *previous.nodes]
    return CapacityPlan(
        nodes=tuple(sorted(kept, key=node_order)),
        planned=tuple(sorted(planned, key=node_order)),
        leaving=(*leaving, *removed),
        orders=orders,
        release_first=slots_to_release(solution.purchases, nodes),
        runs={**plan.ledger.runs, **forecasts},
        unplaced=pending_while_hosts_unknown(solution.unplaced, kept),
        optimal=solution.optimal,
        gpu_bound=solution.gpu_bound,
        cost_bound=solution.cost_bound,
        volumes=wants.volumes,
        disks=disks,
        spare_zones=spare_zones(wants, disks, [*kept, *planned], search),
        fleets=remembered,
        events=record_events(previous.events, before, [*nodes, *removed, *planned], situation.now),
    )
