"""`gpufleet stop` stops jobs now, with no deploy."""

from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Annotated

import typer

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.runs import Run
from gpufleet.text import count_of, format_names
from gpufleet.views.progress import is_on_its_way
from gpufleet.views.status import Deployed
from pulumi_gpufleet.cli.support import destinations, terminal
from pulumi_gpufleet.cli.support.destinations import HostTasks
from pulumi_gpufleet.cli.support.options import ProjectFolder, StackName
from pulumi_gpufleet.tables import by_matrix, printable


def command(
    jobs: Annotated[list[str], typer.Argument(metavar="JOB...", show_default=False)],
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """Stop jobs now, whether they run or are queued. It needs no deploy, and takes no lock.

    A job gets SIGTERM, and SIGKILL after its stop_duration. It keeps its log and outputs, and stays stopped
    until it is edited or `gpufleet run` starts it. The jobs that come after it are skipped.

    Example: gpufleet stop sweep/LR=0.1
    """
    deployed = destinations.load_deployed(stack, cwd)
    labels = destinations.select_jobs(deployed, jobs)
    hosts = destinations.tasks_by_host(deployed, _unfinished_runs(deployed, labels))
    if hosts:
        terminal.say(f"Stopping on {format_names(host.destination.node.name for host in hosts)}...")
    with ThreadPool(len(hosts) or 1) as pool:  # its threads don't outlast Ctrl-C, as an executor's would
        answers = pool.map(_stop, hosts, chunksize=1)
    stopped: set[str] = set()
    failed: set[str] = set()
    errors = []
    for host, (states, error) in zip(hosts, answers, strict=True):
        stopped |= {label for task_id, (label, _) in host.ranks.items() if states.get(task_id) == "stopped"}
        if missed := [label for task_id, (label, _) in host.ranks.items() if task_id not in states]:
            moved = f"no longer on {host.destination.node.name}. If a deploy is under way, try again."
            errors.append(f"Cannot stop {_describe(missed)}: {error or moved}")
            failed.update(missed)
    asked = {label for host in hosts for label, _ in host.ranks.values()}
    if waiting := [label for label in labels if label not in asked and _waits(deployed, label)]:
        errors.append(
            f"Cannot stop {_describe(waiting)}: not on any host, but waiting for a `pulumi up`. "
            "Only removing a job from the stack keeps that from starting it."
        )
    if done := [label for label in labels if label in stopped and label not in failed]:
        print(f"Stopped {_describe(done)}.")
    untouched = set(labels) - stopped - failed - set(waiting)
    if ended := [label for label in labels if label in untouched]:
        print(f"Had already ended: {_describe(ended)}.")
    if errors:
        raise GpufleetError("\n".join(map(printable, errors)))


def _unfinished_runs(deployed: Deployed, labels: Sequence[str]) -> Iterator[tuple[str, Run]]:
    """Yields the runs that may run or be queued. An old one may go on beside a newer one in doubt."""
    for label in labels:
        jobs, job = deployed.jobs[label]
        record = jobs.job_plan.record
        for run in (record.started.get(job.name), record.assigned.get(job.name)):
            if run and is_on_its_way(run):
                yield label, run


def _waits(deployed: Deployed, label: str) -> bool:
    """Returns whether a job that is on no host has yet to run."""
    jobs, job = deployed.jobs[label]
    run = jobs.job_plan.record.latest(job.name)
    return job.name in jobs.job_plan.unplaced or run is None or is_on_its_way(run)


def _stop(host: HostTasks) -> tuple[dict[str, str], str]:
    """Stops a host's tasks in one call, so that none starts in another's place.

    Returns their states by id, or the error.
    """
    owner = host.destination.owner
    try:
        with host.destination.connect() as transport:
            report = ShimClient(transport).stop(owner, host.ranks, by="user")
    except HostError as error:
        return {}, str(error)
    return {task.id: task.state for task in report.tasks if task.owner == owner}, ""


def _describe(labels: Sequence[str]) -> str:
    groups = by_matrix(dict.fromkeys(labels))
    return format_names(
        f"{count_of(len(group), 'member')} of {name}" if len(group) > 1 else next(iter(group))
        for name, group in groups.items()
    )
