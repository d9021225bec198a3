"""Decides what each new node is bought with, and finds what each existing one was.

A container is bought for the one job that is planned for it. One that only `nodes` asks for is bought for a
job that is blocked, or else with the default image. Where volumes come only with a launch, a machine gets
those of all its planned jobs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Disk, Machine
from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.model.orders import Order
from gpufleet.model.placement import Solution, VolumeState
from gpufleet.model.workloads import (
    CONTAINER_DIGITS,
    Workload,
    has_workloads,
    sells_containers,
    takes_volumes_at_launch,
)

Region = tuple[str, str]  # backend and region


@dataclass(frozen=True)
class Needs:
    """What one new node must be bought with, wherever its launch may end up."""

    container: str = ""
    volumes: frozenset[tuple[Region, str]] = frozenset()

    def workload(self, offer: Offer) -> Workload:
        volumes = sorted(name for region, name in self.volumes if region == (offer.backend, offer.region))
        return Workload(self.container if sells_containers(offer.backend) else "", tuple(volumes))


def needs_of_purchases(
    solution: Solution,
    waiting: Sequence[Job],
    blocked: Sequence[Job],
    volumes: Sequence[VolumeState],
    default_container: str,
) -> dict[str, Needs]:
    """Returns the needs of the solution's new nodes, by name, but for those that have none."""
    states = {volume.name: volume for volume in volumes if takes_volumes_at_launch(volume.backend)}
    if not (states or default_container):
        return {}
    containers = _containers(solution, waiting, blocked, default_container)
    mounts = _mounts(solution, waiting, states)
    needs = {p.name: Needs(containers.get(p.name, ""), frozenset(mounts[p.name])) for p in solution.purchases}
    return {name: each for name, each in needs.items() if each != Needs()}


def _containers(
    solution: Solution, waiting: Sequence[Job], blocked: Sequence[Job], default: str
) -> dict[str, str]:
    """Returns the container of each new node that may turn out to be one, by its name."""
    planned = {rank.node: job for job in waiting for rank in solution.placements.get(job.name, ())}
    later = [job for job in blocked if not (job.vm_only or job.volumes)]
    containers = {}
    for purchase in solution.purchases:
        if any(sells_containers(offer.backend) for offer in (purchase.offer, *purchase.fallbacks)):
            suited = (job for job in later if job.fleets is None or purchase.fleet in job.fleets)
            job = planned.get(purchase.name) or next(suited, None)
            containers[purchase.name] = job.container_digest if job else default
            later = [other for other in later if other is not job]
    return containers


def _mounts(
    solution: Solution, waiting: Sequence[Job], volumes: Mapping[str, VolumeState]
) -> defaultdict[str, set[tuple[Region, str]]]:
    """Returns those of `volumes` that each node's planned jobs mount, in each region that it may land in."""
    mounts = defaultdict[str, set[tuple[Region, str]]](set)
    for job in waiting:
        for rank, placement in enumerate(solution.placements.get(job.name, ())):
            for use, chosen in zip(job.volumes, placement.volumes, strict=True):
                # After a failover to another region, the job mounts its first free alternative there.
                free = (name for name in use.by_rank[rank] if name in volumes and not volumes[name].writer)
                by_region: dict[Region, str] = {}
                for volume in filter(None, map(volumes.get, (chosen, *free))):
                    by_region.setdefault((volume.backend, volume.region), volume.name)
                mounts[placement.node].update(by_region.items())
    return mounts


def ordered_workloads(order: Order) -> Iterator[Workload]:
    """Yields each workload that the order may buy a machine with."""
    return (workload for batch in order.batches for workload in batch.workloads)


def ordered_workload(machine: Machine, order: Order | None) -> Workload | None:
    """Returns what the machine was bought with, as far as it and the order tell, if its cloud has that."""
    if not has_workloads(machine.ref.backend):
        return None
    container = machine.workload[:CONTAINER_DIGITS] if sells_containers(machine.ref.backend) else ""
    ordered = ordered_workloads(order) if order else ()
    return next((each for each in ordered if each.digest == machine.workload), Workload(container))


def with_workloads(nodes: Iterable[Node], previous: CapacityPlan, disks: Mapping[str, Disk]) -> list[Node]:
    """Returns the nodes with their workloads. A disk that was found says which machines have it."""

    def with_workload(node: Node) -> Node:
        if not (node.machine and has_workloads(node.backend)):
            return node
        known = node.workload or ordered_workload(node.machine, previous.orders.get(node.fleet))
        assert known
        key, is_booting = node.machine.ref.key, node.machine.state == "pending"
        attached = {name for name in disks if any(a.machine.key == key for a in disks[name].attachments)}
        unseen = {name for name in known.volumes if name not in disks or is_booting}
        return replace(node, workload=Workload(known.container, tuple(sorted(attached | unseen))))

    return list(map(with_workload, nodes))


def held_volumes(node: Node) -> tuple[str, ...]:
    """Returns the volumes that no other node can have until this one is gone."""
    return node.workload.volumes if node.workload and not node.workload.container else ()
