"""What a preview must refuse, warn of or explain about hosts and their jobs."""

from collections.abc import Mapping

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.desired import DesiredState
from gpufleet.model.runs import Run
from gpufleet.text import dollars, format_duration, format_names


def warnings_and_notes(
    wants: DesiredState, decision: CapacityPlan, runs: Mapping[str, Run]
) -> tuple[list[str], tuple[str, ...]]:
    """Warnings and notes. `runs` are those from before any node left."""
    warnings, notes = [], []
    for node in decision.nodes:
        if node.stopped:
            warnings.append(f"{node.name} is {node.reason}. It gets no new jobs until it is started again.")
        elif node.reachable is False and node.status != "provisioning":
            warnings.append(f"{node.name} is unreachable, and gets no new jobs: {node.reason}")
        elif node.health == "failure":
            warnings.append(f"{node.name} is unhealthy, and gets no new jobs: {node.health_reason}")
        elif node.health == "warning":
            warnings.append(f"{node.name} has a health warning: {node.health_reason}")

    running: dict[str, list[str]] = {}
    for run in runs.values():
        for rank in run.ranks if not run.finished else ():
            running.setdefault(rank.place, []).append(run.job)
    replaced = {node.name for node in decision.planned}
    quiet: dict[str, dict[str, None]] = {}
    for node in decision.leaving:
        fate = f"{'replaced' if node.name in replaced else 'released'}: {node.reason}"
        if node.uid in running and node.status == "terminating":
            warnings.append(
                f"{node.name} is {fate}. This stops the running jobs {format_names(running[node.uid], 50)}."
            )
        else:
            quiet.setdefault(fate, {})[node.name] = None
    notes += [
        f"{format_names(names)} {'is' if len(names) == 1 else 'are'} {fate}." for fate, names in quiet.items()
    ]
    return warnings, (*notes, *_time_rules(wants, decision))


def _time_rules(wants: DesiredState, decision: CapacityPlan) -> list[str]:
    notes = []
    for fleet in wants.cloud_fleets:
        count = sum(node.fleet == fleet.name for node in (*decision.nodes, *decision.planned))
        if fleet.shim and fleet.idle_duration is not None and count > fleet.min:
            notes.append(
                f"Fleet {fleet.name}: idle_duration ({format_duration(fleet.idle_duration)}) acts only at "
                "the next `pulumi up`. Until then an idle node keeps billing."
            )
    busy = {rank.node for run in decision.runs.values() if not run.finished for rank in run.ranks}
    idle = [
        n for n in decision.nodes if n.offer and n.status == "idle" and n.reachable and n.name not in busy
    ]
    if idle:
        cost = dollars(sum(node.price for node in idle))
        notes.append(f"Idle nodes cost {cost}: {format_names(node.name for node in idle)}.")
    return notes
