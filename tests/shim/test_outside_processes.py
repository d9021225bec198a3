"""Other people's processes keep jobs off a GPU."""

import getpass
import os
import time

import pytest

from gpufleet.model.gpu_use import OutsideProcess
from gpufleet.shim import claims, fitness, health, inventory, outside
from gpufleet.shim import process_parsers as lists
from tests.rigs.gpus import FakeGpus
from tests.shim.devices import NO_PID, add_task, outsiders
from tests.shim.hosts import HOLDER, array, queue, task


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
