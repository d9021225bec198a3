"""Finds the problems with nodes that stop an operation. Any other problem only marks its node."""

from collections.abc import Mapping, Sequence

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Ref
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk, Probes, report_of
from gpufleet.planning.nodes.discovery import UNLISTED
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.spec.unknown import is_unknown


def host_errors(desired: DesiredState, nodes: Sequence[Node], probes: Probes) -> list[str]:
    """Returns the errors that the probes reveal.

    Those are a machine that answers though its cloud does not list it, a failed probe that `stops_deploy`,
    a host that is listed twice, and a stack of the user's own hosts of which none answers.
    """
    errors = []
    by_shim_id: dict[str, Node] = {}
    for node in nodes:
        probe = probes.get(node.uid)
        if node.machine and node.machine.reason == UNLISTED and isinstance(probe, ProbeOk):
            errors.append(unlisted_error(node.name, node.machine.ref))
        if is_leaving(node):
            continue
        # A booting node refuses our key until its first-boot set-up has run.
        if isinstance(probe, ProbeFailed) and probe.stops_deploy(node) and node.status != "provisioning":
            errors.append(f"{node.name}: {probe.reason}")
        report = report_of(node, probes)
        if report and not node.offer and (first := by_shim_id.setdefault(report.shim_id, node)) is not node:
            errors.append(f"{first.uid} and {node.uid} are the same host. List it once.")
    results = [probes[node.uid] for node in nodes if node.uid in probes]
    failures = [probe.reason for probe in results if isinstance(probe, ProbeFailed)]
    # With cloud fleets the operation goes on, since they may have machines to replace or release.
    if not errors and not desired.cloud_fleets and results and len(failures) == len(results):
        return ["No host answers. Check this machine's network.", *failures]
    return errors


def unlisted_error(node: str, machine: Ref) -> str:
    return (
        f"{node} ({machine.id}) is running, but {machine.backend} does not list it. "
        "Check that your credentials are for its account, and that its tags are intact."
    )


def check_logins(previous: Sequence[Node], nodes: Sequence[Node], jobs: Mapping[str, Sequence[str]]) -> None:
    """Raises if the `user` of one of the user's own hosts changes under a job. `jobs` is by uid.

    The shim lives in its user's home, so another user would find no job and start it a second time.
    """
    users = {node.uid: node.route.target.user for node in previous if node.route and node.route.target}
    for node in nodes:
        if node.machine or node.uid not in jobs:
            continue
        user = node.route.target.user if node.route and node.route.target else None
        if users.get(node.uid, user) != user and not is_unknown(user):
            raise GpufleetError(
                f"fleets.{node.fleet}: {node.uid} runs job {jobs[node.uid][-1]} as {users[node.uid]}, so "
                f"its `user` can't become {user}. First run an `up` with its jobs finished or removed."
            )
