"""Finds the node or job that a user named in a deployed stack, and connects to its host."""

from dataclasses import dataclass
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.transport import Transport
from gpufleet.model.access import Route
from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node
from gpufleet.spec.diagnostics import format_value, suggest
from gpufleet.text import format_names
from gpufleet.views.status import Deployed, DeployedFleets
from pulumi_gpufleet.cli.support.pulumi_cli import PulumiCli
from pulumi_gpufleet.tables import printable


@dataclass(frozen=True)
class Destination:
    """What a command connects to: a node, or one rank of a job on it."""

    fleets: DeployedFleets
    node: Node
    job: Job | None = None
    owner: str = ""  # of the task: a Scheduler's is not its fleet's
    task_id: str = ""

    @property
    def route(self) -> Route:
        if self.node.route is None:
            raise GpufleetError(f"{self.node.name} has no address yet. Run `pulumi up`.")
        return self.node.route

    def connect(self) -> Transport:
        return open_transport(self.route, self.fleets.keyring, self.fleets.desired.timeouts.connect)


def load_deployed(stack: str | None, folder: Path | None) -> Deployed:
    """Returns what the stack's state says is deployed. Raises if that is nothing."""
    from pulumi_gpufleet.cli.support.state import State  # it imports Pulumi, which --help can do without

    deployed = State(PulumiCli(stack, folder).export()).deployed
    if not deployed.fleet_components:
        raise GpufleetError(
            "The stack has no gpufleet resources. Run `pulumi up`, or name another with --stack."
        )
    return deployed


def find_job(deployed: Deployed, name: str, rank: int) -> Destination:
    """Returns where a rank of the job runs or ran. Raises if it has not started, or its node is gone."""
    if name not in deployed.jobs:
        raise _unknown_name_error("job", name, list(deployed.jobs))
    jobs, job = deployed.jobs[name]
    run = jobs.job_plan.record.latest(job.name)
    if run is None:
        unplaced = jobs.job_plan.unplaced.get(job.name)
        why = f" At the last `pulumi up`: {printable(unplaced.reason)}" if unplaced else ""
        raise GpufleetError(f"Job {name} has not started.{why}")
    if rank >= len(run.ranks):
        raise GpufleetError(f"--rank {rank}: the last rank of job {name} is {len(run.ranks) - 1}.")
    found = deployed.find_node(jobs, run.ranks[rank].place, run.ranks[rank].node)
    if found is None:
        raise GpufleetError(f"Job {name} ran on {run.ranks[rank].node}, which is gone, and its log with it.")
    return Destination(*found, job, jobs.inputs.owner, run.task_id(rank))


def find_node_or_job(deployed: Deployed, name: str, rank: int | None) -> Destination:
    """Returns the node or the job with this name. Where both have it, a rank picks the job."""
    if rank is None and name in deployed.nodes:
        return Destination(*deployed.nodes[name])
    if rank is None and name not in deployed.jobs:
        raise _unknown_name_error("node or job", name, [*deployed.nodes, *deployed.jobs])
    return find_job(deployed, name, rank or 0)


def _unknown_name_error(what: str, name: str, names: list[str]) -> GpufleetError:
    shared = [label for label in names if label.endswith(f".{name}")]
    if shared:
        return GpufleetError(
            f"Several components have a {what} {format_value(name)}. Use one of: {format_names(shared)}."
        )
    advice = suggest(name, names, f"It has {format_names(names, 12)}." if names else "It has none.")
    return GpufleetError(f"The stack has no {what} {format_value(name)}. {advice}")
