"""Turns configured hosts and listed machines into nodes, with their names and what is remembered of them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from gpufleet.model.access import Route
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Account, LaunchSettings, Machine
from gpufleet.model.desired import CloudFleet, DesiredState, HostFleet
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.model.workloads import blocks_on
from gpufleet.planning.nodes.launch_settings import launch_settings, outdated_settings
from gpufleet.planning.nodes.routes import account_of, cloud_route, known_pins, with_earlier_users, with_pins
from gpufleet.spec.unknown import is_unknown
from gpufleet.text import natural_key

UNLISTED = "the cloud no longer lists it"  # the `reason` that we give such a machine

FindOffer = Callable[[Machine], Offer]  # for a machine that no stored order accounts for


def own_nodes(fleet: HostFleet, previous: Sequence[Node]) -> list[Node]:
    """Returns a node for each of the user's own hosts in the fleet.

    A host keeps its name wherever it moves in the list. A new one gets a name that was not used last time.
    """
    before = {node.uid: node for node in previous if node.fleet == fleet.name and not node.offer}
    listed = {host.route.identity for host in fleet.hosts}
    # In preview an address can be unknown; it then most likely stands for a host that we no longer find.
    unmatched = iter([node for uid, node in before.items() if uid not in listed])
    taken = {node.name for node in previous}
    names = (name for number in count() if (name := f"{fleet.name}-{number}") not in taken)
    pins = known_pins(node.route for node in previous if not node.offer)
    nodes = []
    for host in fleet.hosts:
        known = not is_unknown(host.route.identity)
        old = before.get(host.route.identity) if known else next(unmatched, None)
        node = old or Node(next(names), fleet.name)
        route = with_earlier_users(with_pins(host.route, pins), node.route) if known or not old else old.route
        node = replace(node, route=route, blocks=host.blocks, cluster=fleet.cluster)
        nodes.append(node if known else replace(node, reachable=None, reason="its address is not known yet"))
    return nodes


def unknown_uids(desired: DesiredState, nodes: Iterable[Node]) -> set[str]:
    """Returns the uids of the own hosts that this preview can't probe, since their routes are not known."""
    known = {
        host.route.identity
        for fleet in desired.host_fleets
        for host in fleet.hosts
        if not is_unknown(repr(host.route))
    }
    return {node.uid for node in nodes if not node.offer and node.uid not in known}


def cloud_nodes(
    desired: DesiredState,
    accounts: Mapping[str, Account],
    machines: Collection[Machine],
    previous: CapacityPlan,
    find_offer: FindOffer,
    fleets_before: Iterable[CloudFleet] = (),
) -> list[Node]:
    """Returns a node for each listed machine, and for each remembered one that the cloud no longer lists."""
    fleets = {fleet.name: fleet for fleet in desired.cloud_fleets}
    last_deployed = fleets | {fleet.name: fleet for fleet in fleets_before}
    before = {node.machine.ref: node for node in (*previous.leaving, *previous.nodes) if node.machine}
    missing = {node.machine.ref: node for node in previous.nodes if node.machine}
    seen = {m.ref: before.get(m.ref) or _new_node(m, fleets, previous) for m in machines}
    # Only the last order's own machines can have ended unseen, and only those with no successor matter.
    live = {seen[machine.ref].name for machine in machines if not has_ended(machine)}
    planned = {node.name for node in previous.planned} - live
    ordered = ordered_offers(previous)
    jump_pins = known_pins(Route(n.route.jump) for n in previous.nodes if n.route and n.route.jump)
    nodes = []
    for machine in machines:
        was_kept = missing.pop(machine.ref, None)
        old, node = before.get(machine.ref), seen[machine.ref]
        just_ordered = not old and node.name in planned and offer_of_machine(machine, ordered)
        if has_ended(machine) and not was_kept and not just_ordered:
            continue  # ended machines linger in listings
        offer = old.offer if old else _ordered_offer(node, machine, previous) or find_offer(machine)
        account, fleet = accounts[machine.ref.backend], fleets.get(node.fleet)
        node = replace(node, machine=machine, offer=offer, internal_ip=machine.private_ip)
        node = with_fleet_settings(node, fleet)
        if node.launched_with is None:
            settings = _launched_with(node, account, last_deployed.get(node.fleet), previous)
            node = replace(node, launched_with=settings)
        node = replace(node, outdated=outdated_settings(node, account, fleet))
        route = cloud_route(machine, account_of(node, account))
        if route and route.target:
            # The key is the machine's, not its address's: addresses change, and are handed on.
            pin = old.route.target.pinned_key if old and old.route and old.route.target else None
            route = replace(with_pins(route, jump_pins), target=replace(route.target, pinned_key=pin))
            route = with_earlier_users(route, old.route if old else None)
        if old and not was_kept:
            # The `up` that was to terminate it failed first, so it is considered afresh, as if it held a job.
            node = replace(node, status="busy")
        nodes.append(replace(node, route=route or node.route))
    for node in missing.values():
        assert node.machine
        nodes.append(replace(node, machine=replace(node.machine, state="terminated", reason=UNLISTED)))
    return sort_nodes(nodes)


def _new_node(machine: Machine, declared: Collection[str], previous: CapacityPlan) -> Node:
    """Returns the node of a machine that no plan has seen. Its fleet may have been renamed since."""
    node = Node(machine.name, machine.fleet, "provisioning", "bought")
    heir = next((fleet for fleet, names in previous.former_names.items() if machine.fleet in names), None)
    if heir is None or machine.fleet in declared or machine.fleet in previous.fleets:
        return node
    return replace(node, name=f"{heir}-{machine.slot}", fleet=heir, first_name=machine.name)


def _ordered_offer(node: Node, machine: Machine, previous: CapacityPlan) -> Offer | None:
    """Returns the offer that the machine was ordered as. Its own batch comes first, since caps differ."""
    batches = previous.orders[node.fleet].batches if node.fleet in previous.orders else ()
    own = [offer for batch in batches if machine.slot in batch.slots for offer in batch.offers]
    return offer_of_machine(machine, own) or offer_of_machine(machine, ordered_offers(previous))


def _launched_with(
    node: Node, account: Account, fleet: CloudFleet | None, previous: CapacityPlan
) -> LaunchSettings:
    """Returns the settings of the order that bought the node's machine.

    With no such order stored, as after an upgrade, those that were last deployed count as its own.
    """
    assert node.ref
    backend, region = node.ref.backend, node.ref.region
    earlier = (each.account for each in previous.territories if each.account.backend == backend)
    assumed = launch_settings(next(earlier, account), fleet, region)
    return previous.ordered_with.get(node.fleet, {}).get(f"{backend}/{region}", assumed)


def sort_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Returns the nodes by fleet, and within a fleet by number."""
    return sorted(nodes, key=lambda node: (node.fleet, natural_key(node.name), node.uid))


def ordered_offers(plan: CapacityPlan) -> list[Offer]:
    """Returns every offer that the plan's orders may try."""
    return [offer for order in plan.orders.values() for batch in order.batches for offer in batch.offers]


def has_ended(machine: Machine) -> bool:
    return machine.state in ("terminating", "terminated")


def should_probe(node: Node) -> bool:
    """Returns whether an operation probes the node.

    One that the cloud no longer lists is probed too: if it answers, we are looking in the wrong account.
    """
    machine = node.machine
    return not node.bare and (machine is None or machine.state == "running" or machine.reason == UNLISTED)


def with_fleet_settings(node: Node, fleet: CloudFleet | None) -> Node:
    """Returns the node with its fleet's `blocks`, `cluster` and `shim`, if that fleet still exists."""
    if fleet is None:
        return node
    blocks = blocks_on(node.backend, fleet.blocks)
    return replace(node, blocks=blocks, cluster=fleet.cluster, bare=not fleet.shim)


def offer_of_machine(machine: Machine, offers: Iterable[Offer]) -> Offer | None:
    """Returns the offer that the machine was bought from, with the machine's own zone and disk size."""
    for offer in offers:
        if (
            (offer.backend, offer.region) == (machine.ref.backend, machine.ref.region)
            and (offer.instance_type, offer.spot) == (machine.instance_type, machine.spot)
            and (not offer.zones or machine.ref.zone in offer.zones)
            and (not offer.reservation or offer.reservation.id == machine.reservation)
            and offer.key == machine.offer_key
        ):
            shape = replace(offer.shape, disk_gb=machine.disk_gb or offer.shape.disk_gb)
            return replace(offer, shape=shape, zones=(machine.ref.zone,))
    return None
