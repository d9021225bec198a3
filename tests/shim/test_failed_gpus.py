"""A fault takes out its own GPU, or else the host."""

import json
import subprocess

import pytest

from gpufleet.model.checks import HostCheckup
from gpufleet.model.codec import decode
from gpufleet.model.desired import DesiredState, Job
from gpufleet.model.nodes import Node
from gpufleet.model.requirements import Requirements, Span
from gpufleet.shim import fitness, health, inventory, kernel
from gpufleet.shim.checkup import checkup
from gpufleet.shim.errors import JobError
from gpufleet.shim.folder import Folder, load, save
from gpufleet.views.checks.hosts import Visit, host_checks
from tests.rigs.gpus import FakeGpus
from tests.shim.devices import NO_PID, add_task, checked, job_on, listed, seen_by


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
