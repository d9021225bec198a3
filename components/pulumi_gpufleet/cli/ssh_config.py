"""`gpufleet ssh-config`."""

from pulumi_gpufleet.cli import ssh_files, targets
from pulumi_gpufleet.cli.drawing import warn
from pulumi_gpufleet.cli.options import ProjectFolder, StackName


def command(stack: StackName = None, cwd: ProjectFolder = None) -> None:
    """Print an OpenSSH configuration with a Host for each node, for ssh, rsync and editors.

    The keys that it names are written to a folder that only you can read. Print it again when nodes change.

    Example: gpufleet ssh-config > hosts.conf && rsync -a -e 'ssh -F hosts.conf' data/ lab-0:data/
    """
    deployed = targets.load(stack, cwd)
    remote = [
        targets.Target(e, node) for e, node in deployed.nodes.values() if node.route and node.route.target
    ]
    if not remote:
        warn("the stack has no node that is reached over SSH.")
    for estate in deployed.estates:
        if own := [target for target in remote if target.estate is estate]:
            print(ssh_files.config_text(estate, own))
