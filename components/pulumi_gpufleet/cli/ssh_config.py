"""`gpufleet ssh-config` prints an OpenSSH configuration for the stack's nodes."""

from pulumi_gpufleet.cli.support import destinations, ssh_files
from pulumi_gpufleet.cli.support.options import ProjectFolder, StackName
from pulumi_gpufleet.cli.support.terminal import warn


def command(stack: StackName = None, cwd: ProjectFolder = None) -> None:
    """Print an OpenSSH configuration with a Host for each node, for ssh, rsync and editors.

    The keys that it names are written to a folder that only you can read. Print it again when nodes change.

    Example: gpufleet ssh-config > hosts.conf && rsync -a -e 'ssh -F hosts.conf' data/ lab-0:data/
    """
    deployed = destinations.load_deployed(stack, cwd)
    remote = [
        destinations.Destination(fleets, node)
        for fleets, node in deployed.nodes.values()
        if node.route and node.route.target
    ]
    if not remote:
        warn("the stack has no node that is reached over SSH.")
    for fleets in deployed.fleet_components:
        if own := [each for each in remote if each.fleets is fleets]:
            print(ssh_files.config_text(fleets, own))
