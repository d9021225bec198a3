"""Answers the planner's questions about offers, reading the catalog only if it asks any."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gpufleet.clock import Clock
from gpufleet.clouds.catalog.fetch import Catalog, load_catalog
from gpufleet.clouds.catalog.search import find_offers
from gpufleet.clouds.protocol import Cloud
from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Account, Machine
from gpufleet.model.desired import CloudFleet
from gpufleet.model.offers import Offer
from gpufleet.planning.nodes.discovery import offer_of_machine
from gpufleet.planning.offers.filter import OfferSearch
from gpufleet.planning.offers.prices import highest_price, priced, rule_warnings


class OfferSource:
    """The offers for one plan, with each search remembered. With no `clouds`, it goes by the catalog."""

    def __init__(
        self,
        accounts: Sequence[Account],
        folder: Path | None,
        clouds: Mapping[str, Cloud] | None,
        clock: Clock,
    ) -> None:
        self._accounts, self._folder, self._clouds, self._clock = accounts, folder, clouds, clock
        self._found: dict[tuple[str, int], OfferSearch] = {}
        self.notes: tuple[str, ...] = ()

    @cached_property
    def _catalog(self) -> Catalog:
        regions = {account.backend: account.regions for account in self._accounts}
        catalog = load_catalog(regions, self._folder, self._clock, regions)
        unused = (warning for account in self._accounts for warning in rule_warnings(account, catalog.offers))
        self.notes = (*catalog.notes, *unused)
        return catalog

    def search(self, fleet: CloudFleet, freed: Sequence[Machine]) -> OfferSearch:
        key = repr(fleet), len(freed)
        if key not in self._found:
            now = self._clock.now()
            self._found[key] = find_offers(
                fleet, self._accounts, self._catalog, self._clouds, now, freed=freed
            )
        return self._found[key]

    def top_prices(self, fleets: Sequence[CloudFleet]) -> dict[str, float]:
        """Returns the most that a new node of each fleet may cost, if the catalog can be read."""
        try:
            prices = {fleet.name: list(self._catalog_prices(fleet)) for fleet in fleets}
        except GpufleetError:
            return {}
        return {name: max(each) for name, each in prices.items() if each}

    def _catalog_prices(self, fleet: CloudFleet) -> Iterator[float]:
        # With no cloud a search assumes only the first reservation, and each may have a price of its own.
        alone = [replace(fleet.filters, reservations=(name,)) for name in fleet.filters.reservations or ()]
        for one in (replace(fleet, filters=filters) for filters in alone or [fleet.filters]):
            found = find_offers(one, self._accounts, self._catalog, None, self._clock.now())
            yield from (highest_price(offer, fleet.filters.max_price) for offer in found.offers)

    def offer_of(self, machine: Machine) -> Offer:
        """Returns the offer of a machine of ours that no stored order accounts for."""
        ref = machine.ref
        catalog = load_catalog([ref.backend], self._folder, self._clock, {ref.backend: [ref.region]})
        if offer := offer_of_machine(machine, catalog.offers):
            account = next((a for a in self._accounts if a.backend == ref.backend), Account(ref.backend))
            offer = priced(offer, account, machine.reservation)
            # The catalog doesn't know which types take a group, and a guess could get the node replaced.
            return replace(offer, clusterable=machine.group is not None)
        raise GpufleetError(
            f"{machine.name} ({ref.id}) carries this stack's tags, but the catalog has no "
            f"{machine.instance_type} in {ref.region}. Add it to the catalog, or terminate the machine."
        )
