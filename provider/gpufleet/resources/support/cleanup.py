"""Ends machines ahead of their Instance resources, which the engine deletes last of all."""

from collections.abc import Mapping, Sequence

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds import teardown
from gpufleet.model.access import Keyring
from gpufleet.model.cloud import Account
from gpufleet.model.desired import Timeouts
from gpufleet.model.nodes import Node, holder
from gpufleet.parallel import in_parallel
from gpufleet.resources.support.base import log
from gpufleet.resources.support.session import cloud_of
from gpufleet.text import format_names


def terminate_nodes(
    nodes: Sequence[Node],
    owner: str,
    accounts: Mapping[str, Account],
    keys: Keyring,
    timeouts: Timeouts,
    wait: bool = False,
) -> None:
    """It always waits for one that may run a job or hold a volume, since those go elsewhere next."""

    def uninstall(node: Node) -> None:
        from gpufleet.resources.support.shim_access import clean_up, handle_of

        # This stops its jobs and unmounts its volumes.
        address = handle_of(node, owner, accounts[node.backend], timeouts)
        clean_up(address, keys, "the shim", lambda shim: shim.uninstall(holder(owner, node.name)))

    def terminate(backend: str) -> None:
        names = {node.ref: node.name for node in nodes if node.ref and node.backend == backend}
        cloud, until_gone = cloud_of(accounts[backend]), wait or not all(node.bare for node in nodes)
        teardown.terminate(
            cloud, list(names), list(names.values()), timeouts, SYSTEM_CLOCK, until_gone, owner
        )

    if nodes:
        log(f"Releasing {format_names(node.name for node in nodes)}")
    in_parallel(uninstall, [node for node in nodes if node.registered])
    in_parallel(terminate, {node.backend for node in nodes})


def sweep(account: Account, region: str, owner: str, timeouts: Timeouts) -> None:
    for thing in teardown.sweep(cloud_of(account), region, owner, timeouts, SYSTEM_CLOCK):
        log(f"Removed {thing} in {region}")
