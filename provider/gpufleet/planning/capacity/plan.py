"""Makes the capacity plan: which nodes stay, which go and which to buy.

`plan_capacity` takes these steps:

1. It enters the hosts' reports in the record of runs, and brings the nodes up to date (refresh.py).
2. It marks the nodes that must go (disruption.py).
3. It places the waiting jobs on the rest, and on new nodes where a fleet may buy (solving.py).
4. It marks the expired idle nodes that no job took, and places again if a job is still waiting. It does the
   same with the nodes that must make way for a job with another workload (making_way.py).
5. It writes the orders, caps spot (spot_caps.py), and checks the budget (budget.py).

A fleet that can't buy what it must is an error if the user has just asked for that (edits.py). Otherwise it
is a fault, and steps 3 to 5 are taken again with that fleet blocked. It is neither where the fleet only
has to wait for a reservation to start (waiting.py). No fleet buys what has failed it before (failures.py),
or goes on buying nodes that its jobs can't use (vain_purchases.py).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan, FleetProgress, VainPurchase
from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.model.orders import Order
from gpufleet.model.placement import Problem, Solution, Unplaced
from gpufleet.planning.capacity import (
    edits,
    held_volumes,
    making_way,
    outages,
    provisioning,
    undelivered,
    waiting,
)
from gpufleet.planning.capacity.budget import check_budget, cost_at_caps
from gpufleet.planning.capacity.disruption import expired_idle_nodes, mark_for_removal, removed_hosts
from gpufleet.planning.capacity.drift import drift_errors, drift_warnings, with_ordered_settings
from gpufleet.planning.capacity.failures import (
    failures_after,
    leaves_out_all,
    with_failures_explained,
    with_newness,
    without_failed_offers,
)
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.provisioning import CannotBuy, FleetDemand
from gpufleet.planning.capacity.refresh import fleet_progress, refresh_nodes
from gpufleet.planning.capacity.repricing import repricing_notes, reservation_rule_warnings
from gpufleet.planning.capacity.solving import solve_with_offers, solve_without_buying
from gpufleet.planning.capacity.spot_caps import cap_notes, with_budget_caps
from gpufleet.planning.capacity.termination import (
    awaiting_successors,
    freed_machines,
    holders_of_volumes,
    uids_to_release_first,
)
from gpufleet.planning.capacity.vain_purchases import vain_purchases, with_vain_purchases_explained
from gpufleet.planning.capacity.warnings import warnings_and_notes
from gpufleet.planning.capacity.workloads import Needs, needs_of_purchases, with_workloads
from gpufleet.planning.jobs.dealing import Dealer
from gpufleet.planning.jobs.reconcile import Reconciliation, unreadable_files
from gpufleet.planning.jobs.record import record_reports, tasks_of, without_unstarted
from gpufleet.planning.jobs.snapshot import (
    foreign_loads,
    foreign_shares,
    hosts_of,
    mounts_of,
    multi_attach_volumes,
    pending_while_hosts_unknown,
    volume_states,
)
from gpufleet.planning.nodes.checks import host_errors, host_faults, wake_faults
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.planning.nodes.status import is_leaving, record_events
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.planning.volumes.protection import lost_disks, missing_disk_error, volume_errors
from gpufleet.planning.volumes.zones import spare_zones
from gpufleet.scheduler.solve import unschedulable_jobs


@dataclass(frozen=True)
class _Draft:
    """The scheduler's solution for one choice of nodes to keep, with what it was worked out from."""

    reconciliation: Reconciliation
    demands: list[FleetDemand]
    solution: Solution
    warnings: list[str]
    unfit: dict[str, Unplaced]  # the jobs that are held back, and would fit nothing if they were not
    awaited: dict[str, Offer]  # by fleet, in the reservation that must start before it can have more nodes
    in_vain: dict[str, VainPurchase]  # by fleet
    problem: Problem
    needs: dict[str, Needs]  # by new node


def plan_capacity(inputs: CapacityInputs, search: SearchOffers) -> CapacityPlan:
    """Returns the capacity plan, or raises a GpufleetError for what must fail a preview.

    Unschedulable jobs are left to the caller.
    """
    desired, previous, observation = inputs.desired, inputs.previous, inputs.observation
    volumes = desired.volumes, previous.volumes, observation.disks, previous.disks
    _raise_errors(volume_errors(*volumes))
    edits.check_files(desired.jobs, inputs.desired_before.jobs)
    lost = lost_disks(*volumes)

    tasks = tasks_of(observation.nodes, observation.probes)
    record = record_reports(inputs.record, desired.jobs, observation.nodes, tasks, inputs.owner, inputs.now)
    inputs = replace(inputs, record=record)
    nodes, runs = refresh_nodes(inputs)
    nodes = with_workloads(with_newness(nodes, inputs), previous, observation.disks)
    observation = replace(observation, nodes=tuple(nodes), disks=observation.disks | lost)
    previous = replace(
        previous,
        failures=failures_after(desired, previous.failures, nodes),
        undelivered_containers=undelivered.undelivered_containers(inputs, nodes),
    )
    inputs = replace(inputs, observation=observation, previous=previous)
    search = without_failed_offers(search, previous.failures)
    progress = {fleet.name: fleet_progress(fleet, previous, nodes) for fleet in desired.cloud_fleets}
    marked = mark_for_removal(inputs, runs, progress)
    held = waiting.fleets_with_no_successors_yet(desired, marked, search)
    nodes = mark_for_removal(inputs, runs, progress, held) if held else marked
    nodes = held_volumes.without_unused_holders(inputs, nodes)
    cut_off = drift_errors(nodes, desired, inputs.desired_before)
    _raise_errors(
        [*host_errors(nodes, observation.probes), *cut_off, *held_volumes.deletion_errors(inputs, nodes)]
    )

    plan = with_ordered_settings(
        _plan_around_faults(inputs, nodes, progress, lost, search), desired, previous
    )
    plan = replace(plan, orders=provisioning.with_moves_marked(plan.orders, previous.orders))
    plan = waiting.with_wait_warnings(waiting.with_nodes_held(plan, desired, held, marked), desired)
    plan = with_vain_purchases_explained(with_failures_explained(plan, desired.jobs), desired.jobs)
    warnings, notes = warnings_and_notes(plan, runs)
    lost_faults = (missing_disk_error(name, disk) for name, disk in lost.items())
    return replace(
        plan,
        lost_volumes=tuple(lost),
        faults=(
            *plan.faults,
            *lost_faults,
            *host_faults(nodes, observation),
            *wake_faults(nodes, observation),
        ),
        warnings=(
            *plan.warnings,
            *warnings,
            *drift_warnings(desired, plan.nodes),
            *reservation_rule_warnings(desired),
            *held_volumes.growth_warnings(inputs, plan.nodes),
        ),
        notes=(*notes, *repricing_notes(inputs, plan.nodes), *cap_notes(plan, desired)),
    )


def _plan_around_faults(
    inputs: CapacityInputs,
    nodes: Sequence[Node],
    progress: Mapping[str, FleetProgress],
    lost_volumes: Collection[str],
    search: SearchOffers,
) -> CapacityPlan:
    """Takes steps 3 to 5, and blocks fleets until the others can buy what they must."""
    desired, before = inputs.desired, inputs.desired_before
    # Nothing is bought in the place of a node that is off until starting it has been tried.
    untried = (node for node in nodes if node.is_off and node.uid not in inputs.observation.woken.found_off)
    blocked = outages.fleets_in_doubt(inputs) | {node.fleet for node in untried}
    faults: list[str] = []

    def place(nodes: Sequence[Node]) -> _Draft:
        return _place_jobs(inputs, nodes, progress, blocked, lost_volumes, search)

    while True:
        try:
            draft = place(nodes)
            expired = expired_idle_nodes(draft.demands, draft.solution, inputs)
            left = [expired.get(node.uid, node) for node in nodes]
            if expired and draft.solution.unplaced:  # their room and money may buy what a waiting job needs
                draft = place(left)
            if in_the_way := _nodes_in_the_way(inputs, left, draft, place):
                left = [in_the_way.get(node.uid, node) for node in left]
                draft = place(left)
            plan = with_budget_caps(_build_plan(inputs, left, draft, progress, search), desired, search)
            if plan.orders or edits.capacity_was_edited(desired, before):
                check_budget(desired, plan)
            return replace(plan, faults=tuple(faults), warnings=tuple(dict.fromkeys(draft.warnings)))
        except CannotBuy as error:
            # An edit clears a fleet's failures. `--replace` keeps them, and makes every fleet look new.
            unchanged = {each.fleet for each in inputs.previous.failures}
            edited = any(edits.fleet_was_edited(f, desired, before) for f in {*error.fleets} - unchanged)
            if edited or not error.fleets or edits.budget_was_lowered(desired, before):
                raise
            blocked |= {*error.fleets}
            faults.append(str(error))


def _nodes_in_the_way(
    inputs: CapacityInputs, nodes: Sequence[Node], draft: _Draft, place: Callable[[Sequence[Node]], _Draft]
) -> dict[str, Node]:
    """Returns the nodes that make way for the draft's waiting jobs, in the fleets that may buy for jobs."""

    def trial(going: Sequence[Node]) -> making_way.Outcome:
        marked = {node.uid: making_way.as_replaced(node, "") for node in going}
        other = place([marked.get(node.uid, node) for node in nodes])
        return making_way.Outcome(other.solution, other.needs)

    staying = {node.uid for node in nodes if not is_leaving(node)}
    kept = [n for d in draft.demands if d.grows and not d.blocked for n in d.kept if n.uid in staying]
    return making_way.nodes_making_way(
        inputs, kept, draft.reconciliation, draft.problem, draft.solution, trial
    )


def _raise_errors(errors: Sequence[str]) -> None:
    if errors:
        raise GpufleetError("\n".join(errors))


def _place_jobs(
    inputs: CapacityInputs,
    nodes: Sequence[Node],
    progress: Mapping[str, FleetProgress],
    blocked: Collection[str],
    lost_volumes: Collection[str],
    search: SearchOffers,
) -> _Draft:
    """Places the waiting jobs on the nodes that stay, and on new ones where those are not enough."""
    desired, observation = inputs.desired, inputs.observation
    kept = [node for node in nodes if not is_leaving(node)]
    reconciliation = inputs.reconcile_jobs(kept)
    in_vain = vain_purchases(inputs, kept, reconciliation.waiting)
    demands = [
        FleetDemand(
            fleet,
            tuple(node for node in kept if node.fleet == fleet.name and node.machine and not node.is_off),
            floor=fleet.min if progress[fleet.name].target == fleet.target else fleet.target,
            blocked=fleet.name in blocked,
            off=tuple(node for node in kept if node.fleet == fleet.name and node.is_off),
            grows=fleet.name not in in_vain,
        )
        for fleet in desired.cloud_fleets
    ]
    multi_attach = multi_attach_volumes(desired.volumes, observation.disks)
    mounts = mounts_of(reconciliation.runs, desired.jobs, multi_attach)
    unreadable_files(desired.jobs, reconciliation)  # for its error; the job plan tells of the faults
    billed = (*kept, *outages.unseen_nodes(inputs), *awaiting_successors(nodes, blocked))
    spent = cost_at_caps(node for node in billed if not node.is_off)
    foreign = foreign_shares(kept, observation.probes, [inputs.owner])
    diskless = {
        job.name: Unplaced("pending", f"the disk of volume {name} no longer exists")
        for job in reconciliation.waiting
        for name in lost_volumes
        if any(name in names for use in job.volumes for names in use.by_rank)
    }
    hosts = hosts_of(kept, reconciliation.runs, desired.jobs, foreign)
    loads = foreign_loads(kept, observation.probes, inputs.owner)
    queue_mounts = mounts_of(reconciliation.runs | reconciliation.queued, desired.jobs, multi_attach)
    dealer = Dealer(desired.jobs, reconciliation, hosts, loads, queue_mounts.values())
    problem = Problem(
        jobs=tuple(job for job in reconciliation.waiting if job.name not in diskless),
        hosts=dealer.hosts(),
        volumes=volume_states(desired.volumes, observation.disks, mounts.values(), kept),
        budget=None if desired.budget is None else max(0.0, desired.budget - spent),
    )
    freed = freed_machines(nodes)

    def solve_buying_if_needed(problem: Problem) -> tuple[Solution, list[str], dict[str, Offer]]:
        problem = undelivered.with_undelivered_last(problem, inputs.previous.undelivered_containers)
        solution = solve_without_buying(problem, demands)
        return (solution, [], {}) if solution else solve_with_offers(problem, demands, freed, search, inputs)

    solution, warnings, awaited = solve_buying_if_needed(problem)
    if priorities := dealer.hosts_to_keep(solution.placements):
        solution, warnings, awaited = solve_buying_if_needed(replace(problem, hosts=dealer.hosts(priorities)))
    held_back = [job for job in desired.jobs if job.name in reconciliation.held_back]
    unfit = unschedulable_jobs(replace(problem, jobs=()), held_back) if held_back else {}
    if unfit and (buyers := [d for d in demands if d.fleet.shim and not d.blocked]):
        pools = tuple(provisioning.pool_of(demand, search(demand.fleet, freed)) for demand in buyers)
        unfit = unschedulable_jobs(replace(problem, pools=pools), held_back)
    unplaced = solution.unplaced
    failures = inputs.previous.failures
    no_offer = {
        d.fleet.name for d in demands if d.blocked and leaves_out_all(d.fleet, failures, search, freed)
    }
    if {*blocked} - no_offer:  # what those fleets could hold is not known
        unplaced, unfit = {job: replace(why, status="pending") for job, why in unplaced.items()}, {}
    solution = replace(solution, unplaced=unplaced | diskless)
    solution = making_way.with_names_inherited(solution, nodes, reconciliation)
    later = [job for job in held_back if reconciliation.held_back[job.name].status == "pending"]
    needs = needs_of_purchases(solution, problem.jobs, later, problem.volumes, desired.default_container)
    return _Draft(reconciliation, demands, solution, warnings, unfit, awaited, in_vain, problem, needs)


def _build_plan(
    inputs: CapacityInputs,
    nodes: Sequence[Node],
    draft: _Draft,
    progress: Mapping[str, FleetProgress],
    search: SearchOffers,
) -> CapacityPlan:
    """Returns the plan for a draft, as yet without warnings and notes."""
    desired, previous, solution = inputs.desired, inputs.previous, draft.solution
    fleets = {fleet.name: fleet for fleet in desired.cloud_fleets}
    kept = [node for node in nodes if not is_leaving(node)]
    planned = [
        provisioning.planned_node(purchase, fleets[purchase.fleet], draft.needs.get(purchase.name, Needs()))
        for purchase in solution.purchases
    ]
    for node in planned:
        held_volumes.check_sizes_differ(node, desired.volumes, inputs.observation.disks)
    removed = removed_hosts(previous, nodes)
    orders = _orders(draft, nodes, progress)
    volumes = outages.tracked_volumes(inputs)
    volume_names = {volume.name for volume in volumes}
    disks = {name: disk for name, disk in inputs.observation.disks.items() if name in volume_names}
    before = [*previous.leaving, *previous.nodes]
    return CapacityPlan(
        nodes=tuple(sort_nodes(kept)),
        planned=tuple(sort_nodes(planned)),
        leaving=(*filter(is_leaving, nodes), *removed, *outages.still_leaving(inputs)),
        unseen=outages.unseen_nodes(inputs),
        orders=orders,
        release_first=(
            *uids_to_release_first(solution.purchases, nodes),
            *holders_of_volumes(orders.values(), nodes),
        ),
        blocked_fleets=tuple(
            d.fleet.name for d in draft.demands if d.blocked or (d.missing and d.fleet.name in draft.awaited)
        ),
        waiting=draft.awaited,
        failures=previous.failures,
        vain_purchases=draft.in_vain,
        undelivered_containers=previous.undelivered_containers,
        failed_backends=tuple(inputs.observation.failed_backends),
        record=without_unstarted(inputs.record, tasks_of(nodes, inputs.observation.probes)),
        placements=solution.placements,
        unplaced=draft.reconciliation.held_back
        | pending_while_hosts_unknown(solution.unplaced | draft.unfit, kept),
        optimal=solution.optimal,
        gpu_bound=solution.gpu_bound,
        cost_bound=solution.cost_bound,
        volumes=volumes,
        disks=disks,
        spare_zones=spare_zones(desired, disks, [*kept, *planned], search),
        fleets={
            d.fleet.name: _next_progress(d, nodes, progress[d.fleet.name], d.fleet.name in draft.awaited)
            for d in draft.demands
        },
        former_names=previous.former_names,
        events=record_events(previous.events, before, [*nodes, *removed, *planned], inputs.now),
    )


def _orders(draft: _Draft, nodes: Sequence[Node], progress: Mapping[str, FleetProgress]) -> dict[str, Order]:
    """Returns the order of each fleet that buys."""
    jobs_by_node: dict[str, list[Job]] = {}
    for job in draft.reconciliation.waiting:
        for placement in draft.solution.placements.get(job.name, ()):
            jobs_by_node.setdefault(placement.node, []).append(job)
    orders = {}
    for demand in draft.demands:
        name = demand.fleet.name
        if purchases := [purchase for purchase in draft.solution.purchases if purchase.fleet == name]:
            existing = [n for n in nodes if n.machine and name in (n.fleet, n.machine.fleet)]
            generation = progress[name].generation
            orders[name] = provisioning.order_of(
                demand, purchases, jobs_by_node, existing, generation, draft.needs
            )
    return orders


def _next_progress(
    demand: FleetDemand, nodes: Sequence[Node], progress: FleetProgress, waits: bool
) -> FleetProgress:
    """Returns the progress to store. A target is not carried out while it has nodes to buy or release."""
    fleet = demand.fleet
    existing = sum(node.fleet == fleet.name and not node.is_off for node in nodes)
    shrinks = fleet.target < (progress.target or 0) and existing > len(demand.kept)
    carried_out = progress.target if demand.missing or demand.blocked or shrinks else fleet.target
    return FleetProgress(carried_out, carried_out if waits else fleet.target, progress.generation)
