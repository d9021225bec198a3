"""Asks the clouds that tell their stock about offers that were found in the catalog alone."""

from collections.abc import Callable, Sequence

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.backends import capabilities
from gpufleet.model.offers import Offer
from gpufleet.parallel import in_parallel


def with_stock(
    offers: Sequence[Offer], connect: Callable[[str], Cloud]
) -> tuple[list[Offer], dict[str, CloudError]]:
    """Returns the offers with `in_stock`, in no order, and why a backend could not be asked, by its name."""
    by_backend: dict[str, list[Offer]] = {}
    for offer in offers:
        by_backend.setdefault(offer.backend, []).append(offer)
    errors: dict[str, CloudError] = {}

    def ask(backend: str) -> list[Offer]:
        try:
            if capabilities(backend).live_stock:
                return _from_cloud(connect(backend), by_backend[backend])
        except CloudError as error:
            errors[backend] = error
        return by_backend[backend]

    return [offer for answer in in_parallel(ask, by_backend) for offer in answer], errors


def _from_cloud(cloud: Cloud, offers: Sequence[Offer]) -> list[Offer]:
    """Returns the offers with their stock. What the cloud no longer sells counts as sold out."""
    answers = (
        answer
        for region in dict.fromkeys(offer.region for offer in offers)
        for answer in cloud.availability(region, [offer for offer in offers if offer.region == region])
    )
    return [offer.changed(in_stock=False) if offer.zones == () else offer for offer in answers]
