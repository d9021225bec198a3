"""Takes every GPU type through its cloud's table of default images.

The types are those of the real catalogs in $GPUFLEET_DATA, or without those the emulators' own.
"""

import os
from pathlib import Path

import pytest

from gpufleet.clouds.catalog.parse import read_offers
from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet
from gpufleet.planning.offers.filter import Shortlist, catalog_steps
from gpufleet.planning.offers.images import default_image
from gpufleet.scheduler.matching import Mismatch
from tests.rigs.cloud import write_catalog

# What the vendors say, by a part of an image's name. NVIDIA's open kernel module starts at Turing.
SINCE_TURING = {
    "T4", "T4G", "A10G", "A100", "L4", "L40S", "H100", "H100NVL", "H200", "B200", "B300", "GB200",
    "RTXPRO4500", "RTXPRO6000",
}  # fmt: skip
DRIVES = {
    "Base OSS Nvidia Driver": SINCE_TURING,
    "Base Proprietary Nvidia Driver": {"M60", "V100"},
    "nvidia-580": SINCE_TURING,
    "ubuntu-hpc:2404:": {"T4", "A100", "H100", "H100NVL", "H200"},
    "ubuntu-hpc:2204-v100:": {"V100"},
    "ubuntu-hpc:2404-rocm:": {"MI300X"},
    "tpu-ubuntu2204-base": {"v2", "v3", "v4"},
    "v2-alpha-tpuv5-lite": {"v5litepod"},
    "v2-alpha-tpuv5": {"v5p"},
    "v2-alpha-tpuv6e": {"v6e"},
}
# These have virtual GPUs, which take a GRID driver.
VIRTUAL = ("g6f.", "gr6f.", "g4-standard-6 ", "g4-standard-12 ", "g4-standard-24 ", "Standard_NV")


@pytest.fixture
def offers(backend, started_rig, tmp_path):
    """One offer of each instance type with GPUs."""
    data = os.environ.get("GPUFLEET_DATA")
    folder = Path(data, "catalog") if data else write_catalog(tmp_path, started_rig(backend))
    rows = read_offers(folder / f"{backend}.csv", backend)
    return list(
        {offer.key: offer for offer in rows if offer.shape.gpus and not offer.reservation_only}.values()
    )


@pytest.mark.slow
@pytest.mark.needs("default_images")
def test_each_gpu_gets_an_image_that_drives_it_or_is_left_out_with_a_reason(backend, offers):
    left_out = 0
    for offer in offers:
        gpu, image = offer.shape.gpus[0].name.partition("-")[0], default_image(offer)
        virtual = f"{offer.instance_type} ".startswith(VIRTUAL)
        if isinstance(image, Mismatch):
            left_out += 1
            assert "`image`" in image.hint
            assert virtual or gpu not in SINCE_TURING or offer.shape.arch == "arm", offer
        else:
            drives = next(gpus for part, gpus in DRIVES.items() if part in image)
            assert gpu in drives and not virtual, (offer, image)
            assert ("ARM64" in image) == (offer.shape.arch == "arm"), (offer, image)

    def kept(**images):
        steps = catalog_steps(CloudFleet("f", images=images), {backend: Account(backend)})
        return len(Shortlist(tuple(offers)).through(*steps).offers)

    assert 0 < kept() == len(offers) - left_out
    assert kept(**{backend: "own"}) == len(offers)
