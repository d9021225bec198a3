"""Each GPU is judged by itself: what it is, whether it has failed, and who else uses it."""

import getpass
import json
import os
import subprocess
import time

import pytest

from gpufleet.model.checks import HostCheckup
from gpufleet.model.codec import decode
from gpufleet.model.desired import DesiredState, Job
from gpufleet.model.gpu_labels import format_gpus
from gpufleet.model.gpu_use import OutsideProcess
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.nodes import Node
from gpufleet.model.requirements import Requirements, Span
from gpufleet.planning.nodes.status import gpu_shortfall
from gpufleet.shim import claims, devices, fitness, gpu_parsers, health, inventory, kernel, outside
from gpufleet.shim import process_parsers as lists
from gpufleet.shim.checkup import checkup
from gpufleet.shim.errors import JobError, Refusal
from gpufleet.shim.folder import Folder, load, save
from gpufleet.shim.tasks import Task
from gpufleet.spec.device_variables import device_warnings
from gpufleet.views.checks.hosts import Visit, host_checks
from tests.rigs.gpus import FakeGpus
from tests.shim.hosts import HOLDER, array, queue, task

A100 = ("NVIDIA A100-SXM4-80GB", 81920)
NO_PID = 1 << 23  # above the kernel's highest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A shim's folder, which is also all of PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = Folder(tmp_path)
    save(folder.settings, {"format": 1, "service": "detached"})
    return folder


def checked(folder):
    health.check(folder)
    return load(folder.health)[-1]


def listed(folder, *keys):
    health.check(folder)
    return [tuple(gpu.get(key) for key in keys) for gpu in inventory.last_seen(folder).gpus]


def job_on(folder, *indices, image=None, **env):
    """Returns the definition of a task that is made now."""
    health.check(folder)
    gpus = inventory.last_seen(folder).gpus
    held = [gpu for gpu in gpus if gpu["index"] in indices]
    program = {"image": image, "privileged": False, "env": env}
    return {"gpus": held, "program": program}


def seen_by(folder, definition):
    return devices.visibility(devices.as_of_now(folder, definition))


def outsiders(folder, spare_ended=True):
    found = outside.find(folder, inventory.take(folder).gpus, spare_ended)
    return [(each["gpu"], each["pid"]) for each in found]


def add_task(folder, gpu, records=(), **status):
    made = Task(folder, f"on-{gpu}")
    made.path.mkdir(parents=True)
    save(made.spec_file, {"share": {"gpus": [gpu]}, "gpus": records})
    made.update(**status)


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
    ("fault", "failed"),
    [
        (lambda gpus: gpus.ecc_error(1), [1]),
        (lambda gpus: gpus.remap(1, failed=True), [1]),
        (lambda gpus: gpus.xid(79, 2), [1200, 1201]),
        (lambda gpus: gpus.lose_gpu(0), [0]),
        (lambda gpus: gpus.fall_off(1), [1]),
        (lambda gpus: gpus.fall_off(2), [1200, 1201]),
        (lambda gpus: gpus.dcgm("Failure", 1, "Memory"), [1]),
        (lambda gpus: gpus.dcgm("Failure", 1, "NVLINK"), None),
        (lambda gpus: gpus.dcgm("Failure"), None),
        (lambda gpus: (gpus.lose_gpu(0), gpus.dcgm("Failure", 1)), None),
        (lambda gpus: (gpus.ecc_error(1), gpus.xid(74, 1)), None),
        (lambda gpus: gpus.fail("Unable to determine the device handle for GPU 0000:0B:00.0"), None),
    ],
)
def test_a_fault_takes_out_its_own_gpu_or_else_the_host(folder, fault, failed):
    gpus = FakeGpus(folder.path, 3)
    gpus.mig(2, ["3g.40gb"] * 2)
    before = listed(folder, "index", "uuid")
    fault(gpus)
    assert fitness.closed_gpus(folder) == set(failed or (0, 1, 1200, 1201))
    state = load(folder.health)[-1]
    assert (state["level"], state.get("failed_gpus")) == ("failure", failed)
    assert health.has_failed(folder) == (failed is None)
    assert [(gpu["index"], gpu["uuid"]) for gpu in inventory.take(folder).gpus] == before
    gpus.heal()
    assert fitness.closed_gpus(folder) == set()


def test_dcgms_incident_that_is_of_no_gpus_own_system_fails_the_host(folder):
    FakeGpus(folder.path, 2)
    text = """\
| Overall Health            | Failure                        |
| GPU                       |                                |
| -> 0                      | Failure                        |
|    -> Errors              |                                |
|       -> Memory system    | Failure                        |
|       -> Driver           | Failure                        |
| GPU_I                     |                                |
| -> 1                      | Failure                        |
|    -> Errors              |                                |
|       -> SM system        | Failure                        |
"""
    assert [each.card for each in health.parse_dcgm(text, inventory.take(folder).cards)] == [0, None, None]


@pytest.mark.slow
@pytest.mark.parametrize(("status", "failed"), [(0, [1]), (999, None)])
def test_a_lost_gpu_fails_the_host_where_it_keeps_cuda_from_starting(tmp_path, monkeypatch, status, failed):
    source = f"int cuInit(unsigned flags) {{ return {status}; }}"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    for name in ("PATH", "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    folder, gpus = Folder(tmp_path), FakeGpus(tmp_path, 3)
    save(folder.settings, {"format": 1, "service": "detached"})
    assert checked(folder)["level"] == "healthy"
    gpus.fall_off(1)
    assert checked(folder).get("failed_gpus") == failed and health.has_failed(folder) == (failed is None)


def test_a_gpu_that_was_dead_before_the_shim_came_is_a_warning(folder):
    FakeGpus(folder.path, 3).fall_off(1)
    assert listed(folder, "index") == [(0,), (2,)]
    assert checked(folder)["level"] == "warning"


def test_a_loss_fails_the_host_where_nothing_tells_which_gpu_it_was(folder):
    gpus = FakeGpus(folder.path, 2, "intel", plain=True)
    health.check(folder)
    gpus.lose_gpu(0)
    assert checked(folder)["reason"] == "1 of 2 GPUs are visible" and health.has_failed(folder)


@pytest.mark.parametrize("fault", [FakeGpus.lose_gpu, FakeGpus.fall_off])
def test_no_job_lands_on_another_gpu_when_one_vanishes(folder, fault):
    gpus = FakeGpus(folder.path, 3)
    on_first, on_second = job_on(folder, 0), job_on(folder, 1)
    assert seen_by(folder, on_second)["CUDA_VISIBLE_DEVICES"] == "1"
    fault(gpus, 0)  # and no check has noticed yet
    assert seen_by(folder, on_second)["CUDA_VISIBLE_DEVICES"] == gpus.uuids[1]
    assert seen_by(folder, on_first)["CUDA_VISIBLE_DEVICES"] == gpus.uuids[0]
    health.check(folder)
    with pytest.raises(JobError, match="its GPU 0 is no longer visible"):
        seen_by(folder, on_first)


def test_a_task_gets_the_gpu_that_has_taken_its_place_in_a_new_boot(folder, monkeypatch):
    FakeGpus(folder.path, 2)
    job = job_on(folder, 1)
    others = FakeGpus(folder.path, 2, machine="another")
    monkeypatch.setattr(kernel, "boot_id", lambda: "a later boot")
    assert seen_by(folder, job)["NVIDIA_VISIBLE_DEVICES"] == others.uuids[1]


def test_a_task_never_gets_anothers_gpu_once_a_card_is_taken_out(folder, monkeypatch):
    gpus = FakeGpus(folder.path, 3)
    on_first, on_second = job_on(folder, 0), job_on(folder, 1)
    add_task(folder, 1, on_second["gpus"], state="starting")
    gpus.lose_gpu(0)
    monkeypatch.setattr(kernel, "boot_id", lambda: "a later boot")
    assert seen_by(folder, on_second)["CUDA_VISIBLE_DEVICES"] == "0"
    with pytest.raises(JobError, match="its GPU 0 is no longer visible"):
        seen_by(folder, on_first)


@pytest.mark.parametrize(
    ("processes", "blocks"),
    [
        ([(4078, "python")], True),
        ([(4077, "python")], False),
        ([(3000, "python"), (3000, "[Not Found]")], True),
        ([(None, "python")], False),
        ([(9000, "/usr/libexec/gnome-remote-desktop-daemon")], False),
    ],
)
def test_outside_processes_keep_a_gpu_once_they_hold_a_twentieth(folder, processes, blocks):
    gpus = FakeGpus(folder.path, 2)
    gpus.use(0, 100, 80000)
    gpus.start_process(0, 7, 80000, "game", kind="G")
    health.check(folder)
    for number, (memory, name) in enumerate(processes):
        gpus.start_process(1, NO_PID + number, memory, name)
    assert fitness.closed_gpus(folder) == ({1} if blocks else set())


def test_an_outside_process_keeps_only_its_own_slice(folder):
    gpus = FakeGpus(folder.path, 2)
    gpus.mig(0, [None, "1g.10gb", "1g.10gb"])
    gpus.start_process(0, 11, 600, slice=2)
    gpus.start_process(1, 12, 9000)
    gpus.start_process(1, 13, 9000, kind="G")
    assert outsiders(folder) == [(1001, 11), (1, 12)]


def test_an_outside_process_is_found_on_amd_after_another_gpu_has_vanished(folder):
    gpus = FakeGpus(folder.path, 3, "amd")
    health.check(folder)
    gpus.lose_gpu(0)
    gpus.start_process(2, 11, 100000)
    assert outsiders(folder) == [(2, 11)]


def test_gaudis_table_of_processes():
    text = """\
| Compute Processes:                                               AIP Memory |
|  AIP       PID   Type   Process name                             Usage      |
|   0        N/A   N/A    N/A                                      N/A        |
|   1       4242     C   python3                                 97536MiB
"""
    assert list(lists.gaudi(text)) == [(1, 4242, 97536, "python3")]


def test_no_shims_job_is_taken_for_an_outside_process(folder):
    gpus = FakeGpus(folder.path, 5)
    for index in range(5):
        gpus.start_process(index, os.getpid() if index == 4 else NO_PID, 70000)
    add_task(folder, 0, state="running")
    held = claims.take(inventory.take(folder).gpus[1:2], "another user's")
    add_task(folder, 2, state="done", ended_at=time.time())
    add_task(folder, 3, state="done", ended_at=time.time() - 60)
    add_task(folder, 4, state="done", ended_at=time.time())
    assert [gpu for gpu, _ in outsiders(folder)] == [3, 4]
    assert [gpu for gpu, _ in outsiders(folder, spare_ended=False)] == [2, 3, 4]
    claims.release(held)


def test_a_hung_tool_holds_up_no_start(folder, monkeypatch):
    monkeypatch.setattr(outside, "READ_SECONDS", 0.05)
    gpus = FakeGpus(folder.path, 2)
    gpus.ecc_error(1)
    health.check(folder)
    gpus.hang()
    assert fitness.closed_gpus(folder) == {1}


@pytest.mark.slow
def test_a_host_reports_its_slices_and_outside_processes_and_its_queue_avoids_them(new_host):
    host = new_host()
    gpus = FakeGpus(host.bin, 4)
    (piece,) = gpus.mig(3, ["3g.40gb"])
    host.install(HOLDER)
    gpus.start_process(0, os.getpid(), 70000, "/opt/conda/bin/python --token=a,b")
    gpus.ecc_error(1)
    report = host.observe()
    assert report.outside_processes == (OutsideProcess(0, os.getpid(), 70000, getpass.getuser(), "python"),)
    assert report.has_login and report.health.failed_gpus == (1,)
    assert (report.facts.shape.gpus[3].index, report.facts.shape.gpus[3].slice_of) == (1300, 3)
    show = "echo $CUDA_VISIBLE_DEVICES"
    assert host.output(task("cut", show, gpus=(1300,), env={"CUDA_VISIBLE_DEVICES": "0"})) == f"{piece}\n"
    host.send(queue=queue(array(["a", "b"], show), blocks=3, gpus=True))
    host.await_states(a="done", b="done")
    assert host.log("a") == host.log("b") == f"{gpus.uuids[2]}\n"
    failed = host.finish(task("greedy", show, gpus=(2,), env={"CUDA_VISIBLE_DEVICES": "0,1"}))
    assert failed.state == "failed" and "the job has only GPU 0" in failed.reason


@pytest.mark.parametrize(
    ("vendor", "image", "env", "expected"),
    [
        ("nvidia", None, {"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}),
        ("nvidia", None, {"CUDA_VISIBLE_DEVICES": "1, 0"}, {"CUDA_VISIBLE_DEVICES": "3,1"}),
        ("nvidia", None, {"CUDA_VISIBLE_DEVICES": "-1"}, {"CUDA_VISIBLE_DEVICES": ""}),
        ("nvidia", None, {"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": ""}),
        ("nvidia", None, {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, {"CUDA_VISIBLE_DEVICES": "{1},{3}"}),
        ("nvidia", "cuda", {"CUDA_VISIBLE_DEVICES": "1"}, {"CUDA_VISIBLE_DEVICES": "1"}),
        ("nvidia", "cuda", {"NVIDIA_VISIBLE_DEVICES": "all"}, {"NVIDIA_VISIBLE_DEVICES": "{1},{3}"}),
        ("amd", None, {"ROCR_VISIBLE_DEVICES": "1"}, {"ROCR_VISIBLE_DEVICES": "3"}),
        ("amd", None, {"ROCR_VISIBLE_DEVICES": "1"}, {"HIP_VISIBLE_DEVICES": "0"}),
        ("amd", None, {"CUDA_VISIBLE_DEVICES": "1"}, {"HIP_VISIBLE_DEVICES": "1"}),
        ("intel", None, {"HABANA_VISIBLE_MODULES": "1"}, {"HABANA_VISIBLE_MODULES": "3"}),
        ("tenstorrent", None, {"TT_VISIBLE_DEVICES": "0"}, {"TT_VISIBLE_DEVICES": "1"}),
    ],
)
def test_a_jobs_own_variable_counts_within_its_gpus(folder, vendor, image, env, expected):
    uuids = FakeGpus(folder.path, 4, vendor).uuids
    seen = seen_by(folder, job_on(folder, 1, 3, image=image, **env))
    assert {name: seen[name] for name in expected} == {k: v.format(*uuids) for k, v in expected.items()}


def test_a_gpu_that_the_job_lacks_cannot_be_named(folder):
    gpus = FakeGpus(folder.path, 4)
    own = seen_by(folder, job_on(folder, 1, 3, CUDA_VISIBLE_DEVICES=gpus.uuids[3][:12]))
    assert own["CUDA_VISIBLE_DEVICES"] == "3"
    for held, value, has in [
        ((1, 3), "3", "only GPUs 0 to 1"),
        ((1,), gpus.uuids[0], "only"),
        ((), "0", "no"),
    ]:
        with pytest.raises(JobError, match=f"CUDA_VISIBLE_DEVICES names GPU '{value}'.* the job has {has}"):
            seen_by(folder, job_on(folder, *held, CUDA_VISIBLE_DEVICES=value))


@pytest.mark.parametrize(
    ("command", "warns"),
    [
        ("CUDA_VISIBLE_DEVICES=0 python train.py", True),
        ('export ROCR_VISIBLE_DEVICES="0,1"', True),
        ("for i in 0 1; do CUDA_VISIBLE_DEVICES=$i python a.py & done", True),
        ("CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*} python a.py", False),
        ("CUDA_VISIBLE_DEVICES= python prep.py", False),
        ("HIP_VISIBLE_DEVICES=0 python a.py", False),
    ],
)
def test_a_command_that_picks_the_hosts_gpus_is_warned_of(command, warns):
    assert [each.key for each in device_warnings(["true", command])] == ["commands[1]"] * warns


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


@pytest.mark.parametrize(
    ("change", "outcome", "words"),
    [
        (lambda gpus: gpus.ecc_error(1), "failed", "GPU 1 gets no job until then"),
        (lambda gpus: gpus.fail(), "failed", "The host gets no job until then"),
        (lambda gpus: gpus.mig(1, ["3g.40gb"] * 2), "passed", "1xH100, 2xH100 slice"),
        (lambda gpus: [gpus.mig(index, []) for index in (0, 1)], "failed", "MIG on and no slices"),
        (lambda gpus: gpus.start_process(1, NO_PID, 9000), "passed", "outside processes keep jobs off GPU 1"),
    ],
)
def test_doctor_judges_each_gpu(folder, change, outcome, words):
    change(FakeGpus(folder.path, 2))
    visit = Visit(Node("lab-0", "lab"), [], decode(json.dumps(checkup(folder)), HostCheckup))
    checks = host_checks([visit], DesiredState(jobs=(Job("train", Requirements(gpu_count=Span(1))),)))
    (check,) = (check for check in checks if check.topic == "gpu")
    assert check.outcome == outcome and words in f"{check.detail} {check.fix}"
