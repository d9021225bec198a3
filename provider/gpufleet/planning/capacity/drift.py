"""Applies `on_drift` to outdated nodes, and notes the settings that new nodes are ordered with.

nodes/launch_settings.py says when a node is outdated.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpufleet.model.access import Hop
from gpufleet.model.backends import capabilities
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet, DesiredState
from gpufleet.model.nodes import Node
from gpufleet.planning.nodes.launch_settings import (
    is_in_managed_network,
    is_in_other_network,
    launch_settings,
    unknown_settings,
    was_public,
    where_written,
)
from gpufleet.planning.nodes.status import is_leaving, is_unreachable
from gpufleet.text import format_all_names, format_names


def nodes_to_replace(fleet: CloudFleet, nodes: Sequence[Node]) -> list[Node]:
    """Returns the outdated nodes that the fleet replaces now. Somebody stopped a node to keep its disk.

    A cluster's go together, since a job can't span two networks.
    """
    outdated = [node for node in nodes if node.outdated and not node.stopped]
    if fleet.on_drift != "replace-idle":
        return outdated if fleet.on_drift == "replace" else []
    idle = [node for node in outdated if node.status == "idle" and node.reachable]
    return [] if fleet.cluster and idle != outdated else idle


def drift_errors(nodes: Sequence[Node], desired: DesiredState, before: DesiredState) -> list[str]:
    """Returns an error for each edit of a backend that would cut off its outdated nodes."""
    jumps = {account.backend: account.jump for account in before.accounts}
    cut_off = defaultdict(list)
    for account in desired.accounts:
        for node in nodes:
            if node.backend == account.backend and (why := _cut_off(node, account, jumps.get(node.backend))):
                cut_off[node.backend, why].append(node.name)
    return [
        f"backends.{backend}.{why.format(format_names(names))}" for (backend, why), names in cut_off.items()
    ]


def _cut_off(node: Node, account: Account, jump_before: Hop | None) -> str | None:
    """Returns the key whose edit cuts the node off and how, with a place for the names of such nodes."""
    if is_in_managed_network(node) and not is_leaving(node):
        advice = "Undo the edit, or set `on_drift: replace` and start any node that is stopped."
        if "network" in node.outdated:
            return f"network: the managed network would be deleted from under {{}}. {advice}"
        # Its NAT would go, or the route that public addresses need.
        if "public_ips" in node.outdated and (
            not was_public(node) or capabilities(node.backend).public_route
        ):
            return f"public_ips: the managed network would no longer connect {{}} to the internet. {advice}"
    jump_changed = jump_before not in (None, account.jump) and "proxy_jump" not in account.unknown_keys
    if jump_changed and is_in_other_network(node) and is_unreachable(node) and not node.stopped:
        return "proxy_jump: without the old jump host, {} can't be reached. Edit it in a later `up`."
    return None


def drift_warnings(desired: DesiredState, nodes: Sequence[Node]) -> Iterator[str]:
    """Yields a warning for each set of kept nodes that are outdated alike, or may turn out to be."""
    for fleet in desired.cloud_fleets:
        for account in desired.accounts:
            members = [node for node in nodes if (node.fleet, node.backend) == (fleet.name, account.backend)]
            yield from _warnings_of(fleet, account, members)


def _warnings_of(fleet: CloudFleet, account: Account, members: Sequence[Node]) -> Iterator[str]:
    def by_entry(settings: Sequence[str]) -> list[tuple[str, str]]:
        found = defaultdict(list)
        for name in settings:
            found[where_written(name, account, fleet)].append(name)
        return [(entry, ", ".join(names)) for entry, names in found.items()]

    alike = defaultdict(list)
    for node in members:
        if node.outdated:
            alike[node.outdated, _outlook(fleet, node)].append(node.name)
    for (settings, outlook), names in alike.items():
        edits = " and ".join(f"{keys} in {entry}" for entry, keys in by_entry(settings))
        yield (
            f"{format_all_names(names)} {'is' if len(names) == 1 else 'are'} outdated: an edit of {edits} "
            f"acts only at launch. {outlook}"
        )
    if members and fleet.on_drift != "keep":
        for entry, keys in by_entry(unknown_settings(account, fleet)):
            yield (
                f"{entry}: this preview does not know {keys} yet. With a new value, "
                f"`on_drift: {fleet.on_drift}` applies to {format_names(node.name for node in members)}."
            )


def _outlook(fleet: CloudFleet, node: Node) -> str:
    if fleet.on_drift == "keep":
        return (
            f"Fleet {fleet.name} keeps such nodes. With `on_drift: replace-idle` it replaces each once it "
            "has no job, and with `replace` at once."
        )
    if node.stopped:
        return "A stopped node keeps its disk, and is replaced only after it has been started."
    if node.bare:
        return "A node with no shim is never known to be idle, so only `on_drift: replace` replaces it."
    when = "all such nodes of the cluster are" if fleet.cluster else "it is"
    return f"Such a node is replaced by the first `up` that finds {when} idle."


def with_ordered_settings(plan: CapacityPlan, desired: DesiredState, previous: CapacityPlan) -> CapacityPlan:
    """Returns the plan with the settings that its orders launch with, which is stored before any launch.

    Earlier ones stay, since their machines may not have been listed yet. Such a machine must not be adopted
    by an order that has other settings, nor be that order's answer to a repeated token.
    """
    accounts = {account.backend: account for account in desired.accounts}
    orders, progress, ordered_with = dict(plan.orders), dict(plan.fleets), {}
    for fleet in desired.cloud_fleets:
        name, order = fleet.name, plan.orders.get(fleet.name)
        offers = [offer for batch in order.batches for offer in batch.offers] if order else []
        then = previous.ordered_with.get(name, {})
        now = {
            f"{backend}/{region}": launch_settings(accounts[backend], fleet, region)
            for backend, region in sorted({(offer.backend, offer.region) for offer in offers})
        }
        if then or now:
            ordered_with[name] = then | now
        earlier = previous.orders.get(name)
        repeats = order and earlier and order.generation == earlier.generation
        if (
            order
            and repeats
            and any(then.get(where, settings) != settings for where, settings in now.items())
        ):
            orders[name] = replace(order, generation=order.generation + 1, adopts=False)
            progress[name] = replace(progress[name], generation=order.generation + 1)
    return replace(plan, orders=orders, fleets=progress, ordered_with=ordered_with)
