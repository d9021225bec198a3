"""From a name that a user typed to a way into its host."""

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
from pulumi_gpufleet.cli.support.pulumi_cli import Engine
from pulumi_gpufleet.summary import printable


@dataclass(frozen=True)
class Target:
    """A node, or one rank of a job on it."""

    estate: DeployedFleets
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
        return open_transport(self.route, self.estate.keyring, self.estate.desired.timeouts.connect)


def load(stack: str | None, folder: Path | None) -> Deployed:
    from pulumi_gpufleet.cli.support.state import (
        read_deployed,  # it imports Pulumi, which --help can do without
    )

    return read_deployed(Engine(stack, folder))


def find_job(deployed: Deployed, name: str, rank: int) -> Target:
    if name not in deployed.jobs:
        raise _unknown("job", name, list(deployed.jobs))
    board, job = deployed.jobs[name]
    run = board.job_plan.runs.get(job.name)
    if run is None:
        why = board.job_plan.unplaced.get(job.name)
        raise GpufleetError(f"Job {name} has not started" + (f": {printable(why.reason)}" if why else "."))
    if rank >= len(run.ranks):
        raise GpufleetError(f"--rank {rank}: the last rank of job {name} is {len(run.ranks) - 1}.")
    found = deployed.find_node(board, run.ranks[rank].place, run.ranks[rank].node)
    if found is None:
        raise GpufleetError(f"Job {name} ran on {run.ranks[rank].node}, which is gone, and its log with it.")
    return Target(*found, job, board.inputs.owner, run.task_id(rank))


def find_node_or_job(deployed: Deployed, name: str, rank: int | None) -> Target:
    """A rank picks the job, where a node has the same name."""
    if rank is None and name in deployed.nodes:
        return Target(*deployed.nodes[name])
    if rank is None and name not in deployed.jobs:
        raise _unknown("node or job", name, [*deployed.nodes, *deployed.jobs])
    return find_job(deployed, name, rank or 0)


def _unknown(what: str, name: str, names: list[str]) -> GpufleetError:
    shared = [label for label in names if label.endswith(f".{name}")]
    if shared:
        return GpufleetError(
            f"Several components have a {what} {format_value(name)}. Use one of: {format_names(shared)}."
        )
    advice = suggest(name, names, f"It has {format_names(names, 12)}." if names else "It has none.")
    return GpufleetError(f"The stack has no {what} {format_value(name)}. {advice}")
