"""Works out what each cloud fleet may buy, and writes the orders for what the scheduler chose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet, Job
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.model.orders import LaunchedNode, Order
from gpufleet.model.placement import NodePool, Purchase
from gpufleet.model.workloads import has_workloads
from gpufleet.planning.capacity.batching import batches_of
from gpufleet.planning.capacity.workloads import Needs, ordered_workload
from gpufleet.planning.nodes.discovery import offer_of_machine, sort_nodes, with_fleet_settings
from gpufleet.planning.nodes.routes import cloud_route
from gpufleet.planning.offers.filter import OfferSearch, first_offers
from gpufleet.planning.offers.reservations import room_in, slots_to_have


class CannotBuy(GpufleetError):
    """These fleets can't buy the nodes that they must have."""

    def __init__(self, message: str, *fleets: str) -> None:
        super().__init__(message)
        self.fleets = fleets


@dataclass(frozen=True)
class FleetDemand:
    """A cloud fleet, with the nodes that it keeps and the number that it must have."""

    fleet: CloudFleet
    kept: tuple[Node, ...]
    floor: int  # `nodes.min`, or a `nodes.target` that has not been carried out yet
    blocked: bool = False  # a fault keeps it from buying
    off: tuple[Node, ...] = ()  # they keep their names, and count for nothing else
    grows: bool = True  # it may buy for jobs, and not only to reach its floor

    @property
    def missing(self) -> int:
        """Returns how many nodes the fleet must buy to reach its floor."""
        return 0 if self.blocked else max(0, self.floor - len(self.kept))

    @property
    def room(self) -> int | None:
        """Returns how many nodes the fleet may buy, or None if it has no limit. Stopped ones take no room."""
        if self.blocked or not self.grows:
            return self.missing
        running = sum(not node.stopped for node in self.kept)
        return None if self.fleet.max is None else max(0, self.fleet.max - running)


def pool_of(demand: FleetDemand, found: OfferSearch) -> NodePool:
    """Returns what the scheduler may buy for the fleet. Raises if it is below its `min` with no offer.

    A cluster that keeps nodes may buy only their type, in their zone.
    """
    fleet, offers = demand.fleet, tuple(found.offers)
    if fleet.cluster and demand.kept:
        member = demand.kept[0]
        offers = tuple(replace(o, zones=(member.zone or "",)) for o in offers if _can_join_cluster(o, member))
    available = any(offer.unavailable in (None, "not-started") for offer in offers)
    if len(demand.kept) < fleet.min and not available:
        raise CannotBuy(nothing_to_buy_message(demand, found), fleet.name)
    return NodePool(
        fleet=fleet.name,
        offers=offers,
        at_least=demand.missing if available else 0,
        at_most=demand.room,
        taken_slots=tuple(node.machine.slot for node in (*demand.kept, *demand.off) if node.machine),
        blocks=fleet.blocks,
        cluster=fleet.cluster,
        runs_jobs=fleet.shim,
        max_disk_gb=fleet.requirements.disk_gb.max,
        fixed_size=fleet.min == fleet.max,
    )


def without_undelivered(pool: NodePool, previous: Order | None, nodes: Sequence[Node]) -> NodePool:
    """Returns the pool without the offers to rent that the last order got nothing from."""
    tried = {offer.in_any_zone for offer in _undelivered(pool, previous, nodes) if not offer.reservation}
    return replace(pool, offers=tuple(offer for offer in pool.offers if offer.in_any_zone not in tried))


def with_slots_refused(pool: NodePool, previous: Order | None, nodes: Sequence[Node]) -> NodePool:
    """Returns the pool with the reservations unavailable that the last order got nothing from.

    One whose free slots have changed since may have made a machine that is not listed yet.
    """
    tried = {offer.reservation for offer in _undelivered(pool, previous, nodes) if offer.reservation}
    offers = (o.changed(unavailable="refused") if o.reservation in tried else o for o in pool.offers)
    return replace(pool, offers=tuple(offers))


def _undelivered(pool: NodePool, previous: Order | None, nodes: Sequence[Node]) -> list[Offer]:
    """Returns the offers that the last order was to try for jobs, and got nothing from."""
    if previous is None or previous.required or pool.at_least:
        return []
    arrived = {n.name for n in nodes if n.machine and n.machine.ref not in previous.existing}
    return [
        offer
        for batch in previous.batches
        if not any(f"{pool.fleet}-{slot}" in arrived for slot in batch.slots)
        for offer in batch.offers
    ]


def nothing_to_buy_message(demand: FleetDemand, found: OfferSearch) -> str:
    limit = ""
    if demand.fleet.cluster and demand.kept and (offer := demand.kept[0].offer):
        where = demand.kept[0].zone or offer.region
        limit = f"the cluster can grow only by {offer.instance_type} in {where}, which is not on offer. "
    return f"fleets.{demand.fleet.name}: nothing can be bought: {limit}{found.explanation}"


def _can_join_cluster(offer: Offer, member: Node) -> bool:
    assert member.machine
    ref = member.machine.ref
    same_region = (offer.backend, offer.region) == (ref.backend, ref.region)
    same_type = offer.key == member.machine.offer_key
    return same_region and same_type and (offer.zones is None or ref.zone in offer.zones)


def check_minimum(demand: FleetDemand, pool: NodePool, purchases: Sequence[Purchase]) -> None:
    """Raises if the purchases leave the fleet below its `min`, even once its reservations have started.

    Only reservations can run out before a launch is tried.
    """
    needed = demand.fleet.min - len(demand.kept)
    later = room_in((offer for offer in pool.offers if offer.unavailable == "not-started"), pool.cluster)
    if (possible := len(purchases) + later) < needed:
        reserved = (offer.reservation for offer in pool.offers if offer.reservation)
        slots = {(r.id, r.zone): slots_to_have(r) for r in reserved}
        free = ", ".join(f"{name} has {count}" for (name, _), count in slots.items())
        why = f": its reservations are too full ({free} free)" if slots else ""
        together = ", and a cluster's new nodes come from one" if pool.cluster and len(slots) > 1 else ""
        raise CannotBuy(
            f"fleets.{demand.fleet.name}: it needs {needed} more node{'s' * (needed > 1)}, but "
            f"{possible} can be bought{why}{together}. Lower `nodes`, or reserve more.",
            demand.fleet.name,
        )


def planned_node(purchase: Purchase, fleet: CloudFleet, needs: Needs) -> Node:
    """Returns the node that stands for a purchase until its machine is bought."""
    node = Node(purchase.name, fleet.name, "pending", "to be bought", offer=purchase.offer, is_new=fleet.shim)
    workload = needs.workload(purchase.offer) if has_workloads(node.backend) else None
    return with_fleet_settings(replace(node, workload=workload), fleet)


def empty_order(fleet: CloudFleet) -> Order:
    """Returns an order for no node, with the settings that the fleet launches with."""
    return Order(
        fleet.name,
        cluster=fleet.cluster,
        shim=fleet.shim,
        node_identities=fleet.node_identities,
        images=fleet.images,
        startup_script=fleet.startup_script,
    )


def order_of(
    demand: FleetDemand,
    purchases: Sequence[Purchase],
    jobs_by_node: Mapping[str, Sequence[Job]],
    existing: Sequence[Node],
    generation: int,
    needs: Mapping[str, Needs],
) -> Order:
    """Returns the order for a fleet's purchases.

    `jobs_by_node` has the jobs planned for each node, by its name. `existing` has the fleet's nodes, leaving
    ones included, and those that were bought under its name and since renamed. If the fleet has no `retry`,
    the order takes its jobs' longest one for no-capacity.
    """
    fleet = demand.fleet
    member = demand.kept[0].machine if fleet.cluster and demand.kept else None
    required = max(0, fleet.min - len(demand.kept))
    # One bad image must not have the other jobs' containers given back.
    if len({needs[each.name].container for each in purchases if each.name in needs}) > 1:
        required = min(required, 1)
    retries = [
        job.retry for purchase in purchases for job in jobs_by_node.get(purchase.name, ()) if job.retry
    ]
    on_no_capacity = [retry for retry in retries if "no-capacity" in retry.events]
    # Like purchases share their fallbacks.
    choices = {id(each.fallbacks): (each.offer, *each.fallbacks) for each in purchases}.values()
    return replace(
        empty_order(fleet),
        batches=batches_of(fleet, purchases, jobs_by_node, demand.missing, needs),
        required=len(purchases) if fleet.cluster and required else min(required, len(purchases)),
        generation=generation,
        group=member.group if member else None,
        grows_cluster=member is not None,
        member=member.ref if member else None,
        retry=fleet.retry or max(on_no_capacity, key=lambda retry: retry.duration, default=None),
        existing=tuple(node.machine.ref for node in existing if node.machine),
        spent_tokens=tuple(sorted({node.machine.token for node in existing if node.machine})),
        capped=any(len(first_offers(offers, fleet.max_offers)) < len(offers) for offers in choices),
    )


def with_moves_marked(orders: Mapping[str, Order], previous: Mapping[str, Order]) -> dict[str, Order]:
    """Returns the orders with `spot_moved` set. An order keeps its generation until it has been filled."""

    def spot(order: Order) -> list[object]:
        return [(o.in_any_zone, o.zones, o.cap) for batch in order.batches for o in batch.offers if o.spot]

    def has_moved(order: Order, last: Order | None) -> bool:
        return bool(last and last.generation == order.generation and spot(last) not in ([], spot(order)))

    return {name: replace(o, spot_moved=has_moved(o, previous.get(name))) for name, o in orders.items()}


def may_wait(fleet: CloudFleet, jobs: Sequence[Job]) -> bool:
    """Returns whether an order of this fleet can have a `retry`, and so may wait for capacity."""
    its_jobs = (job for job in jobs if job.fleets is None or fleet.name in job.fleets)
    return bool(fleet.retry) or any(job.retry and "no-capacity" in job.retry.events for job in its_jobs)


def nodes_after_launch(
    fleet: CloudFleet,
    kept: Sequence[Node],
    planned: Sequence[Node],
    bought: Sequence[LaunchedNode],
    order: Order | None = None,
) -> list[Node]:
    """Returns the fleet's kept nodes, and those of its launch that were planned or were still booting."""
    nodes = {node.name: node for node in kept}
    planned_names = {node.name for node in planned}
    booting = {node.machine.ref: node for node in kept if node.machine and node.status == "provisioning"}
    for launched in bought:
        machine = launched.machine
        if machine.name not in planned_names and machine.ref not in booting:
            continue
        offer = offer_of_machine(machine, [launched.offer]) or launched.offer
        node = replace(
            booting.get(machine.ref) or Node(machine.name, fleet.name, offer=offer, is_new=fleet.shim),
            status="idle",
            reason="no job" if fleet.shim else "running, with no shim",
            route=launched.route or cloud_route(machine, Account(machine.ref.backend)),
            machine=machine,
            facts=launched.facts,
            internal_ip=machine.private_ip,
            reachable=True if fleet.shim else None,
            needs_shim=fleet.shim,
        )
        node = replace(node, workload=node.workload or ordered_workload(machine, order))
        nodes[node.name] = with_fleet_settings(node, fleet)
    return sort_nodes(nodes.values())
