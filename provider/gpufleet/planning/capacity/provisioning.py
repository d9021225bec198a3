"""What each cloud fleet may buy, and the orders for what the scheduler chose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet, Job
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.model.orders import LaunchedNode, Order
from gpufleet.model.placement import NodePool, Purchase
from gpufleet.planning.capacity.batching import batches_of
from gpufleet.planning.nodes.discovery import bought_as, node_order, with_fleet_settings
from gpufleet.planning.nodes.routes import cloud_route
from gpufleet.planning.offers.filter import OfferSearch
from gpufleet.text import format_names


@dataclass(frozen=True)
class FleetDemand:
    """A fleet with the nodes that it keeps."""

    fleet: CloudFleet
    kept: tuple[Node, ...]
    floor: int  # `nodes.min`, or `nodes.target` when that acts

    @property
    def missing(self) -> int:
        return max(0, self.floor - len(self.kept))

    @property
    def unhealthy_idle(self) -> list[Node]:
        """One bad machine is chance. More suggest an image with no driver, which buying won't cure."""
        failed = [node for node in self.kept if node.health == "failure" and node.status == "idle"]
        return failed if len(failed) > 1 else []

    @property
    def room(self) -> int | None:
        if self.unhealthy_idle:
            return self.missing
        return None if self.fleet.max is None else max(0, self.fleet.max - len(self.kept))


def pool_of(demand: FleetDemand, found: OfferSearch) -> NodePool:
    fleet, offers = demand.fleet, tuple(found.offers)
    if fleet.cluster and demand.kept:
        member = demand.kept[0]
        offers = tuple(replace(o, zones=(member.zone or "",)) for o in offers if _joins(o, member))
    available = [offer for offer in offers if not offer.unavailable]
    if len(demand.kept) < fleet.min and not available:
        raise GpufleetError(nothing_to_buy(demand, found))
    return NodePool(
        fleet=fleet.name,
        offers=offers,
        at_least=demand.missing if available else 0,
        at_most=demand.room,
        taken_slots=tuple(node.machine.slot for node in demand.kept if node.machine),
        blocks=fleet.blocks,
        cluster=fleet.cluster,
        runs_jobs=fleet.shim,
        max_disk_gb=fleet.requirements.disk_gb.max,
        fixed_size=fleet.min == fleet.max,
    )


def without_undelivered(pool: NodePool, previous: Order | None, nodes: Sequence[Node]) -> NodePool:
    """Without the offers that the last launch was to try for jobs, and got nothing from."""
    if previous is None or previous.required or pool.at_least:
        return pool
    arrived = {n.name for n in nodes if n.machine and n.machine.ref not in previous.existing}
    tried = {
        (offer.backend, offer.region, offer.key, offer.spot)
        for batch in previous.batches
        if not any(f"{pool.fleet}-{slot}" in arrived for slot in batch.slots)
        for offer in batch.offers
    }
    offers = tuple(o for o in pool.offers if (o.backend, o.region, o.key, o.spot) not in tried)
    return replace(pool, offers=offers)


def nothing_to_buy(demand: FleetDemand, found: OfferSearch) -> str:
    limit = ""
    if demand.fleet.cluster and demand.kept and (offer := demand.kept[0].offer):
        where = demand.kept[0].zone or offer.region
        limit = f"the cluster can grow only by {offer.instance_type} in {where}, which is not on offer. "
    return f"fleets.{demand.fleet.name}: nothing can be bought: {limit}{found.explanation}"


def _joins(offer: Offer, member: Node) -> bool:
    assert member.machine
    ref = member.machine.ref
    return (offer.backend, offer.region, offer.key) == (
        ref.backend,
        ref.region,
        member.machine.offer_key,
    ) and (offer.zones is None or ref.zone in offer.zones)


def check_minimum(demand: FleetDemand, pool: NodePool, purchases: Sequence[Purchase]) -> None:
    """Only reservations run out before a launch is tried."""
    needed = demand.fleet.min - len(demand.kept)
    if len(purchases) < needed:
        slots = {
            (o.reservation.id, o.reservation.zone): o.reservation.free for o in pool.offers if o.reservation
        }
        free = ", ".join(f"{name} has {count}" for (name, _), count in slots.items())
        why = f": its reservations are too full ({free} free)" if slots else ""
        together = ", and a cluster's new nodes come from one" if pool.cluster and len(slots) > 1 else ""
        raise GpufleetError(
            f"fleets.{demand.fleet.name}: it needs {needed} more node{'s' * (needed > 1)}, but "
            f"{len(purchases)} can be bought{why}{together}. Lower `nodes`, or reserve more."
        )


def planned_node(purchase: Purchase, fleet: CloudFleet) -> Node:
    return with_fleet_settings(
        Node(purchase.name, fleet.name, "pending", "to be bought", offer=purchase.offer), fleet
    )


def order_of(
    demand: FleetDemand,
    purchases: Sequence[Purchase],
    tenants: Mapping[str, Sequence[Job]],
    existing: Sequence[Node],
    generation: int,
) -> Order:
    """`tenants` has the jobs planned for each node, by its name."""
    fleet = demand.fleet
    member = demand.kept[0].machine if fleet.cluster and demand.kept else None
    required = max(0, fleet.min - len(demand.kept))
    retries = [job.retry for purchase in purchases for job in tenants.get(purchase.name, ()) if job.retry]
    patient = [retry for retry in retries if "no-capacity" in retry.events]
    return Order(
        fleet=fleet.name,
        batches=batches_of(fleet, purchases, tenants, demand.missing),
        required=len(purchases) if fleet.cluster and required else required,
        generation=generation,
        cluster=fleet.cluster,
        group=member.group if member else None,
        grows_cluster=member is not None,
        shim=fleet.shim,
        retry=fleet.retry or max(patient, key=lambda retry: retry.duration, default=None),
        existing=tuple(node.machine.ref for node in existing if node.machine),
        spent_tokens=tuple(sorted({node.machine.token for node in existing if node.machine})),
        capped=any(len(purchase.fallbacks) >= fleet.max_offers for purchase in purchases),
    )


def nodes_after_launch(
    fleet: CloudFleet, kept: Sequence[Node], planned: Sequence[Node], bought: Sequence[LaunchedNode]
) -> list[Node]:
    """The fleet's nodes after its launch."""
    nodes = {node.name: node for node in kept}
    wanted = {node.name for node in planned}
    booting = {node.machine.ref for node in kept if node.machine and node.status == "provisioning"}
    for item in bought:
        machine = item.machine
        if machine.name not in wanted and machine.ref not in booting:
            continue
        node = Node(
            name=machine.name,
            fleet=fleet.name,
            status="idle",
            reason="no job" if fleet.shim else "running, with no shim",
            route=item.route or cloud_route(machine, Account(machine.ref.backend)),
            machine=machine,
            offer=bought_as(machine, [item.offer]) or item.offer,
            facts=item.facts,
            internal_ip=machine.private_ip,
            reachable=True if fleet.shim else None,
            needs_shim=fleet.shim,
        )
        nodes[node.name] = with_fleet_settings(node, fleet)
    return sorted(nodes.values(), key=node_order)


def unhealthy_idle_warning(demand: FleetDemand) -> str:
    return (
        f"Fleet {demand.fleet.name} buys no more for its jobs while "
        f"{format_names(node.name for node in demand.unhealthy_idle)} are unhealthy. "
        "Check the backend's `image`, then terminate them."
    )
