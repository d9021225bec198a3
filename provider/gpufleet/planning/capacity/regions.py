"""Where to look for what the stack has made, also after a region or a cloud has left its configuration."""

from dataclasses import replace
from itertools import groupby

from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.cloud import Account
from gpufleet.model.desired import DesiredState, Volume
from gpufleet.model.offers import Offer
from gpufleet.spec.unknown import holds_unknown


def accounts_in_use(wants: DesiredState, previous: CapacityPlan) -> dict[str, Account]:
    remembered = (territory.account for territory in previous.territories)
    return {account.backend: account for account in (*remembered, *wants.accounts)}


def is_configured(wants: DesiredState, backend: str, region: str) -> bool:
    lists = [account.regions for account in wants.accounts if account.backend == backend]
    return any(regions is None or region in regions or holds_unknown(regions) for regions in lists)


def with_regions(decision: CapacityPlan, wants: DesiredState, previous: CapacityPlan) -> CapacityPlan:
    """A region is added before anything is bought in it, and stays until nothing can be left there."""
    accounts = accounts_in_use(wants, previous)
    sites = {(old.account.backend, region) for old in previous.territories for region in old.regions}
    offers = [
        offer for order in decision.orders.values() for batch in order.batches for offer in batch.offers
    ]
    sites |= {(offer.backend, offer.region) for offer in offers}
    # A volume that this run drops is deleted after Offers, so its region stays for one more run.
    with_volumes = {(volume.backend, volume.region) for volume in (*wants.volumes, *previous.volumes)}
    with_volumes = {site for site in with_volumes if not holds_unknown(site)}
    unused = {
        site for site in sites - with_volumes if not (wants.cloud_fleets and is_configured(wants, *site))
    }
    awaiting_successors = {
        (node.ref.backend, node.ref.region)
        for node in decision.leaving
        if node.ref and node.status == "terminating" and node.fleet in decision.orders
    }

    def territories(chosen: set[tuple[str, str]]) -> tuple[AccountRegions, ...]:
        return tuple(
            AccountRegions(accounts[backend], tuple(region for _, region in group))
            for backend, group in groupby(sorted(chosen), key=lambda site: site[0])
        )

    abandoned = unused - awaiting_successors
    return replace(
        decision,
        territories=territories((sites | with_volumes) - abandoned),
        retiring=territories(unused & awaiting_successors),
        abandoned=territories(abandoned),
    )


def occupied_regions(decision: CapacityPlan, backend: str) -> set[str]:
    """Where the stack had, or was about to buy, a node or a volume."""
    nodes = [node for node in (*decision.nodes, *decision.leaving) if node.status != "terminated"]
    offers = [
        offer for order in decision.orders.values() for batch in order.batches for offer in batch.offers
    ]
    things: tuple[Offer | Volume, ...] = (
        *(node.offer for node in nodes if node.offer),
        *offers,
        *decision.volumes,
    )
    return {thing.region for thing in things if thing.backend == backend}
