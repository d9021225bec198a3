"""Chooses the image that a VM boots."""

import re
from typing import Any

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.names import relative_path
from gpufleet.model.offers import Offer

_GPU_IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580"
_CPU_IMAGE = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-"
_IMAGE = re.compile(
    r"(?:projects/(?P<project>[^/]+)/)?(?:global/images/)?(?P<family>family/)?(?P<name>[^/]+)"
)


def image_for(api: Api, offer: Offer) -> Any:
    """Returns the configured image, or else the default one that suits the offer."""
    default = (
        _GPU_IMAGE if offer.shape.gpus else _CPU_IMAGE + {"x86": "amd64", "arm": "arm64"}[offer.shape.arch]
    )
    image = api.account.images.get(offer.region) or api.account.images.get("*") or default
    found = None
    if match := _IMAGE.fullmatch(relative_path(image)):
        project = match["project"] or api.project
        if match["family"]:
            found = api.find("images.get_from_family", project=project, family=match["name"])
        else:
            found = api.find("images.get", project=project, image=match["name"])
    if found is None:
        raise CloudError(
            f"GCP has no image {image}. Set backends.gcp.image to projects/PROJECT/global/images/NAME "
            "or projects/PROJECT/global/images/family/FAMILY."
        )
    return found
