"""What Verda sells: its locations, its stock, and the image for each instance type."""

import re
from collections.abc import Sequence

from gpufleet.clouds.errors import OfferRefused
from gpufleet.clouds.rest import RECENT_SECONDS, Query, Recent
from gpufleet.clouds.verda.api import Api, Json
from gpufleet.model.offers import Offer

_STEADY_SECONDS = 3600
# Names have two forms: 24.04.cuda12.9.docker and ubuntu-24.04-cuda-12.8-open-docker.
_DOCKER_IMAGE = re.compile(r"(?:ubuntu-)?(\d\d)\.04[.-]cuda-?(\d+)\.(\d+)(?:-open)?[.-]docker")


class Market:
    """Reads what is the same for the whole account, and remembers it for as long as it holds."""

    def __init__(self, api: Api) -> None:
        self._api, self._recent = api, Recent(api.clock)

    def regions(self) -> list[str]:
        return [location["code"] for location in self._rows("/locations", {}, _STEADY_SECONDS)]

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        stock = {spot: self._stock(region, spot) for spot in sorted({offer.spot for offer in offers})}
        return [
            offer.changed(zones=("",), in_stock=offer.instance_type in stock[offer.spot]) for offer in offers
        ]

    def image(self, instance_type: str, wanted: str) -> str:
        """Returns the user's image, or else the type's image with Docker and the newest CUDA."""
        images = self._rows("/images", {"instance_type": instance_type}, _STEADY_SECONDS)
        names = [image["image_type"] for image in images if not image.get("is_cluster")]
        advice = f"Set `image` to one of its own: {', '.join(names)}" if names else "Choose another type"
        if wanted:
            # Verda also takes a volume's id as an image. That volume would then be deleted with the machine.
            if not any(wanted in (image["id"], image["image_type"]) for image in images):
                raise OfferRefused(f"verda has no image {wanted!r} for {instance_type}. {advice}")
            return wanted
        if not (found := [match for name in names if (match := _DOCKER_IMAGE.fullmatch(name))]):
            raise OfferRefused(f"verda has no image with CUDA and Docker for {instance_type}. {advice}")
        return max(found, key=lambda match: (int(match[2]), int(match[3]), -int(match[1])))[0]

    def _stock(self, region: str, spot: bool) -> set[str]:
        # Verda's own SDKs differ on this parameter's name.
        query = dict.fromkeys(("is_spot", "isSpot"), str(spot).lower())
        rows = self._rows("/instance-availability", query, RECENT_SECONDS)
        return {name for row in rows if row["location_code"] == region for name in row["availabilities"]}

    def _rows(self, path: str, query: Query, seconds: float) -> list[Json]:
        return self._recent.get(f"{path} {query}", lambda: self._api.rows(path, query), seconds)
