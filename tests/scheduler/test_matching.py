from collections import Counter

import pytest

from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.requirements import Filters, Requirements, Span
from gpufleet.scheduler.matching import Mismatch, describe_tally, filters_mismatch, shape_mismatch
from tests.scheduler.build import GB, shape


def kind(mismatch):
    return mismatch and mismatch.kind


@pytest.mark.parametrize(
    ("reported_mib", "sold_gb"),
    [
        (81559, 80),
        (23034, 24),
        (22888, 24),
        (45776, 48),
        (15360, 16),
        (95830, 94),
        (143771, 141),
        (11264, 11),
    ],
)
def test_gpu_memory_is_what_the_gpu_is_sold_as(reported_mib, sold_gb):
    hardware, size = shape(2, gpu_mib=reported_mib), sold_gb * GB
    assert shape_mismatch(Requirements(gpu_memory_mib=Span(size, size)), hardware) is None
    assert shape_mismatch(Requirements(gpu_total_memory_mib=Span(2 * size, 2 * size)), hardware) is None
    assert kind(shape_mismatch(Requirements(gpu_memory_mib=Span(size + GB)), hardware)) == "gpu-memory"


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"gpu_names": ("l4", "h100")}, None),
        ({"gpu_names": ("H10",)}, "gpu"),
        ({"gpu_names": ()}, "gpu"),
        ({"gpu_vendor": "amd"}, "gpu"),
        ({"gpu_count": Span(0, 0)}, "gpu-count"),
        ({"arch": "arm"}, "arch"),
        ({"cpus": Span(65)}, "cpu"),
        ({"disk_gb": Span(100)}, "disk"),
        ({"disk_gb": Span(100), "defaulted": ("disk",)}, None),
    ],
)
def test_shapes(wanted, expected):
    assert kind(shape_mismatch(Requirements(**wanted), shape(8, disk_gb=50))) == expected


@pytest.mark.parametrize(
    ("name", "reported", "fits"),
    [
        ("L40S", None, True),
        ("A100", None, False),
        ("A10G", None, True),
        ("G2", None, False),
        ("G2", (9, 0), True),
    ],
)
def test_compute_capability_is_reported_or_follows_from_the_name(name, reported, fits):
    hardware = Shape(8, 64 * GB, (Gpu("nvidia", name, 24 * GB, compute_capability=reported),))
    assert (shape_mismatch(Requirements(compute_capability=(8, 6)), hardware) is None) == fits


def test_a_default_or_an_exact_size_says_what_to_write():
    small = shape(0, memory_gb=4)
    default = shape_mismatch(Requirements(memory_mib=Span(8 * GB), defaulted=("memory",)), small)
    assert "`memory` defaults to `8GB..`" in default.hint
    assert (
        "write `memory: 2GB..`" in shape_mismatch(Requirements(memory_mib=Span(2 * GB, 2 * GB)), small).hint
    )
    assert shape_mismatch(Requirements(memory_mib=Span(8 * GB)), small).hint == ""


CLOUD = {"backend": "aws", "region": "east", "zones": ("east-a",), "instance_type": "g6.xlarge", "price": 2.0}
OWN = {"backend": "remote", "region": None, "zones": None, "instance_type": None, "price": None}


@pytest.mark.parametrize(
    ("filters", "in_a_cloud", "on_our_own"),
    [
        (Filters(), None, None),
        (Filters(backends=()), "backend", "backend"),
        (Filters(backends=("AWS",)), None, "backend"),
        (Filters(regions=("east",)), None, "region"),
        (Filters(zones=("east-b",)), "zone", "zone"),
        (Filters(zones=()), "zone", "zone"),
        (Filters(instance_types=("g6.xlarge",)), None, "instance-type"),
        (Filters(spot_policy="on-demand", max_price=1.0), "price", None),
        (Filters(spot_policy="auto", max_price=2.0), None, None),
        (Filters(spot_policy="spot"), "spot", "spot"),
        (Filters(reservations=("cr-1",)), "reservation", "reservation"),
    ],
)
def test_filters(filters, in_a_cloud, on_our_own):
    assert kind(filters_mismatch(filters, **CLOUD, spot=False, reservation=None)) == in_a_cloud
    assert kind(filters_mismatch(filters, **OWN, spot=False, reservation=None)) == on_our_own


def test_zones_that_are_not_known_yet_are_any():
    offline = {**CLOUD, "zones": None, "spot": False, "reservation": None}
    assert filters_mismatch(Filters(zones=("east-b",)), **offline) is None
    assert kind(filters_mismatch(Filters(zones=()), **offline)) == "zone"


def test_wrong_gpus_are_counted_together_and_the_commonest_are_named():
    names = ["T4", "L4", "L4", "A10G", "V100", "P100", "K80"]
    counts = Counter(shape_mismatch(Requirements(gpu_names=("H100",)), shape(1, name)) for name in names)
    tally = "7 offers: 7 have the wrong GPU (L4, A10G, K80, P100 and 2 more)"
    assert describe_tally(7, "offer", counts) == tally


def test_a_tally_is_in_order_of_count_and_agrees_in_number():
    counts = Counter({Mismatch("a", "are spot"): 1, Mismatch("b", "have no GPU", "try this"): 3})
    assert describe_tally(4, "offer", counts) == "4 offers: 3 have no GPU, 1 is spot (try this)"
    assert describe_tally(1, "hosts", {Mismatch("c", "cost too much"): 1}) == "1 host: 1 costs too much"
    assert describe_tally(0, "offer", {}) == "no offers"
