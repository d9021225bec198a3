"""Puts the jobs whose containers earlier orders didn't get behind the others of their priority.

So a bad image does not starve those. No plan learns why a container did not come, and it may only have been
sold out, so a job never yields to one of a lower priority.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpufleet.model.nodes import Node
from gpufleet.model.placement import Problem
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.nodes.status import is_leaving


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


def with_undelivered_last(problem: Problem, undelivered: Mapping[str, int]) -> Problem:
    """Returns the problem with each priority split into steps, one for each order in vain."""
    if not undelivered:
        return problem
    most = max(undelivered.values())
    steps = most + 1
    jobs = (
        replace(job, priority=job.priority * steps + most - undelivered.get(job.container_digest, 0))
        for job in problem.jobs
    )
    hosts = (replace(host, kept_for=host.kept_for * steps) for host in problem.hosts)
    return replace(problem, jobs=tuple(jobs), hosts=tuple(hosts))
