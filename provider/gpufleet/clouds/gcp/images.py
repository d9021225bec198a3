"""Finds the image that a VM boots, and the runtime of a TPU."""

import re
from typing import Any

from gpufleet.clouds.errors import CloudError, NoCapacity
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.default_images import default_image
from gpufleet.clouds.gcp.names import relative_path
from gpufleet.model.cloud import LaunchRequest
from gpufleet.model.offers import Offer

_IMAGE = re.compile(
    r"(?:projects/(?P<project>[^/]+)/)?(?:global/images/)?(?P<family>family/)?(?P<name>[^/]+)"
)


class NoImage(CloudError):
    """The image doesn't exist."""


def default_name(offer: Offer) -> str:
    """Returns the offer's default image or TPU runtime, or raises NoCapacity if it has none."""
    image = default_image(offer)
    if not isinstance(image, str):
        raise NoCapacity(f"GCP has no default image for {offer.instance_type}: {image.hint}.")
    return image


def image_for(api: Api, request: LaunchRequest) -> Any:
    """Returns the request's image, or else the default one that suits its offer."""
    image = request.image or default_name(request.offer)
    found = None
    if match := _IMAGE.fullmatch(relative_path(image)):
        project = match["project"] or api.project
        if match["family"]:
            found = api.find("images.get_from_family", project=project, family=match["name"])
        else:
            found = api.find("images.get", project=project, image=match["name"])
    if found is None:
        raise NoImage(
            f"GCP has no image {image}. Set `image` to projects/PROJECT/global/images/NAME "
            "or projects/PROJECT/global/images/family/FAMILY."
        )
    return found
