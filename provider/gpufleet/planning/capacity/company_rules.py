"""Says in a preview what a backend's `ssh_cidrs` and `kms_key` cover, and what they don't."""

from collections.abc import Iterator, Sequence

from gpufleet.model.backends import capabilities
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Account
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.planning.nodes.launch_settings import was_public
from gpufleet.spec.unknown import holds_unknown, is_unknown
from gpufleet.text import format_all_names, format_names


def open_ssh_notes(desired: DesiredState, nodes: Sequence[Node]) -> Iterator[str]:
    """Yields a note for each backend that takes `ssh_cidrs`, and whose nodes anyone can reach by SSH."""
    for account in desired.accounts:
        admits_all = account.ssh_cidrs is None or any(cidr.endswith("/0") for cidr in account.ssh_cidrs)
        its_nodes = (node for node in nodes if node.backend == account.backend)
        is_open = admits_all and any(_is_public_behind_our_firewall(node, account) for node in its_nodes)
        if is_open and capabilities(account.backend).networks:
            yield (
                f"SSH is open to the world on {account.backend}, for logins by key. "
                f"Narrow it with backends.{account.backend}.ssh_cidrs."
            )


def _is_public_behind_our_firewall(node: Node, account: Account) -> bool:
    assert node.offer
    if node.launched_with is not None:
        return was_public(node) and "network.security_groups" not in node.launched_with
    return account.public_ips and not account.has_own_firewall(node.offer.region)


def ssh_edit_notes(desired: DesiredState, before: DesiredState) -> Iterator[str]:
    """Yields a note for each backend whose `ssh_cidrs` was just edited."""
    then = {account.backend: account.ssh_cidrs for account in before.accounts}
    for account in desired.accounts:
        ranges = account.ssh_cidrs
        acts = not (account.networks and all(map(account.has_own_firewall, account.networks)))
        if acts and then.get(account.backend, ranges) != ranges and not holds_unknown(ranges):
            sources = format_names(ranges or ["any address"])
            yield f"SSH on {account.backend} now admits {sources}. No node is replaced for that."


def volume_key_warnings(desired: DesiredState, before: DesiredState, plan: CapacityPlan) -> Iterator[str]:
    """Yields a warning for each backend whose `kms_key` was just edited, and has disks that keep theirs."""
    then = {account.backend: account for account in before.accounts}
    for account in desired.accounts:
        names = [
            name
            for name, disk in plan.disks.items()
            if disk.ref.backend == account.backend and (old := then.get(account.backend))
            if (key := account.kms_key(disk.ref.region)) != old.kms_key(disk.ref.region)
            and not is_unknown(key)
        ]
        if names:
            yield (
                f"backends.{account.backend}.kms_key is for new disks. These volumes keep the key that they "
                f"were made with, so keep it enabled: {format_all_names(names)}."
            )
