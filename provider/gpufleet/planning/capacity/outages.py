"""Carries over what the last plan had in the clouds that can't be asked now, for as long as that lasts."""

from dataclasses import replace

from gpufleet.model.desired import Volume
from gpufleet.model.nodes import Node
from gpufleet.planning.capacity.inputs import CapacityInputs


def unseen_nodes(inputs: CapacityInputs) -> tuple[Node, ...]:
    """Returns the planned nodes that a launch may have bought in a cloud that can't be asked."""
    previous, failed = inputs.previous, inputs.observation.failed_backends.keys()
    fleets = {
        fleet
        for fleet, order in previous.orders.items()
        if any(offer.backend in failed for batch in order.batches for offer in batch.offers)
    }
    known = {node.uid for node in (*previous.nodes, *previous.leaving)}
    arrived = {node.name for node in inputs.observation.nodes if node.uid not in known}
    earlier = previous.unseen if failed & previous.failed_backends else ()
    return (*earlier, *(n for n in previous.planned if n.fleet in fleets and n.name not in arrived))


def still_leaving(inputs: CapacityInputs) -> list[Node]:
    """Returns the nodes that were to be terminated in a cloud that can't be asked, and may still run."""
    failed = inputs.observation.failed_backends
    leaving = (n for n in inputs.previous.leaving if n.backend in failed and n.status == "terminating")
    return [replace(node, reachable=False) for node in leaving]


def fleets_in_doubt(inputs: CapacityInputs) -> set[str]:
    """Returns the fleets that may have a machine in a cloud that can't be asked, and so must buy nothing."""
    kept = (node for node in inputs.previous.nodes if node.backend in inputs.observation.failed_backends)
    return {node.fleet for node in (*kept, *still_leaving(inputs), *unseen_nodes(inputs))}


def tracked_volumes(inputs: CapacityInputs) -> tuple[Volume, ...]:
    """Returns the declared volumes, and the dropped ones in a cloud that can't be asked.

    A dropped volume that the plan forgot would lose its protection from the next sweep.
    """
    declared, failed = inputs.desired.volumes, inputs.observation.failed_backends
    names = {volume.name for volume in declared}
    return (*declared, *(v for v in inputs.previous.volumes if v.backend in failed and v.name not in names))
