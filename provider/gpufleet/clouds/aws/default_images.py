"""Says which of AWS's Deep Learning AMIs drives which GPU."""

from gpufleet.model.offers import Offer
from gpufleet.scheduler.matching import Mismatch

OPEN_DRIVER = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04)"
ARM_OPEN_DRIVER = "Deep Learning ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04)"
CLOSED_DRIVER = "Deep Learning Base Proprietary Nvidia Driver GPU AMI (Ubuntu 20.04)"

_PART_OF_A_GPU = Mismatch(
    "image",
    "have part of a GPU, which AWS's default image can't drive",
    "set `image` to one with NVIDIA's GRID driver",
)
_UNKNOWN = Mismatch(
    "image", "have a GPU that no default image on AWS is known to drive", "set `image` to one with its driver"
)

_TURING_AND_LATER = (
    "T4", "A10G", "A100", "L4", "L40S", "H100", "H200", "B200", "B300", "RTXPRO4500", "RTXPRO6000",
)  # fmt: skip
# By the host's architecture and the GPU.
_IMAGES = {
    **{("x86", gpu): OPEN_DRIVER for gpu in ("", *_TURING_AND_LATER)},
    **{("x86", gpu): CLOSED_DRIVER for gpu in ("V100", "M60")},
    **{("arm", gpu): ARM_OPEN_DRIVER for gpu in ("", "T4", "T4G", "B200", "GB200")},
}
_SHARED_GPU_FAMILIES = ("g6f.", "gr6f.")


def default_image(offer: Offer) -> str | Mismatch:
    """Returns the name of the offer's AMI without its date, or why no default one will do."""
    if offer.instance_type.startswith(_SHARED_GPU_FAMILIES):
        return _PART_OF_A_GPU
    gpu = offer.shape.gpus[0].name.upper() if offer.shape.gpus else ""
    return _IMAGES.get((offer.shape.arch, gpu), _UNKNOWN)
