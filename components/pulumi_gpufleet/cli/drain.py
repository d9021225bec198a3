"""`gpufleet drain` closes a node to new jobs, with no deploy."""

from typing import Annotated

import typer

from gpufleet.errors import GpufleetError
from gpufleet.hosts.deployer import deployer_name
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.shim.drain import NOTICE_DAYS
from gpufleet.views.draining import after_drain, after_undo, why_not_drainable, why_still_drained
from pulumi_gpufleet.cli.support import destinations
from pulumi_gpufleet.cli.support.options import ProjectFolder, StackName
from pulumi_gpufleet.tables import printable


def command(
    node: Annotated[str, typer.Argument(metavar="NODE", show_default=False)],
    undo: Annotated[bool, typer.Option("--undo", help="Let it take jobs again.")] = False,
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """Start no new jobs on a node, from any stack. It needs no deploy, and takes no lock.

    Running jobs go on, and the next `pulumi up` deals the queued ones to other nodes. A cloud node is
    released once it is empty.

    Example: gpufleet drain lab-2
    """
    deployed = destinations.load_deployed(stack, cwd)
    destination = destinations.find_node(deployed, node)
    cannot = f"Cannot {'undo the drain of' if undo else 'drain'} {node}"
    if reason := why_not_drainable(destination.node):
        raise GpufleetError(f"{cannot}: {reason}")
    try:
        with destination.connect() as transport:
            answer = ShimClient(transport).drain(None if undo else deployer_name() or "somebody")
    except HostError as error:
        advice = " A drain is kept on the host, so try again once it answers."
        text = f"{cannot}: {str(error).rstrip('.')}.{advice * isinstance(error, Unreachable)}"
        raise GpufleetError(printable(text)) from error
    owners = {jobs.inputs.owner for jobs in deployed.job_components}
    lines = after_undo(node, answer, owners) if undo else after_drain(node, destination.node, answer, owners)
    print("\n".join(map(printable, lines)))
    if undo and (other := answer.report.drain):
        raise GpufleetError(printable(why_still_drained(node, other, NOTICE_DAYS)))
