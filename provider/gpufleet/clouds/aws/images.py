"""Chooses the AMI that a machine boots, and its root disk."""

from gpufleet.clouds.aws.api import Api, Json, ignoring, where
from gpufleet.clouds.errors import CloudError, NoCapacity
from gpufleet.model.offers import Offer

DEFAULT_USER = "ubuntu"
DEFAULT_DISK_GB = 100

# Opt-in regions get these images from other accounts of Amazon's.
_PUBLISHERS = ["898082745236", "amazon"]
_OPEN_DRIVER = {
    "x86": "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04) *",
    "arm": "Deep Learning ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04) *",
}
_CLOSED_DRIVER = "Deep Learning Base Proprietary Nvidia Driver GPU AMI (Ubuntu 20.04) *"
_BEFORE_OPEN_DRIVER = ("V100", "M60", "K80")
_ARCHITECTURES = {"x86": "x86_64", "arm": "arm64"}
_SET_IMAGE = "Set backends.aws.image to an AMI id, or to a map of region to id."


def image_for(api: Api, offer: Offer) -> Json:
    """Returns the configured AMI, or else the newest default one that suits the offer."""
    images = api.account.images
    if chosen := images.get(offer.region) or images.get("*"):
        image = api.cached(("image", offer.region, chosen), lambda: _by_id(api, offer.region, chosen))
        wanted = _ARCHITECTURES[offer.shape.arch]
        if image.get("Architecture", wanted) != wanted:
            raise NoCapacity(
                f"backends.aws.image {chosen} is for {image['Architecture']}, "
                f"and {offer.instance_type} is {wanted}"
            )
        return image
    gpu = offer.shape.gpus[0] if offer.shape.gpus else None
    if gpu and gpu.vendor != "nvidia":
        raise NoCapacity(f"No default AWS image has drivers for the {gpu.name}. {_SET_IMAGE}")
    old = gpu is not None and gpu.name.upper() in _BEFORE_OPEN_DRIVER
    name = _CLOSED_DRIVER if old else _OPEN_DRIVER[offer.shape.arch]
    newest = api.cached(("image", offer.region, name), lambda: _newest(api, offer.region, name))
    if not newest:
        # The image for old GPUs gets no more releases. Where it is gone, other offers can still serve.
        raise (NoCapacity if old else CloudError)(f"AWS {offer.region} has no image '{name}'. {_SET_IMAGE}")
    return newest


def root_disk(image: Json, size_gb: int | None) -> Json:
    """Returns the root disk's block device mapping, no smaller than the image needs."""
    device = image.get("RootDeviceName", "/dev/sda1")
    own = [
        disk.get("Ebs", {}) for disk in image.get("BlockDeviceMappings", ()) if disk["DeviceName"] == device
    ]
    size = max([size_gb or DEFAULT_DISK_GB, *(disk.get("VolumeSize", 0) for disk in own)])
    ebs = {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
    return {"DeviceName": device, "Ebs": ebs}


def _by_id(api: Api, region: str, image_id: str) -> Json:
    with ignoring("InvalidAMIID.NotFound", "InvalidAMIID.Malformed", "InvalidAMIID.Unavailable"):
        for image in api.items(region, "DescribeImages", "Images", ImageIds=[image_id]):
            return image
    raise CloudError(
        f"backends.aws.image: {region} has no AMI {image_id} that this account can use. "
        "Each region has its own ids: give a map of region to id."
    )


def _newest(api: Api, region: str, name: str) -> Json | None:
    filters = [where("name", name), where("state", "available")]
    images = api.items(
        region, "DescribeImages", "Images", Owners=_PUBLISHERS, Filters=filters, IncludeDeprecated=True
    )
    return max(images, key=lambda image: (image["CreationDate"], image["ImageId"]), default=None)
