"""Chooses the image that a VM boots."""

from gpufleet.clouds.azure.api import Json
from gpufleet.clouds.azure.market import VmSize
from gpufleet.clouds.errors import CloudError
from gpufleet.model.cloud import Account, LaunchRequest

HPC_IMAGE = "microsoft-dsvm:ubuntu-hpc"
HPC_IMAGE_GB = 64


def image_for(account: Account, request: LaunchRequest, size: VmSize) -> Json:
    """Returns the `imageReference` of the configured image, or else of the default one for the offer."""
    image = (
        account.images.get(request.offer.region) or account.images.get("*") or _default_image(request, size)
    )
    for prefix, key in (
        ("/subscriptions/", "id"),
        ("/communitygalleries/", "communityGalleryImageId"),
        ("/sharedgalleries/", "sharedGalleryImageId"),
    ):
        if image.lower().startswith(prefix):
            return {key: image}
    parts = image.split(":")
    if len(parts) != 4 or not all(parts):
        raise CloudError(
            f"backends.azure.image is {image!r}. Write PUBLISHER:OFFER:SKU:VERSION, or an image's id."
        )
    return dict(zip(("publisher", "offer", "sku", "version"), parts, strict=True))


def _default_image(request: LaunchRequest, size: VmSize) -> str:
    shape = request.offer.shape
    if shape.arch == "arm":
        return "Canonical:ubuntu-24_04-lts:server-arm64:latest"
    if "V2" not in size.capabilities.get("HyperVGenerations", "V2"):
        return "Canonical:ubuntu-24_04-lts:server-gen1:latest"
    amd = any(gpu.vendor == "amd" for gpu in shape.gpus)
    return f"{HPC_IMAGE}:{'2404-rocm' if amd else '2404'}:latest"
