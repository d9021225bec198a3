"""`gpufleet logs` prints the output of a job, or of a matrix's members."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError
from gpufleet.hosts.following import HostLogs, LogPiece
from gpufleet.parallel import in_parallel
from gpufleet.text import format_names
from gpufleet.views.progress import has_ended
from gpufleet.views.status import Deployed
from pulumi_gpufleet.cli.support import destinations, terminal
from pulumi_gpufleet.cli.support.destinations import HostTasks
from pulumi_gpufleet.cli.support.log_output import LogPrinter, follow_logs
from pulumi_gpufleet.cli.support.monitor import Monitor, Snapshot
from pulumi_gpufleet.cli.support.options import JobName, ProjectFolder, RankNumber, StackName
from pulumi_gpufleet.cli.support.progress import Warnings
from pulumi_gpufleet.cli.support.pulumi_cli import PulumiCli
from pulumi_gpufleet.tables import Outputs


def command(
    job: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N lines.")] = None,
    rank: RankNumber = 0,
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """Print what a job wrote to standard output and standard error, byte for byte.

    Where JOB stands for several members of a matrix, each line starts with its member's name.

    Example: gpufleet logs train --tail 20 -f
    """
    deployed = destinations.load_deployed(stack, cwd)
    labels = destinations.select_jobs(deployed, [job])
    hosts = destinations.tasks_by_host(deployed, destinations.latest_runs(deployed, labels), rank)
    if not hosts:
        destinations.find_job(deployed, labels[0], rank)  # which says why
    printer = LogPrinter(prefixed=len(labels) > 1)
    if follow:
        monitor = Monitor(
            deployed,
            lambda state: destinations.select_jobs(state, [job] if len(labels) > 1 else labels),
            lambda: destinations.read_state(PulumiCli(stack, cwd)),
        )
        with closing(monitor):
            _follow(monitor, printer, rank, tail)
    elif len(labels) == 1:
        _print_one(deployed, labels[0], printer, rank, tail)
    else:
        _print_all(deployed, labels, hosts, printer, tail)


def _follow(monitor: Monitor, printer: LogPrinter, rank: int, tail: int | None) -> None:
    """Follows the logs until no job runs or is queued."""
    warnings, has_begun = Warnings(), False

    def on_change(snapshot: Snapshot) -> None:
        nonlocal has_begun
        if snapshot.is_blind and not has_begun:
            raise GpufleetError("\n".join(snapshot.troubles))
        has_begun = True
        warnings.show(snapshot)

    def is_over(snapshot: Snapshot) -> bool:
        return not any(_may_print(job, rank) for job in snapshot.jobs.values())

    last = follow_logs(monitor, printer, on_change, is_over, rank=rank, tail=tail)
    if stuck := [label for label, job in last.jobs.items() if not has_ended(job) and job.get("needs_deploy")]:
        terminal.warn(f"{format_names(stuck)} cannot move without `pulumi up`.")


def _may_print(job: Outputs, rank: int) -> bool:
    if placements := job["placements"][rank : rank + 1]:
        return placements[0]["state"] in ("assigned", "running", "retrying")
    return bool(job.get("queued_on")) and not has_ended(job) and not job.get("needs_deploy")


def _print_one(deployed: Deployed, label: str, printer: LogPrinter, rank: int, tail: int | None) -> None:
    destination = destinations.find_job(deployed, label, rank)
    logs, has_log = HostLogs(destination.owner, [destination.task_id], follow=False, tail=tail), False
    with destination.connect() as transport:
        for piece in filter(None, logs.read(transport)):
            printer.write(label, piece)
            has_log = True
    if not has_log:
        run, node = destinations.latest_run(deployed, label), destination.node.name
        if run and run.ranks[rank].state == "queued":
            raise GpufleetError(
                f"Job {label} has not started. It was queued on {node}: `gpufleet status {label}` says "
                "what it waits for, or why it was skipped."
            )
        raise GpufleetError(f"{node} has no record of this run of job {label}.")


def _print_all(
    deployed: Deployed,
    labels: Sequence[str],
    hosts: Sequence[HostTasks],
    printer: LogPrinter,
    tail: int | None,
) -> None:
    """Prints the members' logs one after another. Each host sends its own in that order."""
    with ExitStack() as held:
        readers = [held.enter_context(closing(_HostReader(host, tail))) for host in hosts]
        in_parallel(_HostReader.advance, readers)
        tasks = {label: (reader, i) for reader in readers for i, (label, _) in reader.host.ranks.items()}
        for label in filter(tasks.__contains__, labels):
            reader, task_id = tasks[label]
            while reader.piece and reader.piece.task_id == task_id:
                printer.write(label, reader.piece)
                reader.advance()
    printer.finish()
    if gone := [label for label, _ in destinations.latest_runs(deployed, labels) if label not in tasks]:
        terminal.warn(f"the logs of {format_names(gone)} are gone with their nodes.")
    if errors := [reader.error for reader in readers if reader.error]:
        raise GpufleetError("\n".join(["Some logs are missing.", *errors]))


class _HostReader:
    """A host's logs, with the piece that is next."""

    def __init__(self, host: HostTasks, tail: int | None) -> None:
        self.host, self.error = host, ""
        self.piece: LogPiece | None = None
        self._pieces = self._read(tail)

    def _read(self, tail: int | None) -> Generator[LogPiece, None, None]:
        logs = HostLogs(self.host.destination.owner, list(self.host.ranks), follow=False, tail=tail)
        try:
            with self.host.destination.connect() as transport:
                yield from filter(None, logs.read(transport))
        except HostError as error:
            self.error = str(error)

    def advance(self) -> None:
        self.piece = next(self._pieces, None)

    def close(self) -> None:
        self._pieces.close()
