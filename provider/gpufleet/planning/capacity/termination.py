"""Decides who terminates a leaving node's machine, and when. disruption.py decides which nodes leave.

1. Offers does, before any launch, if a launch needs the machine's reservation slot or its region is about
   to be swept. It also takes the machines of rule 2 whose fleet was removed, since they have no Launch.
2. The fleet's Launch does, once it has succeeded, if the machine's region is swept after that launch, or if
   the node shows no shim of ours (it is not `registered`). Such a machine either was bought by an
   interrupted `up`, and has no Instance, or does not answer, and must be dead before its jobs and volumes go
   elsewhere.
3. Otherwise its Instance does, last of all, once its jobs have stopped and its volumes are detached.

The user's own hosts are released, and never terminated.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Machine
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Purchase
from gpufleet.planning.capacity.regions import Region, regions_of
from gpufleet.planning.offers.reservations import holds_slot


def terminated_by_offers(plan: CapacityPlan, desired: DesiredState) -> list[Node]:
    """Returns the leaving nodes that Offers terminates, before any launch."""
    fleets = {fleet.name for fleet in desired.cloud_fleets}
    return [
        node
        for node in _to_terminate(plan)
        if _goes_before_launches(node, plan)
        or (node.fleet not in fleets and _goes_before_its_instance(node, plan))
    ]


def terminated_by_launch(plan: CapacityPlan, fleet: str) -> list[Node]:
    """Returns the leaving nodes that the fleet's Launch terminates.

    It does so only once it has succeeded, since capacity that is given up may not come back.
    """
    return [
        node
        for node in _to_terminate(plan)
        if node.fleet == fleet
        and _goes_before_its_instance(node, plan)
        and not _goes_before_launches(node, plan)
    ]


def vacated_regions(plan: CapacityPlan, terminated: Sequence[Node]) -> tuple[Region, ...]:
    """Returns the retiring regions that may be empty for good once these nodes are gone."""
    retiring = sorted(regions_of(plan.retiring))
    return tuple(region for region in retiring if any(_is_in(node, {region}) for node in terminated))


def freed_machines(nodes: Sequence[Node]) -> list[Machine]:
    """Returns the machines that are about to give up their reservation slots and their quota."""
    return [node.machine for node in nodes if node.machine and _is_terminating(node)]


def uids_to_release_first(purchases: Sequence[Purchase], nodes: Sequence[Node]) -> tuple[str, ...]:
    """Returns the fewest leaving nodes that must be gone before the purchases fit their reservations."""
    freed = sorted(filter(_is_terminating, nodes), key=lambda node: node.status != "terminated")
    uids: list[str] = []
    for reservation, count in Counter(purchase.offer.reservation for purchase in purchases).items():
        if reservation:
            in_slots = [node.uid for node in freed if node.machine and holds_slot(reservation, node.machine)]
            uids += in_slots[: max(0, count - (reservation.free - reservation.returning))]
    return tuple(uids)


def nodes_released_first(plan: CapacityPlan) -> list[Node]:
    """Returns the nodes that are terminated early because a launch needs their reservation slots."""
    return [node for node in _to_terminate(plan) if node.uid in plan.release_first]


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


def _to_terminate(plan: CapacityPlan) -> list[Node]:
    """Returns the leaving nodes whose machines have not ended yet."""
    return [node for node in plan.leaving if node.machine and node.status == "terminating"]


def _goes_before_launches(node: Node, plan: CapacityPlan) -> bool:
    return node.uid in plan.release_first or _is_in(node, regions_of(plan.abandoned))


def _goes_before_its_instance(node: Node, plan: CapacityPlan) -> bool:
    return not node.registered or _is_in(node, regions_of(plan.retiring))


def _is_in(node: Node, regions: Collection[Region]) -> bool:
    return node.ref is not None and (node.ref.backend, node.ref.region) in regions


def _is_terminating(node: Node) -> bool:
    """Returns whether the node's machine is marked to go, or is already shutting down."""
    return node.machine is not None and "terminating" in (node.status, node.machine.state)
