"""Stops a fleet from buying node after node for a job that none of them can take.

Nodes are bought by the catalog's GPUs, which an image or a startup script may cut into MIG slices or give to
a process of its own. Once a node has come up like that and taken no job, its fleet buys only what `nodes`
asks for. That lasts while a job with the same `resources` waits, until the fleet or its launch settings are
edited, or the node turns out to be of use. A cut node is remembered once it has gone for being idle. One
with outside processes is never idle, and those may be chance, so it counts only while it stays.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpufleet.model.capacity import CapacityPlan, VainPurchase
from gpufleet.model.codec import encode
from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, report_of
from gpufleet.planning.capacity.failures import settings_digest
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.scheduler.topology import has_slices


def vain_purchases(
    inputs: CapacityInputs, kept: Sequence[Node], waiting: Sequence[Job]
) -> dict[str, VainPurchase]:
    """Returns the purchase that keeps each such fleet from growing, by the fleet's name."""
    known = dict(_newly_found(inputs, kept, waiting)) | inputs.previous.vain_purchases
    if not known:
        return {}
    wanted = set(map(_resources_digest, {job.requirements: job for job in waiting}.values()))
    nodes = {node.uid: node for node in kept}

    def is_of_no_use(each: VainPurchase) -> bool:
        node = nodes.get(each.uid)
        return bool(_obstacle(node, inputs)) if node and node.reachable else each.is_cut

    return {
        fleet: each
        for fleet, each in known.items()
        if each.resources in wanted
        and is_of_no_use(each)
        and each.settings == settings_digest(inputs.desired, fleet, each.backend)
    }


def _newly_found(
    inputs: CapacityInputs, kept: Sequence[Node], waiting: Sequence[Job]
) -> Iterator[tuple[str, VainPurchase]]:
    """Yields the new nodes on which the last plan put a job that still waits, each with its fleet."""
    previous = inputs.previous
    new = {node.name for node in (*previous.planned, *previous.unseen, *previous.nodes) if node.is_new}
    meant_for = {rank.node: job for job in waiting for rank in previous.placements.get(job.name, ())}
    for node in (node for node in kept if node.name in new and not node.outdated):
        if (job := meant_for.get(node.name)) and (obstacle := _obstacle(node, inputs)):
            reason = f"{node.name} was bought for job {job.name}, and came up with {obstacle}"
            settings = settings_digest(inputs.desired, node.fleet, node.backend)
            resources, is_cut = _resources_digest(job), bool(node.shape and has_slices(node.shape.gpus))
            yield node.fleet, VainPurchase(node.uid, node.backend, reason, resources, settings, is_cut)


def _obstacle(node: Node, inputs: CapacityInputs) -> str | None:
    """Returns what may have kept jobs off a node that has started none."""
    report = report_of(node, inputs.observation.probes)
    if report is None or any(task.state != "queued" for task in report.tasks):
        return None
    if report.outside_processes:
        return "outside processes on its GPUs"
    return "its GPUs cut into MIG slices" if has_slices(report.facts.shape.gpus) else None


def _resources_digest(job: Job) -> str:
    return hashlib.sha256(encode(job.requirements).encode()).hexdigest()[:16]


def with_vain_purchases_explained(plan: CapacityPlan, jobs: Sequence[Job]) -> CapacityPlan:
    """Returns the plan with a warning for each fleet that does not grow, and a reason for its jobs."""
    warnings, unplaced = list(plan.warnings), dict(plan.unplaced)
    for fleet, each in plan.vain_purchases.items():
        warnings.append(
            f"Fleet {fleet} buys no node for jobs, since {each.reason}. Edit the job's `resources`, or the "
            "fleet's `startup_script` or `image`."
        )
        for job in (job for job in jobs if job.fleets is None or fleet in job.fleets):
            if (why := unplaced.get(job.name)) and not why.blocked:
                text = f"fleet {fleet} stays at its size, since {each.reason}; {why.reason}"
                unplaced[job.name] = replace(why, reason=text)
    return replace(plan, warnings=tuple(warnings), unplaced=unplaced)
