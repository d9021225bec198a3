"""No queue is stuck, runs a job twice or keeps a node, whatever happens to its host, volumes and files."""

from dataclasses import replace

import pytest

from gpufleet.hosts.errors import Unreachable
from gpufleet.model.tasks import HealthCheck
from gpufleet.views.progress import has_ended
from tests.engine.test_queues import drain, on_hosts, queues, sweep
from tests.rigs.paper_stack import HOUR, WAIT, PaperStack, cloud_fleet, job, ssh_fleet


@pytest.fixture
def stack(tmp_path):
    return PaperStack(tmp_path, "Deployment")


def live_jobs(stack):
    """Returns the jobs as `wait` sees them."""
    return stack.live_status()[1]["jobs"]


def silently_waiting(stack):
    jobs = live_jobs(stack).items()
    return {n: j["reason"] for n, j in jobs if not has_ended(j) and not j["needs_deploy"]}


def break_gpu(shim):
    report = shim._report
    shim._report = lambda: replace(report(), health=HealthCheck(level="failure", reason="Xid 79"))
    shim.start_queued = lambda: None  # as Dispatcher._make_pass does


def volume(stack):
    return {"data": {"backend": "aws", "region": stack.cloud.region, "size": "10GB", "retain": False}}


def test_a_successor_runs_when_its_predecessor_starts_as_both_are_taken_back(stack):
    first, second = on_hosts(stack, {"a": job(1, instances="lab-0"), "b": job(1, instances="lab-1")}, gpus=1)
    stack.config["jobs"]["c"] = job(1, instances="lab-0")
    stack.up()
    stack.config["jobs"] |= {"p": job(1), "s": job(1, after="p")}
    stack.up()
    assert stack.jobs["p"]["queued_on"] == stack.jobs["s"]["queued_on"] == "lab-1"
    drain(first)
    stack.hosts.before_call = lambda shim, call: (shim, call) == (second, "stop") and drain_one(second)
    stack.up()
    stack.hosts.before_call = lambda *_: None
    drain(first, second)
    assert live_jobs(stack)["p"]["status"] == "done" and live_jobs(stack)["s"]["needs_deploy"]
    stack.up()
    assert stack.hosts.started[-2:] == ["p", "s"]


def drain_one(host):
    host.active_tasks()[0].exit()


@pytest.mark.parametrize("mode", ["Deployment", "Scheduler"])
def test_a_fleet_that_may_wait_gets_its_part_of_a_sweep(tmp_path, mode):
    stack = PaperStack(tmp_path, mode)
    fleets = {"lab": ssh_fleet(stack.add_own_host(1)), "big": cloud_fleet(4, "H100:1", retry=WAIT)}
    stack.config |= {"fleets": fleets, "jobs": {"s": sweep(50)}}
    stack.up()
    busy = sum(bool(shim.active_tasks()) for shim in stack.machines("big"))
    assert busy == 4 and queues(stack)["lab-0"] < 20, (busy, queues(stack))


def test_no_job_is_queued_behind_a_queued_server(stack):
    hosts = on_hosts(stack, {"a": job(1), "b": job(1)}, gpus=1)
    stack.config["jobs"] |= {"api": job(1, restart="always"), "s": sweep(6)}
    stack.up()
    while tasks := [t for h in hosts for t in h.active_tasks() if t.job != "api"]:
        tasks[0].exit()
    waiting = silently_waiting(stack)
    assert waiting.keys() <= {"api"}, waiting


def test_an_edited_job_keeps_its_blocks_though_a_higher_one_waits_elsewhere(stack):
    jobs = {"web": job(1, instances="lab-0", restart="always"), "long": job(1, instances="lab-1")}
    on_hosts(stack, jobs, gpus=2)
    jobs |= {"s": sweep(20, instances="lab-0"), "urgent": job(2, priority=1, instances="lab-1")}
    stack.up()
    jobs["web"]["revision"] = "2"
    stack.up()
    assert stack.statuses["web"] == "running", live_jobs(stack)["web"]


def test_queued_jobs_with_a_volume_leave_a_broken_node(stack):
    jobs = {"s": sweep(3, volumes=["data:/data"])}
    stack.config |= {"fleets": {"pool": cloud_fleet(2)}, "volumes": volume(stack), "jobs": jobs}
    stack.up()
    (broken,) = [shim for shim in stack.machines("pool") if shim.active_tasks()]
    break_gpu(broken)
    drain(broken)
    for _ in range(3):
        stack.pass_time(2 * HOUR)
        stack.up()
    assert len(stack.hosts.started) > 1, (silently_waiting(stack), stack.purchases)


def test_wait_says_that_a_broken_hosts_queue_needs_a_deploy(stack):
    first, second = on_hosts(stack, {"s": sweep(6)}, gpus=1)
    break_gpu(first)
    drain(first, second)
    assert not silently_waiting(stack)


def test_a_lower_queue_does_not_keep_a_volume_from_a_higher_job(stack):
    fleets = {"pool": cloud_fleet(1), "big": cloud_fleet(1, "H100:1")}
    jobs = {"s": sweep(9, volumes=["data:/data"], fleets="pool")}
    stack.config |= {"fleets": fleets, "volumes": volume(stack), "jobs": jobs}
    stack.up()
    jobs["urgent"] = job(priority=50, volumes=["data:/data"], fleets="big")
    stack.up()
    drain(*stack.machines("pool"))
    stack.up()
    assert stack.hosts.started == ["s/N=1", "urgent"]


def test_a_blocked_job_does_not_keep_a_volume_from_its_predecessor(stack):
    fleets = {"pool": cloud_fleet(1), "big": cloud_fleet(1, "H100:1")}
    keys = {"volumes": ["data:/data"]}
    jobs = {"prep": job(fleets="pool", **keys), "s": job(after="prep", **keys)}
    stack.config |= {"fleets": fleets, "volumes": volume(stack), "jobs": jobs}
    stack.up()
    jobs["prep"] |= {"fleets": "big", "revision": "2"}
    stack.up()
    assert stack.statuses["prep"] == "running", stack.jobs["prep"]["reason"]


def test_a_preemption_fails_no_preview_for_a_queued_job_whose_files_are_gone(stack):
    (stack.root / "code.py").write_text("one")
    stack.config |= {"fleets": {"pool": cloud_fleet(1)}, "jobs": {"s": sweep(3, files=["code.py"])}}
    stack.up()
    (stack.root / "code.py").unlink()
    assert not stack.up().steps
    stack.cloud.preempt(stack.machines("pool")[0])
    assert "code.py" in stack.preview().text
    assert "code.py" in stack.up(fails=True).text


def test_a_skipped_job_whose_files_are_gone_fails_no_preview(stack):
    (stack.root / "code.py").write_text("one")
    jobs = {"a": job(), "b": job(after="a", files=["code.py"])}
    stack.config |= {"fleets": {"pool": cloud_fleet("0..1")}, "jobs": jobs}
    stack.up()
    stack.tasks("a")[0].exit(1)
    (stack.root / "code.py").unlink()
    assert not stack.up().steps
    stack.pass_time(2 * HOUR)
    stack.up()
    assert not stack.machines("pool")


def test_a_silent_node_with_only_a_skipped_job_is_released(stack):
    stack.config |= {"fleets": {"pool": cloud_fleet("1..2")}, "jobs": {"a": job(), "keep": job()}}
    stack.config["jobs"]["b"] = job(after="a")
    stack.up()
    (task,) = stack.tasks("a")
    task.exit(1)
    stack.up()
    assert stack.statuses["b"] == "skipped"
    task.shim.silent = True
    for _ in range(3):
        stack.up()
        stack.pass_time(48 * HOUR)
    assert task.shim not in stack.machines("pool"), stack.jobs["b"]


def test_a_queue_whose_host_has_a_new_address_runs_once_if_its_stop_is_cut(stack):
    first, second = on_hosts(stack, {"s": sweep(6)}, gpus=1)
    drain(second)
    del stack.hosts.shims[first.machine]
    first.machine = replace(first.machine, address="192.0.2.77")
    stack.hosts.shims[first.machine] = first
    stack.config["fleets"]["lab"] = ssh_fleet(first, second, blocks="auto")

    def drop(shim, call):
        if (shim, call) == (first, "stop"):
            raise Unreachable("the connection dropped")

    stack.hosts.before_call = drop
    stack.up()
    drain(first, second)
    assert len(stack.hosts.started) == len(set(stack.hosts.started)), stack.hosts.started


def test_a_sweep_after_a_job_says_when_other_hosts_idle(stack):
    hosts = on_hosts(stack, {"prep": job(1), "s": sweep(40, after="prep")}, count=4, gpus=1)
    stack.finish("prep")
    assert live_jobs(stack)["s/N=40"]["room_elsewhere"]
    stack.up()
    assert all(host.active_tasks() for host in hosts)
    assert not any(each["room_elsewhere"] for each in live_jobs(stack).values())


def test_a_queue_whose_host_has_a_new_address_runs_once_if_a_member_ends_meanwhile(stack):
    first, second = on_hosts(stack, {"s": sweep(6)}, gpus=1)
    del stack.hosts.shims[first.machine]
    first.machine = replace(first.machine, address="192.0.2.77")
    stack.hosts.shims[first.machine] = first
    stack.config["fleets"]["lab"] = ssh_fleet(first, second, blocks="auto")
    stack.hosts.before_call = lambda shim, call: (shim, call) == (first, "stop") and drain(first)
    stack.up()
    stack.hosts.before_call = lambda *_: None
    drain(first, second)
    assert len(stack.hosts.started) == len(set(stack.hosts.started)), stack.hosts.started


@pytest.mark.parametrize("starts_meanwhile", [False, True])
def test_a_volume_moves_with_its_queued_job_only_if_that_has_not_started(stack, starts_meanwhile):
    keys = {"volumes": ["data:/data"]}
    jobs = {"a": job(priority=2, **keys), "b": job(priority=1, instances="pool-0"), "c": job(**keys)}
    jobs |= {"z": job(priority=3, instances="pool-1")}
    stack.config |= {"fleets": {"pool": cloud_fleet(2)}, "volumes": volume(stack), "jobs": {}}
    stack.up()
    stack.config["jobs"] = jobs
    stack.up()
    stack.finish("a")
    stack.finish("z")
    first = stack.tasks("b")[0].shim
    stack.hosts.before_call = lambda _, call: call == "stop" and starts_meanwhile and stack.finish("b")
    stack.up()
    stack.hosts.before_call = lambda *_: None
    assert not stack.up().steps_of("VolumeAttachment")
    (task,) = stack.tasks("c")
    assert (
        stack.hosts.started.count("c") == 1 and (task.shim is first) == starts_meanwhile and task.shim.mounts
    )
