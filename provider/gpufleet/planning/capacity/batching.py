"""Sorts a fleet's purchases into batches that fail over together."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpufleet.model.desired import CloudFleet, Job
from gpufleet.model.offers import Offer
from gpufleet.model.orders import Batch
from gpufleet.model.placement import Purchase
from gpufleet.model.requirements import Requirements
from gpufleet.model.workloads import Workload, blocks_on
from gpufleet.planning.capacity.workloads import Needs
from gpufleet.planning.offers.filter import first_offers
from gpufleet.planning.offers.prices import capped
from gpufleet.scheduler.hardware import offer_hardware
from gpufleet.scheduler.matching import Mismatch
from gpufleet.scheduler.requests import request_of
from gpufleet.scheduler.room import empty_room, fit_of

Load = tuple[Requirements, ...]  # what the jobs on one planned node ask for


def batches_of(
    fleet: CloudFleet,
    purchases: Sequence[Purchase],
    jobs_by_node: Mapping[str, Sequence[Job]],
    at_least: int,
    needs: Mapping[str, Needs] | None = None,
) -> tuple[Batch, ...]:
    """Returns one batch for each list of offers that the purchases have, with their caps. A cluster is one.

    `at_least` machines are needed for the fleet's own size, and the others only for their jobs.
    `jobs_by_node` has the jobs planned for each node, by its name, and `needs` what to buy it with.
    """
    # Like purchases share their offer objects, which are slow to hash.
    by_identity: dict[tuple[int, int, float, Needs | None], list[Purchase]] = defaultdict(list)
    for together in [purchases] if fleet.cluster else [[purchase] for purchase in purchases]:
        jobs = (job for purchase in together for job in jobs_by_node.get(purchase.name, ()))
        limits = (fleet.filters.max_price, *(job.filters.max_price for job in jobs))
        limit = min(filter(None, limits), default=math.inf)
        first = together[0]
        by_identity[id(first.offer), id(first.fallbacks), limit, (needs or {}).get(first.name)] += together
    alike: dict[tuple[tuple[Offer, ...], tuple[Workload, ...]], list[Purchase]] = defaultdict(list)
    for (_, _, limit, need), members in by_identity.items():
        offers = first_offers((members[0].offer, *members[0].fallbacks), fleet.max_offers)
        workloads = tuple(map(need.workload, offers)) if need else ()
        workloads = workloads if any(each.digest for each in workloads) else ()
        alike[tuple(capped(offer, limit) for offer in offers), workloads] += members

    can_merge = fleet.blocks != 1 and not fleet.cluster and len(purchases) > at_least
    stands_for = [
        _stands_for(fleet, offers, [jobs_by_node.get(member.name, ()) for member in members])
        if can_merge
        else ()
        for (offers, _), members in alike.items()
    ]
    at_least -= sum(
        len(members) for members, counts in zip(alike.values(), stands_for, strict=True) if not counts
    )
    batches = []
    for ((offers, workloads), members), counts in zip(alike.items(), stands_for, strict=True):
        minimum = max(0, min(at_least, len(members))) if counts else 0
        at_least -= minimum
        slots = tuple(sorted(member.slot for member in members))
        batches.append(Batch(slots, offers, counts, minimum, workloads))
    return tuple(batches)


def _stands_for(
    fleet: CloudFleet, offers: Sequence[Offer], jobs_per_node: Sequence[Sequence[Job]]
) -> tuple[int, ...]:
    """Returns how many planned nodes one machine of each offer can serve, or () if that is always one.

    Without this, failover from four small machines would buy four large ones and leave three idle.
    """
    # A port or a volume can keep jobs from sharing a machine.
    if len(jobs_per_node) == 1 or any(
        job.host_ports or job.volumes for jobs in jobs_per_node for job in jobs
    ):
        return ()
    loads = {tuple(job.requirements for job in jobs) for jobs in jobs_per_node if jobs}
    counts = [
        min((_loads_per_machine(fleet, load, offer) for load in loads), default=1) for offer in offers[1:]
    ]
    return (1, *counts) if any(count > 1 for count in counts) else ()


def _loads_per_machine(fleet: CloudFleet, load: Load, offer: Offer) -> int:
    """Returns how many times the load fits on one machine of the offer, and at least one."""
    hardware, fits = offer_hardware(offer.shape, blocks_on(offer.backend, fleet.blocks)), []
    for job in (Job("", requirements) for requirements in load):
        request = request_of(job, hardware)
        if isinstance(request, Mismatch):
            return 1
        fits.append(fit_of(job, request, hardware))
    return max(1, empty_room(hardware).times(*fits))
