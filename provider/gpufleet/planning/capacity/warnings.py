"""Writes the warnings and notes that a preview shows about a capacity plan's nodes."""

from collections.abc import Iterator, Mapping, Sequence

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.model.runs import Run
from gpufleet.planning.capacity.termination import nodes_released_first
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.planning.nodes.status import is_unreachable
from gpufleet.text import dollars, format_duration, format_names


def warnings_and_notes(
    desired: DesiredState, plan: CapacityPlan, runs: Mapping[str, Run]
) -> tuple[list[str], tuple[str, ...]]:
    """Returns the plan's warnings and its notes. `runs` are those from before any node left."""
    warnings = list(_node_warnings(plan.nodes))
    jobs = jobs_by_uid(runs)
    replaced = {node.name for node in plan.planned}
    names_by_fate: dict[str, dict[str, None]] = {}
    for node in plan.leaving:
        if node.awaits_successor and node.fleet in plan.blocked_fleets:
            continue  # it stays, as a fault will say
        fate = f"{'replaced' if node.name in replaced else 'released'}: {node.reason}"
        if node.uid in jobs and node.status == "terminating":
            warnings.append(
                f"{node.name} is {fate}. This stops the running jobs {format_names(jobs[node.uid], 50)}."
            )
        else:
            names_by_fate.setdefault(fate, {})[node.name] = None
    # A launch that fails after these are gone leaves fewer nodes than before.
    if first := [node.name for node in nodes_released_first(plan)]:
        warnings.append(
            f"A reservation is too full for the new nodes, so these go first: {format_names(first)}."
        )
    notes = [
        f"{format_names(names)} {'is' if len(names) == 1 else 'are'} {fate}."
        for fate, names in names_by_fate.items()
    ]
    return warnings, (*notes, *_idle_notes(desired, plan))


def _node_warnings(nodes: Sequence[Node]) -> Iterator[str]:
    for node in nodes:
        if node.stopped:
            yield f"{node.name} is {node.reason}. It gets no new jobs until it is started again."
        elif is_unreachable(node):
            yield f"{node.name} is unreachable, and gets no new jobs: {node.reason}"
        elif node.health == "failure":
            yield f"{node.name} is unhealthy, and gets no new jobs: {node.health_reason}"
        elif node.health == "warning":
            yield f"{node.name} has a health warning: {node.health_reason}"


def _idle_notes(desired: DesiredState, plan: CapacityPlan) -> Iterator[str]:
    """Yields what idle nodes cost, and that only an `up` releases them."""
    for fleet in desired.cloud_fleets:
        count = sum(node.fleet == fleet.name for node in (*plan.nodes, *plan.planned))
        if fleet.shim and fleet.idle_duration is not None and count > fleet.min:
            yield (
                f"Fleet {fleet.name}: idle_duration ({format_duration(fleet.idle_duration)}) acts only at "
                "the next `pulumi up`. Until then an idle node keeps billing."
            )
    busy = {placement.node for placements in plan.placements.values() for placement in placements}
    idle = [n for n in plan.nodes if n.offer and n.status == "idle" and n.reachable and n.name not in busy]
    if idle:
        cost = dollars(sum(node.price for node in idle))
        yield f"Idle nodes cost {cost}: {format_names(node.name for node in idle)}."
