"""Carries out the edits of a volume that its nodes stand in the way of, since they were bought with it.

A node has such a volume until it is gone. So it goes, once no job uses it, if the volume is dropped, or must
grow on a cloud where it can't under a machine.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from gpufleet.model.cloud import Disk
from gpufleet.model.desired import Volume
from gpufleet.model.nodes import Node
from gpufleet.model.workloads import knows_volumes_by_size
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.making_way import as_replaced, unused_nodes
from gpufleet.planning.capacity.provisioning import CannotBuy
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.planning.volumes.protection import on_delete
from gpufleet.text import format_all_names


def without_unused_holders(inputs: CapacityInputs, nodes: Sequence[Node]) -> list[Node]:
    """Returns the nodes, with those marked that no job uses and that have a dropped or growing volume."""
    declared = {volume.name for volume in inputs.desired.volumes}
    growing = sizes_to_grow_to(inputs.desired.volumes, inputs.observation.disks)
    kept = [node for node in nodes if not is_leaving(node)]
    reasons = {
        node.uid: f"it has volume {name}, which {'must grow' if name in growing else 'was dropped'}"
        for node in kept
        for name in (node.workload.volumes if node.workload else ())
        if name in growing or name not in declared
    }
    if not reasons:
        return list(nodes)
    going = reasons.keys() & {node.uid for node in unused_nodes(inputs, kept, inputs.reconcile_jobs(kept))}
    return [as_replaced(node, reasons[node.uid]) if node.uid in going else node for node in nodes]


def deletion_errors(inputs: CapacityInputs, nodes: Sequence[Node]) -> Iterator[str]:
    """Yields an error for each disk that is to be deleted, and that a node which stays has."""
    declared, disks = {volume.name for volume in inputs.desired.volumes}, inputs.observation.disks
    for volume in inputs.previous.volumes:
        if volume.name in declared or volume.name not in disks or volume.volume_id:
            continue
        holders = _holders(volume.name, nodes)
        if holders and on_delete(volume, disks[volume.name], during_up=True) == "delete":
            yield (
                f"volumes.{volume.name}: its disk can't be deleted while {holders} has it, which is until "
                "that node is gone. Put the volume back, and drop it once the node answers and is idle."
            )


def growth_warnings(inputs: CapacityInputs, nodes: Sequence[Node]) -> Iterator[str]:
    """Yields a warning for each volume that can't grow yet."""
    for name in sizes_to_grow_to(inputs.desired.volumes, inputs.observation.disks):
        if holders := _holders(name, nodes):
            yield (
                f"Volume {name} can't grow while {holders} has it. The first `up` that finds that "
                "node idle replaces it."
            )


def check_sizes_differ(node: Node, volumes: Sequence[Volume], disks: Mapping[str, Disk]) -> None:
    """Raises if a planned node could not tell two of its volumes apart."""
    if not (node.workload and knows_volumes_by_size(node.backend)):
        return
    sizes = {
        volume.name: volume.size_gb or (disks[volume.name].size_gb if volume.name in disks else None)
        for volume in volumes
    }
    for one, other in combinations(node.workload.volumes, 2):
        if (size := sizes[one]) and size == sizes[other]:
            raise CannotBuy(
                f"volumes.{other}.size: {node.name} would get both {one} and {other}, and on {node.backend} "
                f"a node tells its volumes apart only by size. Make one of them {size + 1}GB.",
                node.fleet,
            )


def sizes_to_grow_to(volumes: Sequence[Volume], disks: Mapping[str, Disk]) -> dict[str, int]:
    """Returns the sizes of the volumes that are larger than their disks, which can't grow under a machine."""
    return {
        volume.name: volume.size_gb
        for volume in volumes
        if volume.size_gb and volume.name in disks and knows_volumes_by_size(volume.backend)
        if disks[volume.name].size_gb < volume.size_gb
    }


def _holders(volume: str, nodes: Sequence[Node]) -> str:
    names = [n.name for n in nodes if n.workload and volume in n.workload.volumes and not is_leaving(n)]
    return format_all_names(names) if names else ""
