"""Which nodes stay, and which jobs start again, as time passes and things break."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.errors import GpufleetError
from gpufleet.model.hardware import Gpu
from gpufleet.model.nodes import ProbeFailed
from gpufleet.model.requirements import Retry
from gpufleet.model.tasks import HealthCheck
from gpufleet.planning.nodes.status import MAX_EVENTS, gpu_shortfall
from tests.planning.simulated_stack import HOUR, SHAPE, World, job


def deployed(*jobs, **fleet):
    world = World(*jobs, **fleet)
    world.up()
    world.up(60)
    return world


def leaving(decision):
    return [node.name for node in decision.leaving]


def test_time_passing_alone_changes_nothing():
    world = deployed(job("a"))
    before = world.decision, world.job_plan
    world.up(400 * 24 * HOUR)
    assert (world.decision, world.job_plan) == before


@pytest.mark.parametrize(
    ("busy", "others_answer", "impaired", "minutes", "replaced"),
    [
        (False, True, False, 19, False),
        (False, True, False, 20, True),
        (False, False, False, 600, False),
        (True, True, False, 600, False),
        (True, True, True, 19, False),
        (True, False, True, 20, True),
    ],
)
def test_an_unreachable_node_is_replaced_only_when_the_fault_is_its_own(
    busy, others_answer, impaired, minutes, replaced
):
    world = deployed(job("a"))
    victim = next(id for id in world.machines if (id == world.host_of("a")) == busy)
    name = world.machines[victim].name
    world.silent = {victim} if others_answer else set(world.machines)
    world.impaired = {victim} if impaired else set()
    assert not world.up().leaving
    assert leaving(world.up(minutes * 60)) == ([name] if replaced else [])
    assert world.started == ["a"] * (2 if busy and replaced else 1) and world.running() == ["a"]


def test_a_node_that_answers_in_between_starts_its_twenty_minutes_anew():
    world = deployed()
    for silent in ({"m1"}, set(), {"m1"}):
        world.silent = silent
        assert not world.up(15 * 60).leaving
    assert not world.up(15 * 60).leaving
    assert [event.text for event in world.decision.events if event.node == "pool-0"][-3:] == [
        "unreachable: no answer",
        "reachable: it answers again",
        "unreachable: no answer",
    ]


def test_a_job_that_was_never_seen_protects_every_silent_node():
    world = World(job("a"))
    world.up()
    world.silent = set(list(world.machines)[:2]) | {world.host_of("a")}
    world.silent.discard(next(id for id in world.machines if id != world.host_of("a")))
    world.up(HOUR)
    assert not world.up(HOUR).leaving and world.started == ["a"]


def test_a_node_that_is_unlisted_but_answers_means_the_wrong_account():
    world = deployed(job("a"))
    listed, world._nodes = world._nodes, lambda wants: hidden(wants)

    def hidden(wants):
        machines, world.machines = world.machines, {}
        try:
            return listed(wants)
        finally:
            world.machines = machines

    with pytest.raises(GpufleetError, match="is running, but aws does not list it"):
        world.decide()


@pytest.mark.parametrize("state", ["terminated", "stopped"])
def test_a_preempted_node_is_replaced_and_its_job_placed_again(state):
    world = deployed(job("a"), job("b"))
    id = world.host_of("a")
    name = world.machines[id].name
    world.machines[id] = replace(world.machines[id], state=state, preempted=True)
    world.tasks[id].clear()
    decision = world.up()
    assert leaving(decision) == [node.name for node in decision.planned] == [name]
    assert sorted(world.started) == ["a", "a", "b"]


def test_a_stopped_node_is_kept_however_long():
    world = deployed(min=0, idle_duration=0, target=1, target_given=True)
    world.fleet = replace(world.fleet, idle_duration=None, min=1)
    world.up()
    (id,) = world.machines
    world.fleet = replace(world.fleet, idle_duration=0, min=0)
    world.machines[id] = replace(world.machines[id], state="stopped", reason="by a user")
    world.impaired = {id}
    assert not world.up().leaving and not world.up(100 * HOUR).leaving
    assert world.node("pool-0").reason == "stopped in the cloud, and kept with its disk (by a user)"


def test_idle_nodes_go_down_to_the_minimum_unless_a_waiting_job_takes_them():
    world = deployed(job("a"), min=1, idle_duration=HOUR)
    world.reports = {id: {"idle_seconds": HOUR - 1} for id in world.machines}
    assert not world.up().leaving
    world.reports = {id: {"idle_seconds": HOUR} for id in world.machines}
    world.jobs.append(job("b"))
    assert len(world.up().leaving) == 1 and world.running() == ["a", "b"]
    world.end("a", "done"), world.end("b", "failed")
    assert len(world.up().leaving) == 1
    assert not world.up().orders and len(world.machines) == 1
    assert {name: run.status for name, run in world.job_plan.runs.items()} == {"a": "done", "b": "failed"}
    assert world.started == ["a", "b"]


def test_shrinking_takes_idle_nodes_and_then_the_least_important_job():
    world = deployed(job("low"), job("high", priority=9))
    world.fleet = replace(world.fleet, min=2, target=2, max=2)
    world.up()
    assert world.running() == ["high", "low"]
    world.fleet = replace(world.fleet, min=1, target=1, max=1)
    assert any("stops the running jobs low" in warning for warning in world.up().warnings)
    assert world.running() == ["high"] and world.job_plan.unplaced["low"].status == "pending"


@pytest.mark.parametrize(("given", "left"), [(True, 1), (False, 3)])
def test_only_a_written_target_releases_nodes_when_it_is_lowered(given, left):
    world = deployed()
    world.fleet = replace(world.fleet, min=1, target=1, target_given=given)
    world.up()
    assert len(world.machines) == left


def test_an_unhealthy_node_keeps_its_job_and_gets_no_other():
    world = deployed(job("a"))
    world.reports = {id: {"health": HealthCheck("failure", "Xid 79")} for id in world.machines}
    world.jobs.append(job("b"))
    assert not world.up().leaving
    assert world.running() == ["a"] and "unhealthy" in world.job_plan.unplaced["b"].reason


@pytest.mark.parametrize(
    ("gpus", "fault"),
    [
        ((Gpu("nvidia", "L4", 23034),), None),
        ((Gpu("nvidia", "T4", 15360),), "it has a GPU of 15360 MiB, and its offer promised 24576 MiB"),
        ((), "it has 0 GPUs, and its offer promised 1"),
    ],
)
def test_gpus_are_compared_with_the_offer(gpus, fault):
    assert gpu_shortfall(SHAPE, replace(SHAPE, gpus=gpus)) == fault


def test_history_is_bounded():
    world = deployed()
    for turn in range(MAX_EVENTS // 2):
        world.silent = set(world.machines) if turn % 2 else set()
        world.up(1)
    assert len(world.decision.events) == MAX_EVENTS and world.decision.events[-1].at == world.now


def test_an_edit_waits_while_the_old_run_may_still_be_going():
    world = deployed(job("a"))
    world.silent = {world.host_of("a")}
    world.jobs = [job("a", fingerprint="two")]
    world.up()
    assert world.started == ["a"] and "starts again once" in world.job_plan.runs["a"].reason
    world.silent = set()
    world.up()
    assert world.started == ["a", "a"] and world.running() == ["a"]


def test_an_edit_that_is_undone_after_a_failed_up_restarts_nothing_and_frees_no_node():
    world = deployed(job("a"), min=0, target=0, idle_duration=0)
    world.jobs = [job("a", fingerprint="two")]
    world.decision = world.decide()
    world.jobs = [job("a")]
    assert not world.up().orders and not world.up().leaving
    assert world.started == ["a"] and not world.decision.runs["a"].forecast


def test_a_task_that_no_job_accounts_for_is_stopped_once_its_host_answers():
    world = deployed(job("a"))
    world.silent, world.jobs = {world.host_of("a")}, []
    world.up()
    assert world.running() == ["a"]
    world.silent = set()
    world.up()
    assert world.running() == []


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
    world = deployed(job("pair", nodes=2, retry=retry), cluster=True)
    world.end("pair", state, rank=1)
    world.up()
    assert world.running() == (["pair"] * 2 if again else [])
    world.up(), world.up()
    assert len(world.started) == (4 if again else 2)
    if again:
        world.end("pair", state, rank=1)
        world.up(2 * HOUR)
    assert world.job_plan.runs["pair"].status == "failed" and world.running() == []


def test_a_rank_that_fails_because_its_peer_was_preempted_is_no_failure():
    world = deployed(job("pair", nodes=2), cluster=True)
    world.end("pair", "failed", rank=0)
    world.lose(world.host_of("pair", 1))
    world.up()
    assert world.running() == ["pair"] * 2 and len(world.started) == 4


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["silence", "answer", "finish", "add", "wait", "half an up"]), st.integers(0, 5)
    ),
    max_size=14,
)


@settings(max_examples=120)
@given(STEPS)
def test_no_story_without_a_lost_machine_starts_a_job_twice_or_ends_one(steps):
    world = World(job("j0"), min=1, target=1, max=4, idle_duration=0)
    finished = set()
    world.up()
    for step, number in steps:
        ids = sorted(world.machines)
        if step == "silence":
            world.silent.add(ids[number % len(ids)])
        elif step == "answer":
            world.silent.clear()
        elif step == "finish" and (running := world.running()):
            finished.add(running[number % len(running)])
            world.end(running[number % len(running)], "done")
        elif step == "add":
            world.jobs.append(job(f"j{len(world.jobs)}"))
        if step == "half an up":
            world.decision = world.decide()
        else:
            world.up(HOUR if step == "wait" else 1)
        assert len(world.started) == len(set(world.started))
        assert world.running() == sorted(set(world.started) - finished)
        assert 1 <= len(world.machines) <= 4


def test_a_node_whose_rank_has_finished_stays_until_the_job_has():
    world = deployed(job("pair", nodes=2), cluster=True, min=0, target=0, idle_duration=0)
    world.end("pair", "done", rank=1)
    assert not world.up().leaving and world.running() == ["pair"]
    world.end("pair", "done", rank=0)
    assert len(world.up().leaving) == 2 and world.started == ["pair", "pair"]


def test_a_rank_that_was_never_seen_protects_its_silent_node():
    world = World(job("pair", nodes=2), cluster=True)
    world.up()
    world.silent = {world.host_of("pair", 1)}
    world.up(HOUR)
    assert not world.up(HOUR).leaving and world.started == ["pair", "pair"]


def test_unhealthy_new_nodes_stop_the_buying():
    world = World(job("a"), min=0, target=0, max=None)
    world.reports = {f"m{number}": {"health": HealthCheck("failure", "no driver")} for number in range(9)}
    for _ in range(5):
        decision = world.up(60)
    assert len(world.machines) == 2 and world.started == []
    assert any("buys no more" in warning for warning in decision.warnings)


def test_a_job_on_a_stopped_node_says_so():
    world = deployed(job("a"))
    id = world.host_of("a")
    world.machines[id] = replace(world.machines[id], state="stopped")
    world.up()
    assert world.job_plan.runs["a"].reason == f"as last seen: {world.machines[id].name} is stopped"


@pytest.mark.parametrize(("silence", "fatal"), [({"broken": True}, False), ({"locked_out": True}, True)])
def test_only_a_fault_of_keys_on_a_cloud_node_stops_a_deploy(silence, fatal):
    world = deployed()
    world.silent, world.silence = {"m1"}, ProbeFailed("it said no", **silence)
    with pytest.raises(GpufleetError, match="pool-0: it said no") if fatal else nullcontext():
        assert world.decide().nodes[0].unreachable_since == world.now
