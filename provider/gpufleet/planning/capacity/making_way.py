"""Decides which nodes make way for a job that needs a node with another workload.

A node that no job uses goes if that lets a waiting job start: for its place under `nodes.max`, its part of
the budget, or a volume that it holds. No more go than it takes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.nodes import Node, report_of
from gpufleet.model.placement import Problem, Solution
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.provisioning import CannotBuy
from gpufleet.planning.capacity.workloads import Needs
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.scheduler.workloads import may_make_way
from gpufleet.text import format_names, group_names

# The solution and its new nodes' needs, if these nodes were marked to go.
Trial = Callable[[Mapping[str, Node]], tuple[Solution, Mapping[str, Needs]]]


def nodes_making_way(
    inputs: CapacityInputs,
    nodes: Sequence[Node],
    state: Reconciliation,
    problem: Problem,
    solution: Solution,
    trial: Trial,
) -> dict[str, Node]:
    """Returns those of `nodes` that go for the jobs which `solution` leaves waiting, marked, by uid."""
    if not (solution.unplaced and any(node.workload for node in nodes)):
        return {}
    jobs = {job.name: job for job in state.waiting}
    unplaced = {jobs[name].needs: jobs[name] for name in solution.unplaced}.values()
    volumes = {volume.name: volume for volume in problem.volumes}
    taken = {rank.node for ranks in solution.placements.values() for rank in ranks}
    taken |= {node for job, node in state.queued_on.items() if job in solution.unplaced}
    going = {
        node.uid: as_replaced(node, "")
        for node in unused_nodes(inputs, nodes, state)
        if node.name not in taken
        if any(may_make_way(node.workload, job, volumes, node.backend) for job in unplaced)
    }

    def worth(each: Solution) -> list[int]:
        return sorted((jobs[name].priority for name in each.placements), reverse=True)

    best, needs = solution, dict[str, Needs]()
    while going and best is solution:
        try:
            best, found = trial(going)
            needs = dict(found)
        except CannotBuy as error:
            rest = {uid: node for uid, node in going.items() if node.fleet not in error.fleets}
            going = rest if len(rest) < len(going) else {}
    if worth(best) <= worth(solution):
        return {}
    # Those that a blocked job will need are the first to be spared, and then the cheapest.
    later = {job.container_digest for job in inputs.desired.jobs if job.name in state.held_back}
    for node in sorted(
        going.values(), key=lambda n: (n.workload and n.workload.container not in later, n.price)
    ):
        if fewer := {uid: other for uid, other in going.items() if uid != node.uid}:
            try:
                other, found = trial(fewer)
            except CannotBuy:
                continue
            if worth(other) >= worth(best):
                going, best, needs = fewer, other, dict(found)
    if any(_is_bought_again(node, best, needs) for node in going.values()):
        return {}
    names = format_names(group_names(name for name in best.placements if name not in solution.placements))
    reason = f"job {names} needs a node with another container or volumes"
    return {uid: replace(node, reason=reason) for uid, node in going.items()}


def _is_bought_again(node: Node, solution: Solution, needs: Mapping[str, Needs]) -> bool:
    """Returns whether the node is new, and its like would be bought. That might go on for ever."""
    assert node.machine and node.offer
    return node.is_new and any(
        (each.fleet, each.offer.in_any_zone) == (node.fleet, node.offer.in_any_zone)
        and (each.offer.shape.disk_gb or 0) <= (node.offer.shape.disk_gb or 0)
        and needs.get(each.name, Needs()).workload(each.offer).digest == node.machine.workload
        for each in solution.purchases
    )


def unused_nodes(inputs: CapacityInputs, nodes: Sequence[Node], state: Reconciliation) -> list[Node]:
    """Returns the cloud nodes that answer, and on which nothing runs but what is to be stopped anyway."""
    busy = jobs_by_uid(state.runs)

    def is_unused(node: Node) -> bool:
        report = report_of(node, inputs.observation.probes)
        if not (node.machine and report) or node.uid in busy or node.is_starting_up or node.drain:
            return False
        has_others = any(task.active and task.owner != inputs.owner for task in report.tasks)
        return not (has_others or report.has_login or report.outside_processes or report.foreign_gpus)

    return list(filter(is_unused, nodes))


def as_replaced(node: Node, reason: str) -> Node:
    """Returns the node marked to go. A run that is to restart stays on it if no successor comes."""
    return replace(node, status="terminating", reason=reason, awaits_successor=True)
