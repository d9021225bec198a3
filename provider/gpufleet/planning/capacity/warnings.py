"""What a preview must refuse, warn of or explain about hosts and their jobs."""

from collections.abc import Mapping, Sequence

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Ref
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk, Probes, report_of
from gpufleet.model.runs import Run
from gpufleet.planning.nodes.discovery import UNLISTED
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.text import dollars, format_duration, format_names


def host_errors(wants: DesiredState, nodes: Sequence[Node], probes: Probes) -> list[str]:
    faults = []
    twins: dict[str, Node] = {}
    for node in nodes:
        probe = probes.get(node.uid)
        if node.machine and node.machine.reason == UNLISTED and isinstance(probe, ProbeOk):
            faults.append(unlisted_error(node.name, node.machine.ref))
        if is_leaving(node):
            continue
        # A booting node refuses our key until its first-boot set-up has run.
        if isinstance(probe, ProbeFailed) and probe.stops_deploy(node) and node.status != "provisioning":
            faults.append(f"{node.name}: {probe.reason}")
        report = report_of(node, probes)
        if report and not node.offer and (twin := twins.setdefault(report.shim_id, node)) is not node:
            faults.append(f"{twin.uid} and {node.uid} are the same host. List it once.")
    asked = [probes[node.uid] for node in nodes if node.uid in probes]
    # With cloud fleets the deploy goes on, since they may have machines to replace or release.
    if not faults and asked and not wants.cloud_fleets and all(isinstance(s, ProbeFailed) for s in asked):
        reasons = [probe.reason for probe in asked if isinstance(probe, ProbeFailed)]
        faults += ["No host answers. Check this machine's network.", *reasons]
    return faults


def unlisted_error(node: str, machine: Ref) -> str:
    return (
        f"{node} ({machine.id}) is running, but {machine.backend} does not list it. "
        "Check that your credentials are for its account, and that its tags are intact."
    )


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
