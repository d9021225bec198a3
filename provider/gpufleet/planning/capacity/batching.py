"""Sorts a fleet's purchases into batches that fail over together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpufleet.model.desired import CloudFleet, Job
from gpufleet.model.offers import Offer
from gpufleet.model.orders import Batch
from gpufleet.model.placement import Purchase
from gpufleet.model.requirements import Requirements
from gpufleet.scheduler.blocks import block_count, blocks_needed

Load = tuple[Requirements, ...]  # of the jobs on one node


def batches_of(
    fleet: CloudFleet, purchases: Sequence[Purchase], tenants: Mapping[str, Sequence[Job]], at_least: int
) -> tuple[Batch, ...]:
    """`at_least` machines are wanted for the fleet's own sake, and the others only for their jobs."""
    # Like purchases share their offer objects, which are slow to hash.
    by_identity: dict[tuple[int, int], list[Purchase]] = defaultdict(list)
    for purchase in purchases:
        like = purchases[0] if fleet.cluster else purchase
        by_identity[id(like.offer), id(like.fallbacks)].append(purchase)
    alike: dict[tuple[Offer, ...], list[Purchase]] = defaultdict(list)
    for members in by_identity.values():
        alike[(members[0].offer, *members[0].fallbacks)[: fleet.max_offers]] += members

    flexible = fleet.blocks != 1 and not fleet.cluster and len(purchases) > at_least
    stands_for = [
        _stands_for(fleet, offers, [tenants.get(member.name, ()) for member in members]) if flexible else ()
        for offers, members in alike.items()
    ]
    at_least -= sum(
        len(members) for members, counts in zip(alike.values(), stands_for, strict=True) if not counts
    )
    batches = []
    for (offers, members), counts in zip(alike.items(), stands_for, strict=True):
        own_sake = max(0, min(at_least, len(members))) if counts else 0
        at_least -= own_sake
        batches.append(Batch(tuple(sorted(member.slot for member in members)), offers, counts, own_sake))
    return tuple(batches)


def _stands_for(
    fleet: CloudFleet, offers: Sequence[Offer], tenants: Sequence[Sequence[Job]]
) -> tuple[int, ...]:
    """Without this, failover from four small machines would buy four large ones and leave three idle."""
    # A port or a volume can keep jobs from sharing a machine.
    if len(tenants) == 1 or any(job.host_ports or job.volumes for jobs in tenants for job in jobs):
        return ()
    loads = {tuple(job.requirements for job in jobs) for jobs in tenants if jobs}
    counts = [min((_copies(fleet, load, offer) for load in loads), default=1) for offer in offers[1:]]
    return (1, *counts) if any(count > 1 for count in counts) else ()


def _copies(fleet: CloudFleet, load: Load, offer: Offer) -> int:
    blocks = block_count(offer.shape, fleet.blocks)
    sizes = [blocks_needed(requirements, offer.shape, blocks) for requirements in load]
    return max(1, blocks // sum(size if isinstance(size, int) else blocks for size in sizes))
