"""The errors about nodes that stop an operation."""

from collections.abc import Sequence

from gpufleet.model.cloud import Ref
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk, Probes, report_of
from gpufleet.planning.nodes.discovery import UNLISTED
from gpufleet.planning.nodes.status import is_leaving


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
