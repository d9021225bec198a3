"""Keeps one cloud that can't be asked from stopping the plans for the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gpufleet.clouds.errors import CloudError
from gpufleet.model.cloud import Machine
from gpufleet.model.desired import CloudFleet, DesiredState
from gpufleet.planning.capacity.edits import backend_was_edited
from gpufleet.planning.offers.filter import OfferSearch, SearchOffers


class Outages(dict[str, str]):
    """The fault of each backend that has failed in this operation."""

    def __init__(self, desired: DesiredState, before: DesiredState) -> None:
        super().__init__()
        self._desired, self._before = desired, before

    @contextmanager
    def noting(self, backend: str) -> Iterator[None]:
        """Notes a CloudError and goes on, unless the user has just added or edited the backend."""
        try:
            yield
        except CloudError as error:
            if backend_was_edited(backend, self._desired, self._before):
                raise
            self.setdefault(backend, f"backends.{backend}: nothing is bought or released there. {error}")

    def around(self, search: SearchOffers) -> SearchOffers:
        """Returns a search for offers that leaves out the backends which fail."""

        def search_in(backends: Sequence[str], fleet: CloudFleet, freed: Sequence[Machine]) -> OfferSearch:
            return search(replace(fleet, filters=replace(fleet.filters, backends=tuple(backends))), freed)

        def search_the_rest(fleet: CloudFleet, freed: Sequence[Machine]) -> OfferSearch:
            allowed = fleet.filters.backends
            backends = [a.backend for a in self._desired.accounts if allowed is None or a.backend in allowed]
            try:
                if self.keys().isdisjoint(backends):
                    return search(fleet, freed)
            except CloudError:
                pass  # it does not say whose it is
            for backend in [backend for backend in backends if backend not in self]:
                with self.noting(backend):
                    search_in([backend], fleet, freed)
            if working := [backend for backend in backends if backend not in self]:
                return search_in(working, fleet, freed)
            return OfferSearch((), "\n".join(self[backend] for backend in backends))

        return search_the_rest
