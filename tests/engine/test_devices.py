"""Stacks on hosts whose GPUs differ, are cut into slices, fail, or are used by others."""

import os
from dataclasses import replace

from gpufleet.model.tasks import HealthCheck
from tests.engine.stories import alive, sleeper, starts, variables
from tests.rigs.gpus import FakeGpus
from tests.rigs.paper_stack import cloud_fleet, job
from tests.rigs.sshd import SshHost

A100 = ("NVIDIA A100-SXM4-80GB", 81920)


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


def test_a_cloud_node_that_its_script_has_cut_runs_jobs_on_its_slices(stack):
    def cut(machine):
        shim = stack.cloud.shims[machine.ref.id]
        (whole,) = shim.shape.gpus
        slices = (replace(whole, memory_mib=10240, index=1000 + n, slice_of=0) for n in range(2))
        shim.shape = replace(shim.shape, gpus=tuple(slices))

    stack.cloud.on_purchase = cut
    jobs = {name: job(1) for name in "ab"}
    stack.config |= {"fleets": {"pool": cloud_fleet(1, blocks="auto")}, "jobs": jobs}
    stack.up()
    assert stack.statuses == {"a": "running", "b": "running"} and stack.purchases == 1
    assert stack.preview().steps == {}
