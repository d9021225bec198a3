"""What a preview must refuse, warn of or explain about hosts and their jobs."""

from collections.abc import Mapping, Sequence

from gpufleet.model.capacity import Decision
from gpufleet.model.cloud import Ref
from gpufleet.model.desired import Wants
from gpufleet.model.nodes import Answer, Node, Sightings, Silence, report_of
from gpufleet.model.runs import Run
from gpufleet.planning.nodes.discovery import UNLISTED
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.text import dollars, some, span_of_time


def host_faults(wants: Wants, nodes: Sequence[Node], sightings: Sightings) -> list[str]:
    faults = []
    twins: dict[str, Node] = {}
    for node in nodes:
        sighting = sightings.get(node.place)
        if node.machine and node.machine.reason == UNLISTED and isinstance(sighting, Answer):
            faults.append(unlisted_fault(node.name, node.machine.ref))
        if is_leaving(node):
            continue
        # A booting node refuses our key until its first-boot set-up has run.
        if isinstance(sighting, Silence) and sighting.stops_deploy(node) and node.status != "provisioning":
            faults.append(f"{node.name}: {sighting.reason}")
        report = report_of(node, sightings)
        if report and not node.offer and (twin := twins.setdefault(report.shim_id, node)) is not node:
            faults.append(f"{twin.place} and {node.place} are the same host. List it once.")
    asked = [sightings[node.place] for node in nodes if node.place in sightings]
    # With cloud fleets the deploy goes on, since they may have machines to replace or release.
    if not faults and asked and not wants.cloud_fleets and all(isinstance(s, Silence) for s in asked):
        reasons = [sighting.reason for sighting in asked if isinstance(sighting, Silence)]
        faults += ["No host answers. Check this machine's network.", *reasons]
    return faults


def unlisted_fault(node: str, machine: Ref) -> str:
    return (
        f"{node} ({machine.id}) is running, but {machine.backend} does not list it. "
        "Check that your credentials are for its account, and that its tags are intact."
    )


def advice(wants: Wants, decision: Decision, runs: Mapping[str, Run]) -> tuple[list[str], tuple[str, ...]]:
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
        if node.place in running and node.status == "terminating":
            warnings.append(
                f"{node.name} is {fate}. This stops the running jobs {some(running[node.place], 50)}."
            )
        else:
            quiet.setdefault(fate, {})[node.name] = None
    notes += [f"{some(names)} {'is' if len(names) == 1 else 'are'} {fate}." for fate, names in quiet.items()]
    return warnings, (*notes, *_time_rules(wants, decision))


def _time_rules(wants: Wants, decision: Decision) -> list[str]:
    notes = []
    for fleet in wants.cloud_fleets:
        count = sum(node.fleet == fleet.name for node in (*decision.nodes, *decision.planned))
        if fleet.shim and fleet.idle_duration is not None and count > fleet.min:
            notes.append(
                f"Fleet {fleet.name}: idle_duration ({span_of_time(fleet.idle_duration)}) acts only at "
                "the next `pulumi up`. Until then an idle node keeps billing."
            )
    busy = {rank.node for run in decision.runs.values() if not run.finished for rank in run.ranks}
    idle = [
        n for n in decision.nodes if n.offer and n.status == "idle" and n.reachable and n.name not in busy
    ]
    if idle:
        notes.append(f"Idle nodes cost {dollars(sum(n.price for n in idle))}: {some(n.name for n in idle)}.")
    return notes
