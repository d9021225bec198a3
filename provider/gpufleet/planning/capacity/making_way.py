"""Decides which nodes are removed because of what they were bought with.

- A node that no job uses goes if that lets a waiting job start: for its place under `nodes.max`, its part of
  the budget, or a volume that it holds. No more go than it takes.
- A node that no job uses goes if it has a volume that the stack has dropped.
- A job whose container the last orders didn't get goes after the others, so that a bad image starves none.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, report_of
from gpufleet.model.placement import Problem, Solution, Unplaced
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.provisioning import CannotBuy
from gpufleet.planning.capacity.workloads import Needs
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.planning.volumes.protection import on_delete
from gpufleet.scheduler.workloads import may_make_way
from gpufleet.text import format_all_names, format_names, group_names

# The solution and its new nodes' needs, if these nodes were marked to go.
Trial = Callable[[Mapping[str, Node]], tuple[Solution, Mapping[str, Needs]]]

_GOES_LAST = Unplaced("pending", "the last `up` got no container with its image, so other jobs go first")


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
        node.uid: _mark(node, "")
        for node in _unused(inputs, nodes, state)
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
    reason = f"no job uses it, and job {names} needs a node with another container or volumes"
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


def without_dropped_volumes(inputs: CapacityInputs, nodes: Sequence[Node]) -> tuple[list[Node], list[str]]:
    """Returns the nodes, with those marked that have a dropped volume and no job.

    It also returns an error for each disk that is to be deleted, and that a node which stays has.
    """
    declared = {volume.name for volume in inputs.desired.volumes}
    kept = [node for node in nodes if not is_leaving(node)]
    dropped = {n.uid: names for n in kept if n.workload and (names := {*n.workload.volumes} - declared)}
    if not dropped:
        return list(nodes), []
    unused = {node.uid for node in _unused(inputs, kept, inputs.reconcile_jobs(kept))}
    disks = inputs.observation.disks
    errors = [
        f"volumes.{volume.name}: its disk can't be deleted while {format_all_names(holders)} has it, which "
        "is until that node is gone. Put the volume back, and drop it once the node answers and is idle."
        for volume in inputs.previous.volumes
        if volume.name in disks and not volume.volume_id
        if on_delete(volume, disks[volume.name], during_up=True) == "delete"
        if (
            holders := [n.name for n in kept if volume.name in dropped.get(n.uid, ()) and n.uid not in unused]
        )
    ]
    return [
        _mark(node, f"it was bought with volume {format_names(sorted(dropped[node.uid]))}, which was dropped")
        if node.uid in dropped and node.uid in unused
        else node
        for node in nodes
    ], errors


def _unused(inputs: CapacityInputs, nodes: Sequence[Node], state: Reconciliation) -> list[Node]:
    """Returns the cloud nodes that answer, and on which nothing runs but what is to be stopped anyway."""
    busy = jobs_by_uid(state.runs)

    def is_unused(node: Node) -> bool:
        report = report_of(node, inputs.observation.probes)
        if not (node.machine and report) or node.uid in busy or node.is_starting_up or node.drain:
            return False
        has_others = any(task.active and task.owner != inputs.owner for task in report.tasks)
        return not (has_others or report.has_login or report.outside_processes or report.foreign_gpus)

    return list(filter(is_unused, nodes))


def _mark(node: Node, reason: str) -> Node:
    return replace(node, status="terminating", reason=reason, awaits_successor=True)


def undelivered_containers(inputs: CapacityInputs, nodes: Sequence[Node]) -> dict[str, int]:
    """Returns how many orders have asked in vain for each container that a job needs and no node is."""
    previous = inputs.previous
    counts = Counter(previous.undelivered_containers)
    for fleet, order in previous.orders.items():
        new = (
            n.machine for n in nodes if n.fleet == fleet and n.ref not in order.existing and not is_leaving(n)
        )
        arrived = {machine.slot for machine in new if machine}
        empty = (batch for batch in order.batches if arrived.isdisjoint(batch.slots))
        counts.update({each.container for batch in empty for each in batch.workloads if each.container})
    if not counts:
        return {}
    wanted = {job.container_digest for job in inputs.desired.jobs}
    wanted -= {node.workload.container for node in nodes if node.workload and not is_leaving(node)}
    return {digest: count for digest, count in sorted(counts.items()) if digest in wanted}


def jobs_to_go_last(jobs: Sequence[Job], undelivered: Mapping[str, int]) -> set[str]:
    """Returns the jobs whose containers were asked for in vain more often than another job's."""
    counts = {job.name: undelivered.get(job.container_digest, 0) for job in jobs} if undelivered else {}
    least = min(counts.values(), default=0)
    return {name for name, count in counts.items() if count > least}


def with_others_first(solution: Solution, others: Solution, last: Collection[str]) -> Solution | None:
    """Returns `others`, which lacks the jobs that go last, if those took room from the rest in `solution`."""
    if len(others.placements) <= len(solution.placements.keys() - {*last}):
        return None
    waiting = {job: solution.unplaced.get(job, _GOES_LAST) for job in sorted(last)}
    return replace(others, unplaced=others.unplaced | waiting, optimal=False)
