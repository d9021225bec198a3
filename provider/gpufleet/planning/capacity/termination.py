"""Decides who terminates a leaving node's machine, and when. disruption.py decides which nodes leave.

No machine that reports a task is terminated before its last report has been saved in the record of runs.

1. Offers terminates what has nothing to report and can't wait: the machines of a region that is about to be
   swept, and those of rule 3 whose fleet was removed, since they have no Launch. In a stack with no
   job left they may still have tasks, which it archives first.
2. Launches first terminate the machines whose reserved slots or volumes they need, which Offers has vacated.
3. The fleet's Launch terminates a node that shows no shim of ours (it is not `registered`). Such a machine
   has no shim, or does not answer, and must be dead before its jobs and volumes go elsewhere. One that awaits
   a successor goes only once the launch has succeeded, since capacity that is given up may not come back.
4. Release terminates the others, once their jobs have stopped and their volumes are detached. It spares a
   node whose job has nowhere else to go or whose volume could not be released, and those that a fleet needs
   for its `min` after a failed launch.

The user's own hosts are released, and never terminated.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Machine
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Node
from gpufleet.model.orders import Order
from gpufleet.model.placement import Purchase
from gpufleet.planning.capacity.regions import Region, regions_of
from gpufleet.planning.capacity.workloads import held_volumes, ordered_workloads
from gpufleet.planning.offers.reservations import holds_slot


def terminated_by_offers(plan: CapacityPlan, desired: DesiredState) -> list[Node]:
    """Returns the leaving nodes of rule 1."""
    fleets, abandoned = {fleet.name for fleet in desired.cloud_fleets}, regions_of(plan.abandoned)
    return [
        node
        for node in to_terminate(plan)
        if _is_in(node, abandoned) or (node.fleet not in fleets and not node.registered)
    ]


def terminated_by_launch(plan: CapacityPlan, fleet: str) -> list[Node]:
    """Returns the fleet's leaving nodes of rule 3. A fleet that is blocked has no successors to await."""
    return [
        node
        for node in to_terminate(plan)
        if node.fleet == fleet and not node.registered and not _is_in(node, regions_of(plan.abandoned))
        if not (node.awaits_successor and fleet in plan.blocked_fleets)
    ]


def spared_nodes(leaving: Sequence[Node], busy: Collection[str], missing: Mapping[str, int]) -> list[Node]:
    """Returns those of `leaving` that rule 4 spares.

    `busy` has the uids of those with a run or a volume, and `missing` how far each fleet is below its `min`.
    """
    spared = [node for node in leaving if node.uid in busy]
    for fleet, count in missing.items():
        waiting = [node for node in leaving if node.fleet == fleet and node.awaits_successor]
        count -= sum(node.uid in busy for node in waiting)
        spared += [node for node in waiting if node.uid not in busy][: max(0, count)]
    return spared


def awaiting_successors(nodes: Sequence[Node], fleets: Collection[str]) -> list[Node]:
    """Returns the leaving nodes that may be spared, and so bill on, if these fleets get no new ones."""
    return [n for n in nodes if n.fleet in fleets and n.status == "terminating" and n.awaits_successor]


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


def holders_of_volumes(orders: Iterable[Order], nodes: Sequence[Node]) -> tuple[str, ...]:
    """Returns the uids of the leaving nodes that must be gone before the orders can have their volumes."""
    wanted = {name for order in orders for workload in ordered_workloads(order) for name in workload.volumes}
    return tuple(n.uid for n in nodes if _is_terminating(n) and wanted.intersection(held_volumes(n)))


def nodes_released_first(plan: CapacityPlan) -> list[Node]:
    """Returns the leaving nodes of rule 2."""
    return [node for node in to_terminate(plan) if node.uid in plan.release_first]


def dropped_clusters(previous: CapacityPlan, desired: DesiredState) -> set[str]:
    """Returns the clusters that the last `up` ordered, perhaps interrupted, and whose names are now gone."""
    fleets = {fleet.name for fleet in desired.cloud_fleets}
    return {name for name, order in previous.orders.items() if order.cluster and name not in fleets}


def has_unfilled_cluster_order(previous: CapacityPlan, plan: CapacityPlan) -> bool:
    """Returns whether a cluster lacks nodes that were last ordered, whose addresses may have been made."""
    kept = {node.name for node in plan.nodes}
    return any(node.cluster and node.name not in kept for node in previous.planned)


def groups_in_use(plan: CapacityPlan, desired: DesiredState) -> set[str]:
    """Returns the keys of the placement groups that Offers leaves to a PlacementGroup to delete.

    Their machines are terminated later, or stay under their fleet's new name.
    """
    terminated = terminated_by_offers(plan, desired)
    machines = (node.machine for node in (*plan.nodes, *plan.leaving) if node not in terminated)
    return {machine.group.key for machine in machines if machine and machine.group}


def to_terminate(plan: CapacityPlan) -> list[Node]:
    """Returns the leaving nodes whose machines have not ended yet, in the clouds that can be asked."""
    live = (node for node in plan.leaving if node.machine and node.status == "terminating")
    return [node for node in live if node.backend not in plan.failed_backends]


def _is_in(node: Node, regions: Collection[Region]) -> bool:
    return node.ref is not None and (node.ref.backend, node.ref.region) in regions


def _is_terminating(node: Node) -> bool:
    """Returns whether the node's machine is marked to go, or is already shutting down."""
    return node.machine is not None and "terminating" in (node.status, node.machine.state)
