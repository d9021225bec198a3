"""Which jobs restart and stop, and when, as they are edited and their nodes break."""

from dataclasses import replace

import pytest

from gpufleet.model.requirements import Retry
from tests.planning.simulated_stack import HOUR, deployed, job


def test_an_edit_waits_while_the_old_run_may_still_be_going():
    stack = deployed(job("a"))
    stack.unreachable = {stack.host_of("a")}
    stack.jobs = [job("a", fingerprint="two")]
    stack.up()
    assert stack.started == ["a"] and "starts again once" in stack.shown("a")[1]
    stack.unreachable = set()
    stack.up()
    assert stack.started == ["a", "a"] and stack.running() == ["a"]


def test_an_edit_that_is_undone_after_a_failed_up_restarts_nothing_and_frees_no_node():
    stack = deployed(job("a"), min=0, target=0, idle_duration=0)
    stack.jobs = [job("a", fingerprint="two")]
    stack.plan = stack.plan_capacity()
    stack.jobs = [job("a")]
    assert not stack.up().orders and not stack.up().leaving
    assert stack.started == ["a"] and not stack.plan.placements


def test_a_task_that_no_job_accounts_for_is_stopped_once_its_host_answers():
    stack = deployed(job("a"))
    stack.unreachable, stack.jobs = {stack.host_of("a")}, []
    stack.up()
    assert stack.running() == ["a"]
    stack.unreachable = set()
    stack.up()
    assert stack.running() == []


@pytest.mark.parametrize(
    ("state", "retry", "again"),
    [
        ("failed", None, False),
        ("failed", Retry(("error",), HOUR), True),
        ("failed", Retry(("interruption",), HOUR), False),
        ("lost", Retry(("interruption",), HOUR), True),
    ],
)
def test_ranks_fail_and_are_retried_together(state, retry, again):
    stack = deployed(job("pair", nodes=2, retry=retry), cluster=True)
    stack.end("pair", state, rank=1)
    stack.up()
    assert stack.running() == (["pair"] * 2 if again else [])
    stack.up(), stack.up()
    assert len(stack.started) == (4 if again else 2)
    if again:
        stack.end("pair", state, rank=1)
        stack.up(2 * HOUR)
    assert stack.shown("pair")[0] == "failed" and stack.running() == []


def test_a_rank_that_fails_because_its_peer_was_preempted_is_no_failure():
    stack = deployed(job("pair", nodes=2), cluster=True)
    stack.end("pair", "failed", rank=0)
    stack.lose(stack.host_of("pair", 1))
    stack.up()
    assert stack.running() == ["pair"] * 2 and len(stack.started) == 4


def test_a_job_on_a_stopped_node_says_so():
    stack = deployed(job("a"))
    id = stack.host_of("a")
    stack.machines[id] = replace(stack.machines[id], state="stopped")
    stack.up()
    assert stack.shown("a")[1] == f"as last seen: {stack.machines[id].name} is stopped"
