"""Says which of GCP's images drives which GPU, and which runtime drives which TPU."""

from gpufleet.model.offers import Offer
from gpufleet.scheduler.matching import Mismatch

_UBUNTU = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-"
_DEEP_LEARNING = (
    "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580"
)


def _left_out(wording: str, image: str) -> Mismatch:
    return Mismatch("image", wording, f"set `image` to one with {image}")


_CLOSED_MODULE = _left_out(
    "have a GPU that GCP's default image can't drive", "NVIDIA's closed kernel module, which this GPU needs"
)
_PART_OF_A_GPU = _left_out(
    "have part of a GPU, which GCP's default image can't drive", "NVIDIA's vGPU driver"
)
_ARM_HOST = _left_out(
    "have GPUs on an Arm host, for which GCP has no default image", "an Arm driver and a container toolkit"
)
_UNKNOWN = _left_out("have a GPU that GCP's default image is not known to drive", "its driver")

# By the host's architecture and the accelerator. A TPU's name is cut before its count of cores.
_IMAGES: dict[tuple[str, str], str | Mismatch] = {
    ("x86", ""): f"{_UBUNTU}amd64",
    ("arm", ""): f"{_UBUNTU}arm64",
    # The image has the open kernel module, which drives Turing and later.
    **{("x86", gpu): _DEEP_LEARNING for gpu in ("T4", "L4", "A100", "H100", "H200", "B200", "RTXPRO6000")},
    **{("x86", gpu): _CLOSED_MODULE for gpu in ("V100", "P100", "P4")},
    **{("arm", gpu): _ARM_HOST for gpu in ("GB200", "GB300")},
    **{("x86", tpu): "tpu-ubuntu2204-base" for tpu in ("v2", "v3", "v4")},
    ("x86", "v5litepod"): "v2-alpha-tpuv5-lite",
    ("x86", "v5p"): "v2-alpha-tpuv5",
    ("x86", "v6e"): "v2-alpha-tpuv6e",
}
_SHARED_GPU_TYPES = ("g4-standard-6", "g4-standard-12", "g4-standard-24")


def default_image(offer: Offer) -> str | Mismatch:
    """Returns the image that a VM boots, or the runtime of a TPU, or why no default one will do."""
    if offer.instance_type in _SHARED_GPU_TYPES:
        return _PART_OF_A_GPU
    accelerator = offer.shape.gpus[0].name.partition("-")[0] if offer.shape.gpus else ""
    return _IMAGES.get((offer.shape.arch, accelerator), _UNKNOWN)
