"""Chooses the AMI that a machine boots, and its root disk."""

from gpufleet.clouds.aws import keys
from gpufleet.clouds.aws.api import Api, Json, ignoring, where
from gpufleet.clouds.aws.default_images import CLOSED_DRIVER, default_image
from gpufleet.clouds.errors import CloudError, OfferRefused
from gpufleet.model.cloud import LaunchRequest
from gpufleet.model.offers import Offer
from gpufleet.scheduler.matching import Mismatch

DEFAULT_USER = "ubuntu"
DEFAULT_DISK_GB = 100

# Opt-in regions get these images from other accounts of Amazon's.
_PUBLISHERS = ["898082745236", "amazon"]
_ARCHITECTURES = {"x86": "x86_64", "arm": "arm64"}
_SET_IMAGE = "Set backends.aws.image, or the fleet's `image`, to an AMI id or to a map of region to id."


def image_for(api: Api, request: LaunchRequest) -> Json:
    """Returns the request's own AMI, or else the newest default one that suits its offer."""
    offer, chosen = request.offer, request.image
    if chosen:
        image = api.cached(("image", offer.region, chosen), lambda: _by_id(api, offer.region, chosen))
        wanted = _ARCHITECTURES[offer.shape.arch]
        if image.get("Architecture", wanted) != wanted:
            raise OfferRefused(
                f"`image` {chosen} is for {image['Architecture']}, and {offer.instance_type} is {wanted}"
            )
        return image
    name = default_image(offer)
    if isinstance(name, Mismatch):
        raise OfferRefused(f"No default AWS image drives the GPU of {offer.instance_type}: {name.hint}")
    newest = api.cached(("image", offer.region, name), lambda: _newest(api, offer.region, name))
    if not newest:
        # The image for old GPUs gets no more releases. Where it is gone, other offers can still serve.
        kind = OfferRefused if name == CLOSED_DRIVER else CloudError
        raise kind(f"AWS {offer.region} has no image '{name}'. {_SET_IMAGE}")
    return newest


def root_disk(api: Api, offer: Offer, image: Json) -> Json:
    """Returns the root disk's block device mapping, no smaller than the image needs."""
    device = image.get("RootDeviceName", "/dev/sda1")
    own = [
        disk.get("Ebs", {}) for disk in image.get("BlockDeviceMappings", ()) if disk["DeviceName"] == device
    ]
    size = max([offer.shape.disk_gb or DEFAULT_DISK_GB, *(disk.get("VolumeSize", 0) for disk in own)])
    ebs = {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
    return {"DeviceName": device, "Ebs": ebs | keys.parameters(api, offer.region)}


def _by_id(api: Api, region: str, image_id: str) -> Json:
    with ignoring("InvalidAMIID.NotFound", "InvalidAMIID.Malformed", "InvalidAMIID.Unavailable"):
        for image in api.items(region, "DescribeImages", "Images", ImageIds=[image_id]):
            return image
    raise CloudError(
        f"`image`: {region} has no AMI {image_id} that this account can use. "
        "Each region has its own ids: give a map of region to id."
    )


def _newest(api: Api, region: str, name: str) -> Json | None:
    filters = [where("name", f"{name} *"), where("state", "available")]
    images = api.items(
        region, "DescribeImages", "Images", Owners=_PUBLISHERS, Filters=filters, IncludeDeprecated=True
    )
    return max(images, key=lambda image: (image["CreationDate"], image["ImageId"]), default=None)
