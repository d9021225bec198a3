"""Each GPU is listed by itself, under the name that users write: mixed hosts and MIG slices."""

import json

import pytest

from gpufleet.model.gpu_labels import format_gpus
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.planning.nodes.status import gpu_shortfall
from gpufleet.shim import claims, devices, fitness, gpu_parsers, health, inventory
from gpufleet.shim.errors import Refusal
from gpufleet.shim.folder import load
from tests.rigs.gpus import FakeGpus
from tests.shim.devices import A100, checked, job_on, listed, seen_by


def test_different_gpus_and_vendors_are_listed_one_by_one(folder):
    FakeGpus(folder.path, models=[("NVIDIA T400 4GB", 4096), A100])
    FakeGpus(folder.path, 1, "amd", "AMD Radeon Graphics", 512)
    expected = [(0, "T400", 4096), (1, "A100", 81920), (100, "Radeon", 512)]
    assert listed(folder, "index", "name", "memory_mib") == expected
    on_nvidia, on_amd = seen_by(folder, job_on(folder, 1)), seen_by(folder, job_on(folder, 100))
    assert (on_nvidia["CUDA_VISIBLE_DEVICES"], on_nvidia["ROCR_VISIBLE_DEVICES"]) == ("1", "")
    assert (on_amd["CUDA_VISIBLE_DEVICES"], on_amd["ROCR_VISIBLE_DEVICES"]) == ("", "0")


def test_a_second_vendors_broken_tool_takes_out_only_its_own_gpus(folder):
    FakeGpus(folder.path, 2)
    amd = FakeGpus(folder.path, 1, "amd")
    health.check(folder)
    amd.fail("ERROR: no permission")
    assert checked(folder)["failed_gpus"] == [100]


def test_a_vendor_that_appears_later_renumbers_nothing(folder):
    FakeGpus(folder.path, 1, "amd")
    health.check(folder)
    FakeGpus(folder.path, 2)
    assert listed(folder, "index", "vendor") == [(0, "amd"), (100, "nvidia"), (101, "nvidia")]
    assert seen_by(folder, job_on(folder, 101))["CUDA_VISIBLE_DEVICES"] == "1"


def test_slices_take_their_gpus_place_and_keep_their_indices(folder):
    gpus = FakeGpus(folder.path, models=[A100] * 2, islands=2)
    health.check(folder)
    a, b, c = gpus.mig(1, ["1g.10gb", "1g.10gb+me", "1c.2g.20gb"])
    whole, keys = (0, gpus.uuids[0], 81920, None, 0), ("index", "uuid", "memory_mib", "slice_of", "numa_node")
    slices = [(1100, a, 10240, 1, 1), (1101, b, 10240, 1, 1), (1102, c, 10240, 1, 1)]
    assert listed(folder, *keys) == [whole, *slices]
    gpus.mig(1, [None, "1g.10gb+me", "1c.2g.20gb"])
    assert listed(folder, *keys) == [whole, *slices[1:]]
    gpus.mig(1, None)
    assert listed(folder, "index") == [(0,), (1,)]
    assert [entry["level"] for entry in load(folder.health)] == ["healthy"]


def test_mig_with_no_slices_takes_no_job_and_keeps_its_block(folder):
    FakeGpus(folder.path, 2).mig(0, [])
    assert listed(folder, "index") == [(0,), (1,)]
    assert fitness.closed_gpus(folder) == {0}
    assert "GPU 0 has MIG on and no slices" in checked(folder)["reason"]


def test_a_first_releases_task_starts_again_on_the_cut_gpu_that_it_holds_whole(folder):
    gpus = FakeGpus(folder.path, 2)
    job = job_on(folder, 0)
    gpus.mig(0, ["3g.40gb"] * 2)
    health.check(folder)
    assert seen_by(folder, job)["CUDA_VISIBLE_DEVICES"] == gpus.uuids[0]


def test_a_job_gets_its_slice_by_uuid(folder):
    gpus = FakeGpus(folder.path, 2)
    _, name = gpus.mig(0, ["3g.40gb"] * 2)
    job = job_on(folder, 1001)
    assert seen_by(folder, job)["CUDA_VISIBLE_DEVICES"] == name
    assert devices.container_options(job["gpus"], "docker")[0] == f'--gpus="device={name}"'
    assert devices.container_options(job["gpus"], "podman")[0] == f"--device=nvidia.com/gpu={name}"
    assert seen_by(folder, job_on(folder, 1))["CUDA_VISIBLE_DEVICES"] == gpus.uuids[1]


@pytest.mark.parametrize("is_on_bus", [False, True])
def test_a_claim_on_a_whole_gpu_keeps_its_slices(folder, monkeypatch, is_on_bus):
    monkeypatch.setattr(claims, "_is_on_bus", lambda gpu: is_on_bus)
    FakeGpus(folder.path, 1).mig(0, ["3g.40gb"] * 2)
    found = inventory.take(folder)
    held = claims.take(found.gpus[:1], "one") + claims.take(found.gpus[1:], "other")
    claims.release(held)
    held = claims.take(found.cards, "one")  # as the same stack's job from before an upgrade
    assert {claim.gpu for claim in claims.claimed(found.gpus, ["one"])} == {1000, 1001}
    with pytest.raises(Refusal, match=r"GPU 0\.1 is held"):
        claims.take(found.gpus[1:], "one")
    claims.release(held)


def test_a_cloud_node_that_was_cut_into_slices_has_what_was_promised():
    promised = Shape(8, 1, (Gpu("nvidia", "A100", 81920), Gpu("nvidia", "A100", 81920, 1)))
    slices = tuple(Gpu("nvidia", "A100", 10240, 1000 + n, slice_of=0) for n in range(7))
    assert gpu_shortfall(promised, Shape(8, 1, (*slices, promised.gpus[1]))) is None
    assert gpu_shortfall(promised, Shape(8, 1, slices)) == "it has 1 GPUs, and its offer promised 2"


def test_indices_in_words():
    assert format_gpus([1203, 100, 0, 1], [Gpu("amd", "Radeon", 512, 100)]) == "0-1,amd0,2.3"


@pytest.mark.parametrize(
    ("board", "name", "gib"),
    [
        ("p150b", "p150", 32),
        ("p300c", "p300", 32),
        ("p100a", "p100a", 28),
        ("n150 L", "n150", 12),
        ("tt-galaxy-wh L", "tt-galaxy-wh", 12),
        ("tt-galaxy-bh", "tt-galaxy-bh", 32),
        ("ubb_blackhole", "tt-galaxy-bh", 32),
    ],
)
def test_tenstorrents_boards(board, name, gib):
    chip = {"board_info": {"board_type": board, "board_id": "1", "bus_id": "0000:31:00.0"}}
    (gpu,) = gpu_parsers.tenstorrent(json.dumps({"device_info": [chip]}))
    assert (gpu["name"], gpu["memory_mib"]) == (name, gib << 10)


@pytest.mark.parametrize(
    ("product", "device", "target", "mib", "name"),
    [
        ("AMD Radeon Graphics", "0x74b5", "gfx942", 196288, "MI300X"),
        ("AMD Radeon Graphics", None, "gfx942", 196592, "MI300X"),
        ("AMD Radeon Graphics", None, None, 196592, "MI300X"),
        ("Aldebaran/MI200 [Instinct MI210]", None, "gfx90a", 65520, "MI210"),
        ("0x75a3", "0x75a3", "gfx950", 294896, "MI355X"),
        ("AMD Instinct Mi325X VF", None, None, 261824, "MI325X"),
        ("AMD Radeon Graphics", "0x164e", "gfx1036", 512, "gfx1036"),
        ("AMD Radeon RX 7900 XTX", "0x744c", "gfx1100", 24560, "RX7900XTX"),
    ],
)
def test_amds_names(product, device, target, mib, name):
    asic = {"market_name": product, "device_id": device, "target_graphics_version": target}
    (gpu,) = gpu_parsers.amd(json.dumps([{"gpu": 0, "asic": asic, "vram": {"size": {"value": mib}}}]))
    assert gpu["name"] == name
