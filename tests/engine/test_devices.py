"""Stacks on hosts whose GPUs differ, are cut into slices, fail, or are used by others."""

import os
from dataclasses import replace

import pytest

from gpufleet.model.gpu_use import OutsideProcess
from gpufleet.model.tasks import HealthCheck
from tests.engine.stories import alive, sleeper, starts, variables
from tests.rigs.gpus import FakeGpus
from tests.rigs.paper_stack import HOUR, cloud_fleet, job, ssh_fleet
from tests.rigs.sshd import SshHost

A100 = ("NVIDIA A100-SXM4-80GB", 81920)
ONLY_DEPLOYMENT = pytest.mark.parametrize("mode", ["Deployment"])  # no other buys for jobs


def test_each_job_gets_a_device_that_suits_it_and_is_free(project, tmp_path, enter):
    host = enter(SshHost(tmp_path / "host"))
    gpus = FakeGpus(host.bin, models=[("NVIDIA T400 4GB", 4096), A100, A100])
    taken, free = gpus.mig(2, ["1g.10gb"] * 2)
    gpus.start_process(1, os.getpid(), 70000)
    gpus.start_process(2, os.getpid(), 9000, slice=0)
    jobs = {
        "whole": sleeper(tmp_path, "whole", gpu="A100:80GB:1"),
        "cut": sleeper(tmp_path, "cut", gpu="A100:10GB:1", env={"CUDA_VISIBLE_DEVICES": "0"}),
    }
    for each in jobs.values():
        each["resources"] = {"gpu": each["resources"]["gpu"]}
    fleets = {"lab": {"blocks": "flexible", "ssh_config": {"hosts": [host.config()]}}}
    project.config.update(fleets=fleets, jobs=jobs)
    project.up()
    assert variables(tmp_path, "cut")["CUDA_VISIBLE_DEVICES"] == free != taken
    assert project.jobs["whole"]["status"] == "pending"
    assert "outside" in project.jobs["whole"]["reason"]

    gpus.end_processes()
    assert variables(tmp_path, "whole")["CUDA_VISIBLE_DEVICES"] == gpus.uuids[1], "with no deploy"
    gpus.lose_gpu(0)
    assert "lab-0 gives no new jobs to GPU 0" in project.up().text
    assert all(alive(pid) for name in jobs for pid in starts(tmp_path, name))


def test_a_new_cloud_node_with_one_failed_gpu_gets_no_job_and_is_released(stack):
    def spoil(machine):
        failure = HealthCheck("failure", "GPU 1 has uncorrected ECC errors", stack.clock.now(), (1,))
        stack.cloud.shims[machine.ref.id].health = failure

    stack.cloud.on_purchase = spoil
    stack.config |= {"fleets": {"pool": cloud_fleet(1, "L4:4", blocks="auto")}, "jobs": {"train": job(1)}}
    assert "pool-0 is released: unhealthy when new: GPU 1" in stack.up(fails=True).text
    assert stack.machines("pool") == []


def cut(shim):
    (whole,) = shim.shape.gpus
    slices = (replace(whole, memory_mib=10240, index=1000 + n, slice_of=0) for n in range(2))
    shim.shape = replace(shim.shape, gpus=tuple(slices))


def test_a_cloud_node_that_its_script_has_cut_runs_jobs_on_its_slices(stack):
    stack.cloud.on_purchase = lambda machine: cut(stack.cloud.shims[machine.ref.id])
    jobs = {name: job(1) for name in "ab"}
    stack.config |= {"fleets": {"pool": cloud_fleet(1, blocks="auto")}, "jobs": jobs}
    stack.up()
    assert stack.statuses == {"a": "running", "b": "running"} and stack.purchases == 1
    assert stack.preview().steps == {}


@ONLY_DEPLOYMENT
def test_a_fleet_buys_one_node_if_its_script_leaves_a_process_on_the_gpu(stack):
    def hold(machine):
        shim = stack.cloud.shims[machine.ref.id]
        shim.outside_processes = (OutsideProcess(0, 99, 20000, "root"),)

    stack.cloud.on_purchase = hold
    stack.config |= {"fleets": {"pool": cloud_fleet("0..5")}, "jobs": {"train": job(1)}}
    stack.up()
    for _ in range(2):
        assert "came up with outside processes" in stack.up().text
    assert stack.purchases == 1 and stack.statuses == {"train": "pending"}

    stack.machines("pool")[0].outside_processes = ()
    stack.cloud.on_purchase = lambda machine: None
    stack.config["jobs"]["next"] = job(1)
    stack.up()
    assert stack.purchases == 2 and set(stack.statuses.values()) == {"running"}


@ONLY_DEPLOYMENT
def test_a_fleet_whose_script_cuts_its_gpus_stops_buying_for_a_job_that_needs_a_whole_one(stack):
    stack.cloud.on_purchase = lambda machine: cut(stack.cloud.shims[machine.ref.id])
    stack.config |= {"fleets": {"pool": cloud_fleet("0..5")}, "jobs": {"train": job("20GB..:1")}}
    stack.up()
    assert "Fleet pool buys no node for jobs" in stack.up().text
    assert stack.preview().steps == {}
    stack.pass_time(2 * HOUR)
    for _ in range(2):  # it remembers once the idle node has gone
        assert "MIG slices" in stack.up(fails=True).text.partition("error: jobs.train")[2]
    assert stack.purchases == 1 and stack.machines("pool") == []

    stack.cloud.on_purchase = lambda machine: None
    stack.config["fleets"]["pool"]["startup_script"] = "true"
    stack.up()
    assert stack.statuses == {"train": "running"}


@ONLY_DEPLOYMENT
def test_a_cut_fleet_grows_again_once_the_job_asks_for_a_slice(stack):
    stack.cloud.on_purchase = lambda machine: cut(stack.cloud.shims[machine.ref.id])
    stack.config |= {"fleets": {"pool": cloud_fleet("0..5")}, "jobs": {"a": job("20GB..:1")}}
    stack.up()
    stack.up()
    stack.config["jobs"] = {name: job(1) for name in "abc"}
    stack.up()
    assert set(stack.statuses.values()) == {"running"} and stack.purchases == 3


@pytest.mark.parametrize("blocks", [1, "auto", "flexible"])
def test_a_multi_node_job_avoids_a_host_with_one_failed_gpu(stack, blocks):
    hosts = [stack.add_own_host() for _ in range(3)]
    hosts[0].health = HealthCheck("failure", "GPU 3 has uncorrected ECC errors", stack.clock.now(), (3,))
    jobs = {"wide": job(nodes=2, priority=2), "waits": job(nodes=3), "small": job(priority=1)}
    stack.config |= {
        "fleets": {"lab": ssh_fleet(*hosts, blocks=blocks) | {"placement": "cluster"}},
        "jobs": jobs,
    }
    stack.up()
    assert stack.statuses == {"wide": "running", "waits": "pending", "small": "running"}
    assert [task.job for task in hosts[0].tasks.values() if task.active] == ["small"]

    stack.finish("wide")
    stack.finish("small")
    stack.up()
    assert stack.statuses["waits"] == "pending" and "GPU 3" in stack.jobs["waits"]["reason"]
    hosts[0].health = HealthCheck()
    stack.up()
    assert stack.statuses["waits"] == "running"


def test_equal_blocks_stay_usable_when_a_gpu_is_cut(stack):
    host = stack.add_own_host(2)
    stack.config |= {"fleets": {"lab": ssh_fleet(host, blocks=2)}, "jobs": {"a": job(1)}}
    stack.up()
    whole, other = host.shape.gpus
    slices = (
        replace(other, memory_mib=size, index=1100 + n, slice_of=1) for n, size in enumerate((5120, 10240))
    )
    host.shape = replace(host.shape, gpus=(whole, *slices))
    stack.config["jobs"]["b"] = job("10GB:1")
    stack.up()
    assert stack.statuses == {"a": "running", "b": "running"} and len(stack.hosts.history) == 2


@pytest.mark.parametrize("blocks", [2, "flexible"])
def test_a_job_that_holds_a_cut_gpu_whole_keeps_its_slices(stack, blocks):
    """The first release knew no slices, so its jobs are like that after an upgrade."""
    host = stack.add_own_host(1)
    small = {"commands": ["train"], "resources": {"gpu": 1, "cpu": "1..", "memory": "1GB.."}}
    stack.config |= {"fleets": {"lab": ssh_fleet(host, blocks="flexible")}, "jobs": {"old": small}}
    stack.up()
    cut(host)
    stack.config["fleets"]["lab"]["blocks"] = blocks
    stack.config["jobs"]["new"] = small
    assert "1 is held by `old`" in stack.preview().text
    stack.finish("old")
    stack.up()
    assert stack.statuses == {"old": "done", "new": "running"} and len(stack.hosts.history) == 2
