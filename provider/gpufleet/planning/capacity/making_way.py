"""Decides which nodes make way for a job that needs a node with another workload.

A node that no job uses goes if that lets a waiting job start: for its place under `nodes.max`, its part of
the budget, or a volume that it holds. No more go than it takes.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpufleet.model.nodes import Node, report_of
from gpufleet.model.placement import Problem, Solution
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.provisioning import CannotBuy
from gpufleet.planning.capacity.workloads import Needs
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.scheduler.workloads import may_make_way
from gpufleet.text import format_names, group_names


@dataclass(frozen=True)
class Outcome:
    """What would be placed and bought if some nodes went."""

    solution: Solution
    needs: Mapping[str, Needs]  # by new node


def nodes_making_way(
    inputs: CapacityInputs,
    nodes: Sequence[Node],
    state: Reconciliation,
    problem: Problem,
    solution: Solution,
    trial: Callable[[Sequence[Node]], Outcome],
) -> dict[str, Node]:
    """Returns those of `nodes` that go for the jobs which `solution` leaves waiting, marked, by uid.

    It tries the plan without all that might go, and then spares each one that makes no difference.
    """
    if not (solution.unplaced and any(node.workload for node in nodes)):
        return {}
    priorities = {job.name: job.priority for job in state.waiting}

    def worth(each: Solution) -> list[int]:
        return sorted((priorities[name] for name in each.placements), reverse=True)

    going, best = _candidates(inputs, nodes, state, problem, solution), None
    while going and not best:
        try:
            best = trial(going)
        except CannotBuy as error:  # those fleets could not replace their nodes
            others = [node for node in going if node.fleet not in error.fleets]
            going = others if len(others) < len(going) else []
    if not best or worth(best.solution) <= worth(solution):
        return {}
    for node in tuple(going):
        fewer = [other for other in going if other is not node]
        with suppress(CannotBuy):
            if fewer and worth((outcome := trial(fewer)).solution) >= worth(best.solution):
                going, best = fewer, outcome
    if any(_is_bought_again(node, best) for node in going):
        return {}
    helped = (name for name in best.solution.placements if name not in solution.placements)
    reason = f"job {format_names(group_names(helped))} needs a node with another container or volumes"
    return {node.uid: as_replaced(node, reason) for node in going}


def _candidates(
    inputs: CapacityInputs, nodes: Sequence[Node], state: Reconciliation, problem: Problem, solution: Solution
) -> list[Node]:
    """Returns the nodes that might go. First come those to spare: for a blocked job, and then by price."""
    unplaced = {job.needs: job for job in state.waiting if job.name in solution.unplaced}.values()
    volumes = {volume.name: volume for volume in problem.volumes}
    taken = {rank.node for ranks in solution.placements.values() for rank in ranks}
    taken |= {node for job, node in state.queued_on.items() if job in solution.unplaced}
    later = {job.container_digest for job in inputs.desired.jobs if job.name in state.held_back}
    found = (
        node
        for node in unused_nodes(inputs, nodes, state)
        if node.name not in taken
        if any(may_make_way(node.workload, job, volumes, node.backend) for job in unplaced)
    )
    return sorted(found, key=lambda n: (n.workload and n.workload.container not in later, n.price))


def _is_bought_again(node: Node, outcome: Outcome) -> bool:
    """Returns whether the node is new, and its like would be bought. That might go on for ever."""
    assert node.machine and node.offer
    return node.is_new and any(
        (each.fleet, each.offer.in_any_zone) == (node.fleet, node.offer.in_any_zone)
        and (each.offer.shape.disk_gb or 0) <= (node.offer.shape.disk_gb or 0)
        and outcome.needs.get(each.name, Needs()).workload(each.offer).digest == node.machine.workload
        for each in outcome.solution.purchases
    )


def with_names_inherited(solution: Solution, nodes: Sequence[Node], state: Reconciliation) -> Solution:
    """Returns the solution with its purchases' slots swapped, so that a restarted job keeps its node's name.

    Its old node stays if the new one doesn't come, and must not then find its name taken by another job's.
    """
    leaving = {node.uid: node.name for node in nodes if node.workload and node.awaits_successor}
    purchases = {purchase.name: purchase for purchase in solution.purchases}
    renamed = {name: name for name in purchases}
    for job, ranks in solution.placements.items() if leaving else ():
        run = state.record.latest(job)
        new, old = ranks[0].node, run and leaving.get(run.ranks[0].place)
        if new in purchases and old in purchases and purchases[new].fleet == purchases[old].fleet:
            other = next(name for name in renamed if renamed[name] == old)
            renamed[other], renamed[new] = renamed[new], old
    if all(name == given for name, given in renamed.items()):
        return solution
    placements = {
        job: tuple(replace(rank, node=renamed.get(rank.node, rank.node)) for rank in ranks)
        for job, ranks in solution.placements.items()
    }
    moved = (replace(purchases[name], slot=purchases[given].slot) for name, given in renamed.items())
    return replace(solution, placements=placements, purchases=tuple(moved))


def superseded_nodes(inputs: CapacityInputs, nodes: Sequence[Node]) -> set[str]:
    """Returns the uids of the nodes that began to make way, and whose names others have taken.

    Such a node is busy only with runs that are to restart. It stayed for want of a successor for those, or
    since the `up` was cut short.
    """
    counts = Counter(node.name for node in nodes)
    busy = [node for node in nodes if node.workload and node.status == "busy" and counts[node.name] > 1]
    if not busy:
        return set()
    going = {node.uid for node in unused_nodes(inputs, busy, inputs.reconcile_jobs(nodes))}
    taken = {node.name for node in nodes if node.uid not in going}
    return {node.uid for node in busy if node.uid in going and node.name in taken}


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
