"""Stacks with `blocks: flexible`, and queues on hosts whose GPUs are not all usable."""

import pytest

from gpufleet.model.gpu_use import OutsideProcess
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.tasks import HealthCheck
from tests.engine.stories import sleeper, starts
from tests.engine.test_queues import queues, sweep
from tests.rigs.gpus import FakeGpus
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import job, ssh_fleet
from tests.rigs.sshd import SshHost

pytestmark = pytest.mark.slow

PLAIN = {"commands": ["sleep"]}


def deploy(stack, jobs, *hardware, blocks="flexible"):
    """Deploys the jobs on a host for each count of GPUs, CPUs and GB, and returns those hosts."""
    hosts = [stack.add_own_host() for _ in hardware]
    for host, (gpus, cpus, memory_gb) in zip(hosts, hardware, strict=True):
        host.shape = Shape(cpus, memory_gb * 1024, tuple(Gpu("nvidia", "A10", 24576, n) for n in range(gpus)))
    stack.config |= {"fleets": {"lab": ssh_fleet(*hosts, blocks=blocks)}, "jobs": jobs}
    stack.up()
    return hosts


def take_gpu(host, gpu):
    host.outside_processes = (OutsideProcess(gpu, 99, 20000, "bob"),)


def run_dry(*hosts):
    while tasks := [task for host in hosts for task in host.active_tasks()]:
        tasks[0].exit()


@only_a_deployment
@pytest.mark.parametrize("gpus, cpus, memory_gb", [(1, 16, 128), (4, 16, 32), (8, 12, 64), (8, 4, 64)])
def test_the_defaults_keep_no_job_off_a_host(stack, gpus, cpus, memory_gb):
    (host,) = deploy(stack, {"s": sweep(2 * gpus)}, (gpus, cpus, memory_gb))
    stack.config["jobs"]["none"] = job(0)
    stack.up()
    for task in host.active_tasks()[:gpus]:
        task.exit()
    assert sorted(len(task.share.gpus) for task in host.active_tasks()) == [0, *[1] * gpus]
    assert not stack.up().steps


@only_a_deployment
def test_a_sweep_with_no_gpus_leaves_room_for_the_next_job_with_one(stack):
    train = {**PLAIN, "resources": {"gpu": 1, "cpu": 10}, "matrix": {"N": "1..3"}}
    (host,) = deploy(stack, {"prep": {**PLAIN, "matrix": {"N": "1..20"}}, "train": train}, (1, 16, 128))
    for _ in range(3):
        assert sorted(len(task.share.cpus) for task in host.active_tasks()) == [2, 2, 2, 10]
        assert not stack.up().steps
        for task in host.active_tasks():
            task.exit()
    assert len(host.active_tasks()) == 8


@only_a_deployment
def test_jobs_with_gpus_are_spread_whatever_waits_with_none(stack):
    prep = {**PLAIN, "matrix": {"N": "1..40"}, "instances": ["lab-0"]}
    hosts = deploy(stack, {"prep": prep}, (1, 8, 64), (1, 8, 64))
    stack.config["jobs"]["s"] = sweep(6)
    stack.up()
    run_dry(*hosts)
    assert sum(task.shim is hosts[0] for task in stack.hosts.history if task.share.gpus) == 3


def test_changing_between_equal_and_flexible_blocks_restarts_nothing(stack):
    jobs = {"s": job(matrix={"N": "1..10"}), "plain": {**PLAIN, "priority": 1}}
    (host,) = deploy(stack, jobs, (4, 32, 128), blocks="auto")
    for blocks in ("flexible", 2, "flexible"):
        running = host.active_tasks()
        stack.config["fleets"]["lab"]["blocks"] = blocks
        stack.up()
        assert all(task.active for task in running) and not stack.up().steps
        running[-1].exit()
    run_dry(host)
    assert sorted(stack.hosts.started) == sorted(stack.jobs)


@only_a_deployment
@pytest.mark.parametrize("blocks", ["flexible", "auto"])
def test_a_job_waits_for_an_outside_process_only_if_it_has_nowhere_else_to_go(stack, blocks):
    first, second = deploy(stack, {}, (2, 8, 64), (2, 8, 64), blocks=blocks)
    for host in (first, second):
        take_gpu(host, 0)
    stack.config["jobs"] = {"both": job(2, priority=5), "s": sweep(2)}
    stack.up()
    assert [task.share.gpus for task in stack.hosts.history] == [(1,), (1,)]
    assert "bob's process" in stack.jobs["both"]["reason"] and not stack.up().steps
    other = second if stack.jobs["both"]["queued_on"] == "lab-0" else first
    other.outside_processes = ()
    stack.up()
    run_dry(first, second)
    assert (stack.hosts.history[-1].job, stack.hosts.history[-1].shim) == ("both", other)


@only_a_deployment
@pytest.mark.parametrize("blocks, gpus", [("flexible", [(0,), (2,)]), ("auto", [(0,), (2,)]), (1, [(0, 2)])])
def test_a_failed_gpu_takes_out_only_itself(stack, blocks, gpus):
    (host,) = deploy(stack, {}, (3, 12, 96), blocks=blocks)
    host.health = HealthCheck("failure", "GPU 1 has ECC errors", failed_gpus=(1,))
    stack.config["jobs"] = {"s": job("1..", matrix={"N": "1..4"})}
    stack.up()
    assert sorted(task.share.gpus for task in host.active_tasks()) == gpus
    run_dry(host)
    assert len(stack.hosts.history) == 4 and not any(1 in task.share.gpus for task in stack.hosts.history)
    assert {task.variable("DSTACK_GPUS_NUM") for task in stack.hosts.history} == {str(len(gpus[0]))}


@only_a_deployment
def test_a_job_whose_gpu_is_taken_after_the_plan_is_placed_again(stack):
    (host,) = deploy(stack, {}, (1, 8, 64))
    stack.config["jobs"] = {"train": job(1)}
    stack.hosts.before_call = lambda shim, call: call == "deliver" and take_gpu(shim, 0)
    stack.up(fails=True)
    assert stack.statuses == {"train": "pending"}
    stack.up()
    assert queues(stack) == {"lab-0": 1} and not stack.hosts.history
    host.outside_processes = ()
    assert stack.hosts.running() == [(host.machine.id, "train")]


def test_a_job_with_no_gpu_runs_beside_a_queue_for_the_only_one(project, tmp_path, enter):
    host = enter(SshHost(tmp_path / "host"))
    FakeGpus(host.bin, 1)
    note = f'echo "$CUDA_VISIBLE_DEVICES" >> {tmp_path}/train.starts'
    project.config.update(
        fleets={"lab": {"blocks": "flexible", "ssh_config": {"hosts": [host.config()]}}},
        jobs={
            "idle": {**sleeper(tmp_path, "idle"), "resources": {"gpu": 0}},
            "train": {"commands": [note], "resources": {"gpu": 1}, "matrix": {"N": "1..3"}},
        },
    )
    project.up()
    assert starts(tmp_path, "train", 3) == [0, 0, 0]
    assert project.up().steps == {}
    assert (project.jobs["idle"]["status"], project.jobs["idle"]["placements"][0]["gpus"]) == ("running", [])


def test_a_job_on_several_nodes_with_no_gpus_leaves_them_to_the_queue(stack):
    hosts = [stack.add_own_host(1) for _ in range(2)]
    wide = {**PLAIN, "nodes": 2, "startup_order": "master-first", "priority": 1}
    fleets = {"lab": ssh_fleet(*hosts, blocks="flexible", placement="cluster")}
    stack.config |= {"fleets": fleets, "jobs": {"wide": wide, "next": wide | {"priority": 0}, "s": sweep(4)}}
    stack.up()
    for _ in range(2):
        assert [sorted(len(task.share.gpus) for task in host.active_tasks()) for host in hosts] == [
            [0, 1]
        ] * 2
        assert not stack.up().steps
        for task in [task for host in hosts for task in host.active_tasks() if task.share.gpus]:
            task.exit()
    assert stack.statuses["next"] == "pending"


def test_a_job_that_waits_for_one_with_no_gpu_is_told_of_flexible_blocks(stack):
    deploy(stack, {"idle": {**PLAIN, "priority": 1}, "train": job(1)}, (1, 16, 128), blocks="auto")
    assert "`blocks: flexible`" in stack.jobs["train"]["reason"]
    assert not stack.up().steps
