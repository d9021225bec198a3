"""Azure's default images, and the GPUs that each can drive."""

from gpufleet.model.offers import Offer
from gpufleet.scheduler.matching import Mismatch

HPC_IMAGES = "microsoft-dsvm:ubuntu-hpc:"
GENERATION_1_IMAGE = "Canonical:ubuntu-24_04-lts:server-gen1:latest"  # it has no GPU driver
_ARM_IMAGE = "Canonical:ubuntu-24_04-lts:server-arm64:latest"
_MAIN_IMAGE = f"{HPC_IMAGES}2404:latest"

_GPUS_BY_IMAGE = {
    _MAIN_IMAGE: ("T4", "A100", "H100", "H100NVL", "H200"),  # NVIDIA's open kernel module
    f"{HPC_IMAGES}2204-v100:latest": ("V100",),  # the closed one
    f"{HPC_IMAGES}2404-rocm:latest": ("MI300X",),
}
# Azure gives these to a VM as virtual GPUs, even when it gets a whole one.
_NEED_GRID = ("A10", "M60", "RTXPRO6000")


def default_image(offer: Offer) -> str | Mismatch:
    """Returns the marketplace image that can drive the offer's GPUs, or why there is none."""
    if not offer.shape.gpus:
        return _ARM_IMAGE if offer.shape.arch == "arm" else _MAIN_IMAGE
    gpu = offer.shape.gpus[0].name
    for image, gpus in _GPUS_BY_IMAGE.items():
        if gpu in gpus and offer.shape.arch == "x86":
            return image
    if gpu in _NEED_GRID:
        wording = "need NVIDIA's GRID driver, which no default Azure image has"
    else:
        wording = "have a GPU that no default Azure image is known to drive"
    return Mismatch("image", wording, "set `image` to one that has the driver", gpu)
