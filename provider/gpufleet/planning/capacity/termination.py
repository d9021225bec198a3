"""Who ends a leaving machine, and when.

As a rule its Instance does, last of all, once its jobs have stopped and its volumes are detached. But a
machine that an interrupted run bought has no Instance, and one that doesn't answer must be dead before its
jobs and volumes go elsewhere. Neither shows a shim of ours. A machine also goes early when a launch needs its
reservation slot, or when its region is about to be swept.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.cloud import Machine
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Purchase
from gpufleet.planning.offers.reservations import holds
from gpufleet.text import format_names


def freed_machines(nodes: Sequence[Node]) -> list[Machine]:
    """Those that are about to give up their reservation slots and their quota."""
    return [node.machine for node in _freed(nodes) if node.machine]


def slots_to_release(purchases: Sequence[Purchase], nodes: Sequence[Node]) -> tuple[str, ...]:
    """The fewest leaving nodes that must be gone before the purchases fit their reservations."""
    freed = sorted(_freed(nodes), key=lambda node: node.status != "terminated")
    places: list[str] = []
    for reservation, count in Counter(purchase.offer.reservation for purchase in purchases).items():
        if reservation:
            holders = [node.uid for node in freed if node.machine and holds(reservation, node.machine)]
            places += holders[: max(0, count - (reservation.free - reservation.returning))]
    return tuple(places)


def early_releases(decision: CapacityPlan) -> list[str]:
    """A warning, since a launch that fails then leaves fewer nodes than before."""
    names = [node.name for node in _alive(decision) if node.uid in decision.release_first]
    return (
        [f"A reservation is too full for the new nodes, so these go first: {format_names(names)}."]
        if names
        else []
    )


def terminated_by_offers(decision: CapacityPlan, wants: DesiredState) -> list[Node]:
    """Before any launch."""
    fleets = {fleet.name for fleet in wants.cloud_fleets}
    swept = _sites(decision.abandoned)
    retiring = _sites(decision.retiring)
    return [
        node
        for node in _alive(decision)
        if node.uid in decision.release_first
        or _is_in(node, swept)
        or (node.fleet not in fleets and (not node.registered or _is_in(node, retiring)))
    ]


def terminated_by_launch(decision: CapacityPlan, fleet: str) -> list[Node]:
    """Only once the launch has succeeded, since capacity that is given up may not come back."""
    swept, retiring = _sites(decision.abandoned), _sites(decision.retiring)
    return [
        node
        for node in _alive(decision)
        if node.fleet == fleet
        and (not node.registered or _is_in(node, retiring))
        and not (node.uid in decision.release_first or _is_in(node, swept))
    ]


def vacated_regions(decision: CapacityPlan, ended: Sequence[Node]) -> tuple[tuple[str, str], ...]:
    """The backends and regions that may be empty for good once these nodes are gone."""
    return tuple(site for site in sorted(_sites(decision.retiring)) if any(_is_in(n, {site}) for n in ended))


def _sites(territories: Sequence[AccountRegions]) -> set[tuple[str, str]]:
    return {(territory.account.backend, region) for territory in territories for region in territory.regions}


def _is_in(node: Node, sites: Collection[tuple[str, str]]) -> bool:
    return node.ref is not None and (node.ref.backend, node.ref.region) in sites


def _freed(nodes: Sequence[Node]) -> list[Node]:
    return [n for n in nodes if n.machine and "terminating" in (n.status, n.machine.state)]


def _alive(decision: CapacityPlan) -> list[Node]:
    return [node for node in decision.leaving if node.machine and node.status == "terminating"]


def dropped_clusters(previous: CapacityPlan, desired: DesiredState) -> set[str]:
    """Returns the clusters that the last `up` ordered, perhaps interrupted, and that are now removed."""
    fleets = {fleet.name for fleet in desired.cloud_fleets}
    return {name for name, order in previous.orders.items() if order.cluster and name not in fleets}


def fleets_with_unowned_groups(previous: CapacityPlan, plan: CapacityPlan, desired: DesiredState) -> set[str]:
    """Returns the dropped clusters whose placement groups Offers deletes itself.

    Where an Instance terminates the machines later, a PlacementGroup deletes the group.
    """
    terminated = terminated_by_offers(plan, desired)
    return dropped_clusters(previous, desired) - {n.fleet for n in plan.leaving if n not in terminated}
