"""Jobs that use their whole `stop_duration` are stopped all at once, and not one node after another.

The in-process engine takes one step at a time, so each delete that waits before the last signal shows.
"""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dill
import pytest

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.desired import Timeouts
from gpufleet.resources.job import JobArgs, JobProvider
from gpufleet.resources.support import cleanup
from gpufleet.resources.support.base import HIDDEN, pack, unpack
from gpufleet.resources.support.session import Session
from gpufleet.resources.tasks import TasksArgs
from tests.engine.stories import alive, sleeper, starts
from tests.rigs import paper_hosts
from tests.rigs.in_process_project import InProcessProject
from tests.rigs.paper_stack import COMPONENTS, HOUR, MODES, PaperStack, cloud_fleet, job, ssh_fleet
from tests.rigs.sshd import SshHost

GRACE = 10 * HOUR  # beside it, no other wait counts
NO_SCHEDULER = "\n".join(line for line in COMPONENTS.splitlines() if "work" not in line)


class SlowShim(paper_hosts.Shim):
    """A host whose tasks run on after their signal."""

    def stop(self, owner, ids, wait=True, **more):
        if wait:
            return super().stop(owner, ids, **more)
        running = [task for task in self.active_tasks() if task.owner == owner and task.id in ids]
        for task in running:
            self.hosts.signalled.setdefault(task, self.hosts.clock.now())
        return super().stop(owner, list(set(ids) - {task.id for task in running}), **more)


@pytest.fixture
def new_stack(tmp_path, enter, monkeypatch):
    """Makes a stack in which a call that waits for a task lasts until GRACE after that task's signal."""
    monkeypatch.setattr(paper_hosts, "Shim", SlowShim)

    def make(mode, machines=5, hosts=5):
        stack = enter(PaperStack(tmp_path, mode))
        paper, clock, called = stack.hosts, stack.clock, {}
        paper.signalled = {}

        def wait_for(task):
            signalled = paper.signalled.setdefault(task, called[task.shim])
            clock.sleep(max(0, signalled + GRACE - clock.now()))

        def require_stopped(shim):
            assert shim.active_tasks() == []

        paper.before_call = lambda shim, call: called.update({shim: clock.now()})
        paper.on_end, stack.cloud.on_terminate = wait_for, require_stopped
        stack.own = [stack.add_own_host(gpus=2) for _ in range(hosts)]
        if machines:
            stack.config["fleets"]["pool"] = cloud_fleet(machines)
        if hosts:
            stack.config["fleets"]["lab"] = ssh_fleet(*stack.own, blocks=2)
        stack.config["jobs"] = {f"job-{n}": job(1) for n in range(machines + 2 * hosts)}
        return stack

    return make


def deploy(stack):
    stack.up()
    assert len(stack.hosts.running()) == len(stack.config["jobs"])


def graces(stack, operate):
    """Returns how many times GRACE passes in the operation."""
    started = stack.clock.now()
    operate()
    return (stack.clock.now() - started) // GRACE


def assert_nothing_left(stack):
    assert (stack.hosts.running(), stack.cloud.live()) == ([], [])
    assert [task for task in stack.hosts.history if task.exists] == []


def as_format_1(stack):
    """Puts a Job for each task in the place of each Tasks."""
    provider = base64.b64encode(dill.dumps(JobProvider())).decode()

    def jobs_of(record):
        args = unpack(record.outputs[HIDDEN["args"]], TasksArgs)
        for task_id in args.ids:
            props = {"format": 1, "__provider": provider, "keys": record.outputs["keys"]}
            props["args"] = pack(JobArgs(args.address, args.owner, task_id))
            yield replace(record, urn=f"{record.urn}-{task_id}", inputs=props, outputs=props)

    stack.records = [
        new for old in stack.records for new in (jobs_of(old) if old.type.endswith(":Tasks") else [old])
    ]


@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_destroy_takes_one_stop_duration(new_stack, mode, stored_format):
    stack = new_stack(mode)
    deploy(stack)
    if stored_format == 1:
        as_format_1(stack)
    assert graces(stack, stack.destroy) == 1
    assert_nothing_left(stack)


@pytest.mark.parametrize("mode", MODES)
def test_no_queued_job_starts_during_a_destroy(new_stack, mode):
    stack = new_stack(mode, machines=2, hosts=2)
    deploy(stack)
    stack.config["jobs"] |= {f"later-{n}": job(1) for n in range(8)}
    stack.up()
    assert all(stack.jobs[f"later-{n}"]["queued_on"] for n in range(8))
    started = stack.hosts.started
    assert graces(stack, stack.destroy) == 1
    assert stack.hosts.started == started
    assert [shim.observe().tasks for shim in stack.own] == [(), ()]


def test_a_destroy_takes_one_stop_duration_when_some_jobs_have_volumes(new_stack):
    stack = new_stack("Deployment", machines=6, hosts=2)
    volume = {"backend": "aws", "region": stack.cloud.region, "size": "10GB"}
    stack.config["volumes"] = {f"disk-{n}": volume for n in range(3)}
    for n in range(3):
        stack.config["jobs"][f"job-{n}"]["volumes"] = [f"disk-{n}:/data"]
    deploy(stack)
    assert graces(stack, stack.destroy) == 1
    assert_nothing_left(stack)
    assert stack.cloud.volumes == {}


@pytest.mark.parametrize("mode", MODES)
def test_an_up_that_drops_the_components_takes_one_stop_duration(new_stack, mode):
    stack = new_stack(mode)
    deploy(stack)
    (stack.root / "__main__.py").write_text("")
    assert graces(stack, stack.up) == 1
    assert_nothing_left(stack)


@pytest.mark.parametrize("mode", MODES)
def test_an_up_that_removes_fleets_has_all_their_nodes_stopping_together(new_stack, mode):
    stack = new_stack(mode)
    deploy(stack)
    together = threading.Barrier(10, timeout=20)
    stack.hosts.on_end = lambda task: None
    stack.hosts.before_call = lambda shim, call: call == "stop" and shim.active_tasks() and together.wait()
    stack.config |= {"fleets": {"spare": cloud_fleet(0)}, "jobs": {}}
    outcome = InProcessProject._operate(stack, "up")  # with threads
    assert outcome.status == 0, outcome.text
    assert_nothing_left(stack)


def test_nodes_that_wait_for_a_thread_are_signalled_before_any_is_vacated(new_stack, monkeypatch):
    monkeypatch.setattr(cleanup, "MAX_THREADS", 1)
    stack = new_stack("Scheduler", hosts=0)
    deploy(stack)
    stack.up()  # so that the stored plan has the nodes
    (inputs,) = [record.inputs for record in stack.records if record.type.endswith(":Offers")]
    plan = unpack(inputs[HIDDEN["decision"]], CapacityPlan)
    accounts = {each.account.backend: each.account for each in plan.territories}
    session = Session(stack.clock, lambda *_: stack.cloud, stack.hosts.connect)
    monkeypatch.setattr("gpufleet.parallel.ThreadPoolExecutor", lambda _: ThreadPoolExecutor(1))
    assert (
        graces(stack, lambda: cleanup.vacate_nodes(session, plan.nodes, "", accounts, {}, Timeouts(), None))
        == 1
    )
    assert stack.hosts.running() == []


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_destroy_that_was_killed_after_the_signals_is_finished_by_the_next(new_stack, mode, shared):
    stack = new_stack(mode, machines=1, hosts=2)
    deploy(stack)
    for shim in stack.own if shared else ():
        shim.holders.add("colleague/lab-0")
    stack.is_killed = lambda: any(step.startswith("delete Schedule") for step in stack.applied)
    stack.destroy(fails=True)
    assert "Tasks" not in stack.kinds
    stack.is_killed = lambda: False
    stack.destroy()
    assert_nothing_left(stack)


def test_a_colleague_who_comes_after_the_signals_keeps_none_of_a_schedulers_tasks(new_stack):
    stack = new_stack("Scheduler", machines=0, hosts=2)
    deploy(stack)
    stack.hosts.after_call = lambda shim, call: call == "stop" and shim.holders.add("colleague/lab-0")
    assert graces(stack, stack.destroy) == 1
    assert_nothing_left(stack)


def test_an_up_that_drops_only_the_scheduler_removes_its_tasks(new_stack):
    stack = new_stack("Scheduler", machines=1, hosts=1)
    deploy(stack)
    (stack.root / "__main__.py").write_text(NO_SCHEDULER)
    stack.up()
    assert [task for task in stack.hosts.history if task.exists] == []


def test_a_destroy_that_targets_the_scheduler_waits_for_its_jobs(new_stack):
    stack = new_stack("Scheduler", machines=2, hosts=2)
    deploy(stack)
    stack.records = [record for record in stack.records if "gpufleet:index:Scheduler" in record.urn]
    assert graces(stack, stack.destroy) == 1
    assert stack.hosts.running() == []
    assert [shim.tasks for shim in stack.own] == [{}, {}]


@pytest.mark.root
@pytest.mark.real_engine
def test_pulumi_deletes_every_tasks_before_anything_that_waits(
    aws, aws_hosts, cloud_project, tmp_path, enter
):
    lab = enter(SshHost(tmp_path / "lab"))
    project = cloud_project(
        aws,
        fleets={
            "pool": {"nodes": 1, "resources": {"gpu": "L4:1"}},
            "lab": {"ssh_config": {"hosts": [lab.config()]}},
        },
        volumes={"data": {"backend": "aws", "region": aws.region, "size": "10GB"}},
        jobs={
            "writer": sleeper(tmp_path, "writer", fleets=["pool"], volumes=["data:/mnt"]),
            "plain": sleeper(tmp_path, "plain", fleets=["lab"]),
        },
    )
    project.up()
    pids = [*starts(tmp_path, "writer"), *starts(tmp_path, "plain")]
    steps = [
        event[key]["metadata"]["type"].rpartition(":")[2]
        for event in project.destroy().events
        for key in ("resourcePreEvent", "resOutputsEvent")  # a step's start and its end
        if key in event
    ]
    kinds = [kind for kind in steps if kind in ("Tasks", "VolumeAttachment", "Shim", "Instance", "Claim")]
    assert kinds == [*["Tasks"] * 4, *["VolumeAttachment"] * 2, *kinds[6:-2], "Claim", "Claim"]
    assert not any(map(alive, pids)) and aws.everything() == []
