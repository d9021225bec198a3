"""Tracks the regions where the stack may have made something, also after they leave its configuration."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.cloud import Account
from gpufleet.model.desired import DesiredState
from gpufleet.planning.nodes.discovery import ordered_offers
from gpufleet.spec.unknown import holds_unknown

Region = tuple[str, str]  # a backend, and the name of one of its regions


def accounts_in_use(desired: DesiredState, previous: CapacityPlan) -> dict[str, Account]:
    """Returns the configured accounts, and the removed ones that may still hold something, by backend."""
    remembered = (tracked.account for tracked in previous.territories)
    return {account.backend: account for account in (*remembered, *desired.accounts)}


def is_configured(desired: DesiredState, backend: str, region: str) -> bool:
    """Returns whether `gpufleet:backends` allows the region, or may once a preview's unknowns are known."""
    lists = [account.regions for account in desired.accounts if account.backend == backend]
    return any(regions is None or region in regions or holds_unknown(regions) for regions in lists)


def regions_of(accounts: Iterable[AccountRegions]) -> set[Region]:
    return {(tracked.account.backend, region) for tracked in accounts for region in tracked.regions}


def without_regions(
    accounts: Iterable[AccountRegions], others: Iterable[AccountRegions]
) -> list[AccountRegions]:
    taken = regions_of(others)
    return [
        replace(
            each, regions=tuple(name for name in each.regions if (each.account.backend, name) not in taken)
        )
        for each in accounts
    ]


def with_regions(plan: CapacityPlan, desired: DesiredState, previous: CapacityPlan) -> CapacityPlan:
    """Returns the plan with the regions to track, to sweep now, and to sweep once their nodes are released.

    A region is added before anything is bought in it, and stays until nothing can be left there. A node
    that reports a task can't go before the record of runs is saved.
    """
    accounts = accounts_in_use(desired, previous)
    tracked = regions_of(previous.territories) | {(o.backend, o.region) for o in ordered_offers(plan)}
    # A volume that this `up` drops is deleted after Offers, so its region stays for one more `up`.
    with_volumes = {(volume.backend, volume.region) for volume in (*desired.volumes, *previous.volumes)}
    with_volumes = {region for region in with_volumes if not holds_unknown(region)}
    with_unread = {(node.ref.backend, node.ref.region) for node in plan.nodes if node.ref and node.is_off}
    unused = {
        region
        for region in tracked - with_volumes - with_unread
        if not (desired.cloud_fleets and is_configured(desired, *region))
        and region[0] not in plan.failed_backends
    }
    has_jobs = bool(desired.jobs or desired.jobs_elsewhere)
    still_needed = {
        (node.ref.backend, node.ref.region)
        for node in plan.leaving
        if node.ref and node.status == "terminating"
        if node.fleet in plan.orders or node.fleet in plan.blocked_fleets or (node.has_tasks and has_jobs)
    }

    def by_account(regions: set[Region]) -> tuple[AccountRegions, ...]:
        return tuple(
            AccountRegions(accounts[backend], tuple(name for _, name in group))
            for backend, group in groupby(sorted(regions), key=lambda region: region[0])
        )

    abandoned = unused - still_needed
    return replace(
        plan,
        territories=by_account((tracked | with_volumes) - abandoned),
        retiring=by_account(unused & still_needed),
        abandoned=by_account(abandoned),
    )


def occupied_regions(plan: CapacityPlan, backend: str) -> set[str]:
    """Returns the backend's regions where the stack had, or was about to buy, a node or a volume."""
    bought = [
        n.offer for n in (*plan.nodes, *plan.leaving, *plan.unseen) if n.offer and n.status != "terminated"
    ]
    regions = {offer.region for offer in (*bought, *ordered_offers(plan)) if offer.backend == backend}
    return regions | {volume.region for volume in plan.volumes if volume.backend == backend}
