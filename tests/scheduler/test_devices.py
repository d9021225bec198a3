"""Hosts whose GPUs differ, are sliced or can't be used, and GPUs' names."""

from dataclasses import replace

import pytest

from gpufleet.model.hardware import Gpu, HostFacts, Shape
from gpufleet.model.placement import Host, UsedShare
from gpufleet.model.tasks import Share
from gpufleet.scheduler.blocks import block_count
from gpufleet.scheduler.gpu_names import is_named, near_name_hint
from tests.scheduler.build import GB, plan, shape, written

DISPLAY, A100 = Gpu("nvidia", "T400", 4 * GB), Gpu("nvidia", "A100", 80 * GB)
SLICE = Gpu("nvidia", "A100", 10 * GB, slice_of=0)
MODES = [1, 2, "auto", "flexible"]


def node(blocks, *gpus, unusable=(), name="h", **fields):
    hardware = Shape(28, 256 * GB, tuple(replace(gpu, index=n) for n, gpu in enumerate(gpus)))
    held = [UsedShare("a failed GPU", Share((), unusable, (), 0, unusable=True))] if unusable else []
    count = block_count(hardware, blocks)
    return Host(name, "lab", hardware, count, held=tuple(held), flexible=blocks == "flexible", **fields)


def gpus_of(host, *wanted):
    """Returns the GPUs that each of the jobs gets, or why it gets none."""
    solution = plan([written(f"j{n}", gpu=gpu) for n, gpu in enumerate(wanted)], [host])
    found = {name: ranks[0].share.gpus for name, ranks in solution.placements.items()} | solution.unplaced
    return [found[f"j{n}"] for n in range(len(wanted))]


@pytest.mark.parametrize("blocks", MODES)
@pytest.mark.parametrize("wanted", ["A100:1", "A100", "40GB.."])
def test_a_display_card_keeps_no_job_from_the_gpu_beside_it(blocks, wanted):
    assert gpus_of(node(blocks, DISPLAY, A100), wanted) == [(1,)]


@pytest.mark.parametrize("blocks", ["auto", "flexible"])
def test_each_job_gets_a_gpu_that_suits_it_and_the_rest_wait(blocks):
    assert gpus_of(node(blocks, A100, DISPLAY), 1, "A100:1") == [(1,), (0,)]
    first, second = gpus_of(node(blocks, A100, DISPLAY), "A100:1", "A100:1")
    assert (first, second.status, second.reason) == ((0,), "pending", "1 host: 1 is held by `j0`")


@pytest.mark.parametrize("blocks", MODES)
def test_a_job_that_names_no_gpu_gets_the_largest(blocks):
    assert 1 in gpus_of(node(blocks, DISPLAY, A100), "1..")[0]


@pytest.mark.parametrize("blocks", MODES)
def test_only_the_gpus_that_suit_count(blocks):
    (why,) = gpus_of(node(blocks, DISPLAY, A100), "A100:2")
    assert (why.status, why.reason) == ("unschedulable", "1 host: 1 has too few GPUs")
    assert "wrong GPU (A100)" in gpus_of(node(blocks, DISPLAY, A100), "H100")[0].reason
    (enough,) = gpus_of(node(blocks, DISPLAY, A100, DISPLAY, A100), {"total_memory": "160GB.."})
    assert {1, 3} <= set(enough)


@pytest.mark.parametrize("blocks", MODES)
def test_a_jobs_gpus_are_of_one_vendor_and_an_integrated_one_leaves_equal_blocks_as_they_were(blocks):
    host = node(blocks, A100, A100, Gpu("amd", "Radeon", 512))
    assert host.blocks == {"auto": 2, "flexible": 3}.get(blocks, blocks)
    assert gpus_of(host, 2) == [(0, 1)]
    assert gpus_of(host, "amd") == [(2,)]
    assert gpus_of(host, 3)[0].status == "unschedulable"


@pytest.mark.parametrize("blocks", [1, 7, "auto", "flexible"])
def test_a_job_gets_one_slice_at_most(blocks):
    host = node(blocks, *[SLICE] * 7)
    placed = [gpus for gpus in gpus_of(host, *["10GB:1.."] * 8) if isinstance(gpus, tuple)]
    assert sorted(placed) == [(n,) for n in range(host.blocks)]
    assert "too little GPU memory in a MIG slice" in gpus_of(host, "80GB:1")[0].reason
    assert "only MIG slices" in gpus_of(host, 2)[0].reason
    assert gpus_of(host, {"total_memory": "20GB.."})[0].status == "unschedulable"


@pytest.mark.parametrize("blocks", MODES)
def test_several_gpus_or_nodes_are_never_slices(blocks):
    assert gpus_of(node(blocks, SLICE, SLICE, A100, A100), "2..") == [(2, 3)]
    hosts = [node(blocks, SLICE, SLICE, name=name, cluster=True) for name in "ab"]
    assert "only MIG slices" in plan([replace(written("j", gpu=1), nodes=2)], hosts).unplaced["j"].reason


def test_a_failed_gpu_takes_only_itself_out_of_a_block_of_several():
    assert gpus_of(node(1, *[A100] * 4, unusable=(2,)), "3..") == [(0, 1, 3)]
    (why,) = gpus_of(node(1, *[A100] * 4, unusable=(2,)), 4)
    assert (why.status, why.reason) == ("pending", "1 host: 1 is held by `a failed GPU`")
    assert gpus_of(node(2, *[A100] * 4, unusable=(2,)), "1..", 2) == [(3,), (0, 1)]


def test_ranks_do_not_differ_by_a_failed_gpu():
    hosts = [node(1, A100, A100, name=n, cluster=True, unusable=(0,) * (n == "a")) for n in "abc"]
    ranks = plan([replace(written("j", gpu="1.."), nodes=2)], hosts).placements["j"]
    assert [rank.node for rank in ranks] == ["b", "c"]


def test_a_job_with_an_image_needs_its_disk_where_the_runtime_has_its_store():
    def placed(home_gb, store_gb):
        hardware = shape(1, disk_gb=home_gb)
        host = Host("h", "lab", hardware, 1, HostFacts(hardware, (), (), "docker", store_gb))
        jobs = [
            replace(written(name, disk="3GB.."), container=name == "image") for name in ("image", "plain")
        ]
        return [job.name for job in jobs if plan([job], [host]).placements]

    assert (placed(1, 500), placed(500, 1), placed(500, None)) == (["image"], ["plain"], ["image", "plain"])


@pytest.mark.parametrize(
    ("wanted", "found", "verdict"),
    [
        ("p150b", "p150", "same"),
        ("P150", "p150a", "same"),
        ("ttgalaxywh", "tt-galaxy-wh", "same"),
        ("H100", "H100NVL", "near"),
        ("H100-SXM", "H100", "near"),
        ("L40", "L40S", "near"),
        ("RTX 4090", "RTX4090", "near"),
        ("p150a", "p150b", "other"),
        ("A10", "A100", "other"),
        ("L4", "L40S", "other"),
        ("H200", "H100", "other"),
    ],
)
def test_names(wanted, found, verdict):
    assert is_named(found, (wanted,)) == (verdict == "same")
    assert bool(near_name_hint(found, (wanted,))) == (verdict == "near")


def test_the_reason_names_a_variant_that_the_hosts_have():
    (why,) = gpus_of(node(1, replace(A100, name="H100NVL")), "H100")
    assert why.reason.endswith("(`H100` leaves out `H100NVL`: write `H100,H100NVL` to allow it)")
