"""Puts last the jobs whose containers earlier orders didn't get, so that a bad image starves no other."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Solution, Unplaced
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.nodes.status import is_leaving

_GOES_LAST = Unplaced("pending", "the last `up` got no container with its image, so other jobs go first")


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
