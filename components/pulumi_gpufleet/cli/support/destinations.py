"""Finds the node or job that a user named in a deployed stack, and connects to its host."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.connect import OpenTransport, open_transport
from gpufleet.hosts.errors import Unreachable
from gpufleet.hosts.probe import probe_hosts
from gpufleet.hosts.transport import Transport
from gpufleet.model.access import Route
from gpufleet.model.desired import Job
from gpufleet.model.members import base_name, is_member
from gpufleet.model.nodes import Node, Probes
from gpufleet.model.runs import Run
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes.power import may_switch_off
from gpufleet.spec.diagnostics import format_value, suggest
from gpufleet.text import format_names, natural_key
from gpufleet.views.selection import matching_jobs
from gpufleet.views.status import (
    MAY_BE_OFF,
    Deployed,
    DeployedFleets,
    current_status,
    should_probe_for_status,
)
from pulumi_gpufleet.cli.support.pulumi_cli import PulumiCli
from pulumi_gpufleet.tables import printable

TaskKey = tuple[str, str]  # a task's owner and id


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

    def connect(self, open_with: OpenTransport = open_transport) -> Transport:
        try:
            return open_with(self.route, self.fleets.keyring, self.fleets.desired.timeouts.connect)
        except Unreachable as error:
            if may_switch_off(self.node, self.fleets.desired):
                raise Unreachable(f"{error} {MAY_BE_OFF}") from error
            raise


@dataclass
class HostTasks:
    """Tasks of one owner on one node, which one call can serve."""

    destination: Destination
    ranks: dict[str, tuple[str, int]] = field(default_factory=dict)  # each id's job label and rank


def read_state(pulumi: PulumiCli) -> Deployed:
    """Returns what the stack's state says is deployed, which may be nothing."""
    from pulumi_gpufleet.cli.support.state import State  # it imports Pulumi, which --help can do without

    return State(pulumi.export(), pulumi.project()["main"]).deployed


def load_deployed(stack: str | None, folder: Path | None) -> Deployed:
    """Returns what the stack's state says is deployed. Raises if that is nothing."""
    deployed = read_state(PulumiCli(stack, folder))
    if not deployed.fleet_components:
        raise GpufleetError(
            "The stack has no gpufleet resources. Run `pulumi up`, or name another with --stack."
        )
    return deployed


def probe_all(deployed: Deployed) -> Probes:
    """Probes the hosts of every component side by side, each with that component's keys."""

    def probe(fleets: DeployedFleets) -> Probes:
        nodes = [
            node for own, node in deployed.nodes.values() if own is fleets and should_probe_for_status(node)
        ]
        return probe_hosts(nodes, fleets.keyring, fleets.desired.timeouts.connect)

    return {
        uid: each for probes in in_parallel(probe, deployed.fleet_components) for uid, each in probes.items()
    }


def matching(deployed: Deployed, name: str) -> list[str]:
    """Returns the labels of the jobs that a name stands for."""
    return matching_jobs({label: job for label, (_, job) in deployed.jobs.items()}, name)


def select_jobs(deployed: Deployed, names: Iterable[str]) -> list[str]:
    """Returns the labels of the jobs that the names stand for. Raises if one stands for none."""
    labels: list[str] = []
    for name in names:
        if not (found := matching(deployed, name)):
            raise _unknown_job_error(deployed, name)
        labels += found
    return list(dict.fromkeys(labels))


def latest_run(deployed: Deployed, label: str) -> Run | None:
    jobs, job = deployed.jobs[label]
    return jobs.job_plan.record.latest(job.name)


def latest_runs(deployed: Deployed, labels: Iterable[str]) -> list[tuple[str, Run]]:
    return [(label, run) for label in labels if (run := latest_run(deployed, label))]


def task_key(deployed: Deployed, label: str, run: Run, rank: int) -> TaskKey:
    return deployed.jobs[label][0].inputs.owner, run.task_id(rank)


def tasks_by_host(
    deployed: Deployed, runs: Iterable[tuple[str, Run]], only_rank: int | None = None
) -> list[HostTasks]:
    """Returns the tasks of the labelled runs, by host. Those whose node is gone are left out."""
    hosts: dict[tuple[str, str], HostTasks] = {}
    for label, run in runs:
        jobs = deployed.jobs[label][0]
        for rank, allocation in enumerate(run.ranks):
            key = jobs.inputs.owner, allocation.place
            if only_rank not in (None, rank):
                continue
            if key not in hosts and (found := deployed.find_node(jobs, allocation.place, allocation.node)):
                hosts[key] = HostTasks(Destination(*found, owner=jobs.inputs.owner))
            if key in hosts:
                hosts[key].ranks[run.task_id(rank)] = label, rank
    return list(hosts.values())


def find_running_job(deployed: Deployed, name: str, rank: int) -> Destination:
    """Returns where a rank of the job is. Where the name stands for several, exactly one must be running."""
    labels = select_jobs(deployed, [name])
    if len(labels) > 1:
        jobs = current_status(deployed, probe_all(deployed), time.time())[1]["jobs"]
        labels = [label for label in labels if jobs[label]["status"] == "running"]
        if not labels:
            raise GpufleetError(f"No member of {printable(name)} is running.")
        if len(labels) > 1:
            raise GpufleetError(
                f"{len(labels):,} members of {printable(name)} are running. Name one: {format_names(labels)}."
            )
    return find_job(deployed, labels[0], rank)


def find_job(deployed: Deployed, name: str, rank: int) -> Destination:
    """Returns where a rank of the job with this label is. Raises if it has no run, or its node is gone."""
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
        raise GpufleetError(f"Job {name} ran on {run.ranks[rank].node}, which is gone.")
    return Destination(*found, job, jobs.inputs.owner, run.task_id(rank))


def find_node(deployed: Deployed, name: str) -> Destination:
    """Returns the node with this name."""
    if name not in deployed.nodes:
        raise _unknown_name_error("node", name, list(deployed.nodes))
    return Destination(*deployed.nodes[name])


def find_node_or_job(deployed: Deployed, name: str, rank: int | None) -> Destination:
    """Returns the node or the job with this name. Where both have it, a rank picks the job."""
    if rank is None and name in deployed.nodes:
        return Destination(*deployed.nodes[name])
    if rank is None and not is_member(name) and not matching(deployed, name):
        raise _unknown_name_error("node or job", name, [*deployed.nodes, *_declared_names(deployed)])
    return find_running_job(deployed, name, rank or 0)


def _declared_names(deployed: Deployed) -> list[str]:
    return list(dict.fromkeys(map(base_name, deployed.jobs)))


def _unknown_job_error(deployed: Deployed, name: str) -> GpufleetError:
    matrix = base_name(name)
    members = [deployed.jobs[label][1] for label in matching(deployed, matrix)]
    if not members:
        return _unknown_name_error("job", matrix, _declared_names(deployed))
    values = (
        f"{key} ({format_names(sorted({job.variables[key] for job in members}, key=natural_key))})"
        for key in members[0].variables
    )
    advice = f"Its variables are {', '.join(values)}." if members[0].variables else "It has no matrix."
    return GpufleetError(printable(f"Job {matrix} has no member {name.partition('/')[2]!r}. {advice}"))


def _unknown_name_error(what: str, name: str, names: Sequence[str]) -> GpufleetError:
    shared = [label for label in names if label.endswith(f".{name}")]
    if shared:
        return GpufleetError(
            f"Several components have a {what} {format_value(name)}. Use one of: {format_names(shared)}."
        )
    advice = suggest(name, names, f"It has {format_names(names, 12)}." if names else "It has none.")
    return GpufleetError(f"The stack has no {what} {format_value(name)}. {advice}")
