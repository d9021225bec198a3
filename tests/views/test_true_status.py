"""`gpufleet status` and the outputs say what is so, whatever happened since the last deploy."""

import re

import pytest

from tests.rigs.paper_stack import cloud_fleet, job
from tests.views.shared_hosts import on_own_hosts, status

RETRY = {"on_events": ["error", "interruption"], "duration": "1h"}


@pytest.mark.parametrize("cause", ["crash", "reboot"])
def test_a_job_between_attempts_is_retrying_and_its_attempts_are_counted(stack, cause):
    (host,) = on_own_hosts(stack, {"a": job(1, retry=RETRY), "b": job(1)}, blocks="auto")
    host.reboot() if cause == "reboot" else stack.tasks("a")[0].exit(1)
    assert re.search(r"\na retrying lab-0 .*attempt 1: will retry", status(stack))
    assert re.search(r"\[A[B.]\.\.\] A a", status(stack, limit=1))
    stack.up()
    assert (stack.jobs["a"]["status"], stack.jobs["a"]["attempts"]) == ("retrying", 1)
    stack.pass_time(5)
    assert re.search(r"\na running lab-0 .*attempt 2\n", status(stack))


def test_a_pending_job_is_not_held_by_one_that_has_ended_since(stack):
    on_own_hosts(stack, {"a": job(priority=1), "b": job(nodes=2)}, count=2, placement="cluster")
    assert "held by `a`" in status(stack)
    stack.finish("a")
    text = status(stack)
    assert "held by" not in text and "it waited for a, which does not run now" in text


def test_a_pending_job_is_not_held_by_one_that_ended_during_the_same_up(stack):
    stack.hosts.on_start = lambda task: task.exit()
    on_own_hosts(stack, {"a": job(priority=1), "b": job(nodes=2)}, count=2, placement="cluster")
    assert stack.statuses == {"a": "done", "b": "pending"}
    assert stack.jobs["b"]["reason"].startswith("it waited for a, which does not run now")


def test_a_job_that_fails_at_its_start_holds_nothing(stack):
    stack.hosts.on_start = lambda task: task.exit(127)
    on_own_hosts(stack, {"a": job()})
    assert stack.statuses == {"a": "failed"} and stack.nodes["lab-0"]["busy_blocks"] == 0
    assert " 0/1 [.]\n" in status(stack)


def test_the_surviving_rank_of_a_failed_job_holds_its_node_under_its_own_name(stack):
    on_own_hosts(stack, {"a": job(nodes=2)}, count=2, placement="cluster")
    stack.tasks("a")[1].exit(1)
    text = status(stack)
    assert re.search(r"lab-0 .* 1/1 \[A\] A a\nlab-1 .* 0/1 \[\.\]\n", text) and "\na failed " in text
    assert "Job a has ended, so its other ranks are stopped." in stack.preview().text


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_new_node_that_ran_a_job_and_went_silent_is_not_provisioning(stack, has_ended):
    if has_ended:
        stack.hosts.on_start = lambda task: task.exit()
    stack.config |= {"fleets": {"pool": cloud_fleet(2)}, "jobs": {"a": job()}}
    stack.up()
    stack.machines("pool")[0].silent = True
    assert re.search(r"\npool-0 .* (busy|idle) unreachable ", status(stack))
    text = stack.up().text
    assert stack.nodes["pool-0"]["health"] == "unreachable" and "provisioning" not in text
    assert "not sent" not in text and not re.search(r"\ba-\d+-\d+", text + status(stack))
