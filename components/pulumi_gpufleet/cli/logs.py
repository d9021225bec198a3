"""`gpufleet logs` prints a job's output."""

import sys
from typing import Annotated

import typer

from gpufleet.hosts.shim_client import ShimClient
from pulumi_gpufleet.cli.support import destinations
from pulumi_gpufleet.cli.support.options import JobName, ProjectFolder, RankNumber, StackName


def command(
    job: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N lines.")] = None,
    rank: RankNumber = 0,
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """Print what a job wrote to standard output and standard error, byte for byte.

    Example: gpufleet logs train --tail 20 -f
    """
    destination = destinations.find_job(destinations.load_deployed(stack, cwd), job, rank)
    with destination.connect() as transport:
        for chunk in ShimClient(transport).logs(destination.owner, destination.task_id, follow, tail):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
