"""Chooses the image that a VM boots."""

from gpufleet.clouds.azure.api import Json
from gpufleet.clouds.azure.default_images import GENERATION_1_IMAGE, default_image
from gpufleet.clouds.azure.sizes import VmSize
from gpufleet.clouds.errors import CloudError, OfferRefused
from gpufleet.model.cloud import LaunchRequest

HPC_IMAGE_GB = 64


def image_for(request: LaunchRequest, size: VmSize) -> str:
    """Returns the request's image, or else the default one. Raises OfferRefused if none suits the offer."""
    if request.image:
        return request.image
    offer = request.offer
    image = default_image(offer)
    if not isinstance(image, str):
        raise OfferRefused(f"Machines of {offer.instance_type} {image.wording}: {image.hint}.")
    if "V2" in size.capabilities.get("HyperVGenerations", "V2"):
        return image
    if offer.shape.gpus:
        raise OfferRefused(
            f"Azure's {offer.instance_type} boots only generation 1 images, and no default one has a GPU "
            "driver. Set `image`."
        )
    return GENERATION_1_IMAGE


def image_reference(image: str) -> Json:
    """Returns the `imageReference` of an image as a user writes it."""
    for prefix, key in (
        ("/subscriptions/", "id"),
        ("/communitygalleries/", "communityGalleryImageId"),
        ("/sharedgalleries/", "sharedGalleryImageId"),
    ):
        if image.lower().startswith(prefix):
            return {key: image}
    parts = image.split(":")
    if len(parts) != 4 or not all(parts):
        raise CloudError(f"image is {image!r}. On Azure write PUBLISHER:OFFER:SKU:VERSION, or an image's id.")
    return dict(zip(("publisher", "offer", "sku", "version"), parts, strict=True))
