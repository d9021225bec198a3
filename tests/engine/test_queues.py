"""Waiting jobs are dealt to hosts, start there with no deploy, and move only to start sooner."""

from collections import Counter

import pytest

from gpufleet.hosts.errors import Unreachable
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import HOUR, PaperStack, cloud_fleet, job, ssh_fleet


def on_hosts(stack, jobs, count=2, gpus=2, **keys):
    hosts = [stack.add_own_host(gpus) for _ in range(count)]
    stack.config |= {"fleets": {"lab": ssh_fleet(*hosts, blocks="auto", **keys)}, "jobs": jobs}
    stack.up()
    return hosts


def sweep(last, **keys):
    return job(1, matrix={"N": f"1..{last}"}, **keys)


def queues(stack):
    return Counter(each["queued_on"] for each in stack.jobs.values() if each["queued_on"])


def drain(*hosts):
    while tasks := [task for host in hosts for task in host.active_tasks()]:
        tasks[0].exit()


def test_a_sweep_is_spread_and_ends_with_no_further_deploy(stack):
    hosts = on_hosts(stack, {"s": sweep(10)})
    assert Counter(stack.statuses.values()) == {"running": 4, "pending": 6}
    assert queues(stack) == {"lab-0": 3, "lab-1": 3}
    drain(*hosts)
    assert sorted(int(task.variable("N")) for task in stack.hosts.history) == list(range(1, 11))
    assert len({task.variable("DSTACK_RUN_ID") for task in stack.hosts.history}) == 10
    assert not stack.up().steps and set(stack.statuses.values()) == {"done"}


def test_members_start_in_the_order_of_their_values(stack):
    rates = ["1e-4", "0.001", "0.003", "0.01", "2", "10"]
    drain(*on_hosts(stack, {"s": job(1, matrix={"LR": sorted(rates)})}, count=1))
    assert [task.variable("LR") for task in stack.hosts.history] == rates


def test_queues_that_have_got_further_are_no_change(stack):
    first, _ = on_hosts(stack, {"s": sweep(10, retry=True), "r": job(1, after="s")})
    for _ in range(3):
        first.active_tasks()[0].exit()
        assert not stack.up().steps
    assert queues(stack) == {"lab-1": 3}


def test_an_idle_host_gets_jobs_and_its_part_of_the_rest(stack):
    first, second = on_hosts(stack, {"s": sweep(20)})
    drain(first)
    stack.up()
    assert len(first.active_tasks()) == 2 and queues(stack) == {"lab-0": 3, "lab-1": 3}
    assert not stack.up().steps
    drain(first, second)
    assert len(stack.hosts.started) == len(set(stack.hosts.started)) == 20


@pytest.mark.parametrize("also_ends", [False, True])
def test_a_job_that_starts_as_it_is_taken_back_runs_once(stack, also_ends):
    first, second = on_hosts(stack, {"s": sweep(4)}, gpus=1)
    drain(first)

    def start_it(shim, call):
        for _ in range((call == "stop") * (1 + also_ends)):
            second.active_tasks()[0].exit()

    stack.hosts.before_call = start_it
    stack.up()
    assert len(stack.hosts.started) == len(set(stack.hosts.started)) == 4 and not first.active_tasks()
    assert Counter(stack.statuses.values()) == Counter(done=3 + also_ends, running=1 - also_ends)


@pytest.mark.parametrize("moment", ["before_call", "after_call"])
def test_a_take_back_that_is_not_confirmed_starts_nothing(stack, moment):
    first, second = on_hosts(stack, {"s": sweep(4)}, gpus=1)
    drain(first)

    def drop(shim, call):
        if call == "stop":
            raise Unreachable("the connection dropped")

    setattr(stack.hosts, moment, drop)
    stack.up()
    assert not first.active_tasks() and queues(stack) == {"lab-1": 1}
    setattr(stack.hosts, moment, lambda *_: None)
    stack.up()
    drain(first, second)
    assert len(stack.hosts.started) == len(set(stack.hosts.started)) == 4


def test_a_silent_host_keeps_its_queue(stack):
    first, second = on_hosts(stack, {"s": sweep(8)})
    drain(first)
    second.silent = True
    stack.up()
    assert not first.active_tasks() and queues(stack) == {"lab-1": 2}


def test_a_stopped_machine_keeps_its_queue_through_an_edit(stack):
    stack.config |= {"fleets": {"pool": cloud_fleet(1), "lab": ssh_fleet(stack.add_own_host(1))}}
    stack.config["jobs"] = {name: job(fleets="pool") for name in "ab"}
    stack.up()
    stack.cloud.stop_machine(stack.machines("pool")[0])
    stack.config["jobs"]["b"] = job(revision="2")
    stack.up()
    assert stack.hosts.started == ["a"] and "pool-0" in stack.jobs["b"]["reason"]


def test_removing_a_value_stops_only_its_members_and_a_new_one_runs_only_its_own(stack):
    jobs = {"s": job(1, matrix={"A": ["x", "y"], "B": [1, 2, 3]})}
    (host,) = on_hosts(stack, jobs, count=1, gpus=4)
    jobs["s"]["matrix"]["B"] = [4, 3, 1]
    stack.up()
    assert [task.job for task in stack.hosts.history if not task.active] == ["s/A=x,B=2"]
    drain(host)
    assert sorted(stack.hosts.started) == sorted(
        ["s/A=x,B=2", *(f"s/A={a},B={b}" for a in "xy" for b in (1, 3, 4))]
    )


def test_removing_a_sweep_starts_none_of_its_queue(stack):
    (host,) = on_hosts(stack, {"s": sweep(9), "z": job(1)}, count=1)
    del stack.config["jobs"]["s"]
    stack.up()
    assert stack.hosts.started == ["s/N=1", "s/N=2", "z"] and [t.job for t in host.tasks.values()] == ["z"]


def test_an_edited_job_keeps_its_blocks_from_the_queue(stack):
    on_hosts(stack, {"web": job(1)}, count=1)
    stack.config["jobs"]["s"] = sweep(5)
    stack.up()
    stack.config["jobs"]["web"] = job(1, revision="2")
    assert "Job web restarts" in stack.up().text
    assert stack.hosts.started == ["web", "s/N=1", "web"]


def test_a_job_whose_room_the_queue_takes_first_joins_it(stack):
    (host,) = on_hosts(stack, {"a": job(1, priority=1), "big": job(2)}, count=1)
    stack.config["jobs"]["b"] = job(1)
    stack.hosts.before_call = lambda shim, call: call == "stop" and stack.finish("a")
    stack.up()
    assert (stack.statuses["big"], stack.jobs["b"]["queued_on"]) == ("running", "lab-0")
    drain(host)
    assert stack.hosts.started == ["a", "big", "b"]


def test_a_pause_that_runs_out_during_a_slow_stop_elsewhere_fails_nothing(stack):
    jobs = {"a": job(1, instances="lab-0"), "b": job(1, instances="lab-1"), "c": job(1, instances="lab-0")}
    first, second = on_hosts(stack, jobs, gpus=1)
    jobs["a"]["revision"] = jobs["b"]["revision"] = "2"
    stack.hosts.after_call = lambda shim, call: (shim, call) == (second, "stop") and stack.pass_time(300)
    stack.up()
    drain(first)
    assert stack.hosts.started[2:] == ["c", "b", "a"]


def test_freed_blocks_are_kept_for_a_higher_priority(stack):
    (host,) = on_hosts(stack, {"s": sweep(4)}, count=1)
    stack.config["jobs"]["big"] = job(2, priority=1)
    stack.up()
    stack.finish("s/N=1")
    stack.config["jobs"]["late"] = job(1)
    stack.up()
    drain(host)
    assert stack.hosts.started[2:] == ["big", "s/N=3", "s/N=4", "late"]


def test_a_lower_job_does_not_take_the_blocks_that_a_new_higher_one_waits_for(stack):
    (host,) = on_hosts(stack, {"a": job(1)}, count=1)
    stack.config["jobs"] |= {"big": job(2, priority=1), "b": job(1)}
    stack.up()
    assert "kept for" in stack.jobs["b"]["reason"]
    drain(host)
    assert stack.hosts.started == ["a", "big", "b"]


def test_nothing_is_kept_for_a_job_that_a_server_keeps_out_for_good(stack):
    on_hosts(stack, {"web": job(1, restart="always")}, count=1)
    stack.config["jobs"] |= {"big": job(2, priority=1), "b": job(1)}
    stack.up()
    assert stack.hosts.started == ["web", "b"] and not queues(stack)


def test_no_job_is_queued_behind_a_server_that_starts_with_it(stack):
    on_hosts(stack, {"a": job(1, restart="always"), "s": sweep(3)}, gpus=1)
    assert queues(stack) == {"lab-1": 2}


def test_stacks_on_one_login_take_turns(stack, mode, tmp_path):
    (host,) = on_hosts(stack, {"ours": sweep(4)}, count=1, gpus=1)
    other = PaperStack(tmp_path / "other", mode, hosts=stack.hosts)
    other.config |= {"fleets": {"lab": ssh_fleet(host)}, "jobs": {"theirs": sweep(2)}}
    other.up()
    assert not stack.up().steps and not other.up().steps
    drain(host)
    assert [name[0] for name in stack.hosts.started] == list("ototoo")


def test_the_hosts_that_a_higher_job_on_several_nodes_waits_for_get_no_lower_ones(stack):
    hosts = on_hosts(stack, {"s": sweep(9)}, count=3, gpus=1, placement="cluster")
    stack.config["jobs"]["wide"] = job(nodes=2, priority=1)
    stack.up()
    assert queues(stack) == {"lab-2": 6}
    drain(hosts[0])
    assert not stack.up().steps
    drain(hosts[1])
    stack.up()
    assert stack.statuses["wide"] == "running"


def test_edits_that_restart_nothing_reach_the_queue(stack):
    (host,) = on_hosts(stack, {"a": job(2), "b": job(1), "c": job(2)}, count=1)
    stack.config["jobs"]["c"] |= {"priority": 3, "max_duration": 60}
    stack.up()
    stack.finish("a")
    assert [(t.job, t.definition.program.max_duration) for t in host.active_tasks()] == [("c", 60)]


def test_a_queued_job_takes_its_share_by_the_new_blocks(stack):
    (host,) = on_hosts(stack, {"a": job(4), "b": job("2..")}, count=1, gpus=4)
    stack.config["fleets"]["lab"]["blocks"] = 2
    stack.up()
    stack.finish("a")
    assert [(task.share.blocks, task.share.gpus) for task in host.active_tasks()] == [((0,), (0, 1))]


@only_a_deployment
def test_queued_jobs_still_buy_nodes(stack):
    stack.config |= {"fleets": {"pool": cloud_fleet("0..1")}, "jobs": {"s": sweep(5)}}
    stack.up()
    stack.config["fleets"]["pool"]["nodes"] = "0..2"
    stack.up()
    assert sorted(queues(stack).values()) == [1, 2]
    drain(*stack.machines("pool"))
    assert len(stack.hosts.started) == len(set(stack.hosts.started)) == 5


@only_a_deployment
def test_jobs_are_queued_where_their_volume_is(stack):
    volume = {"backend": "aws", "region": stack.cloud.region, "size": "10GB", "retain": False}
    jobs = {"s": sweep(3, volumes=["data:/data"]), "z": job(1)}
    stack.config |= {"fleets": {"pool": cloud_fleet(2)}, "volumes": {"data": volume}, "jobs": jobs}
    stack.up()
    stack.finish("z")
    stack.finish("s/N=1")
    assert not stack.up().steps
    drain(*stack.machines("pool"))
    assert sorted(stack.hosts.started) == ["s/N=1", "s/N=2", "s/N=3", "z"]


def test_a_pipeline_runs_from_one_deploy(stack):
    jobs = {"prep": job(1), "s": sweep(3, after="prep"), "report": job(1, after="s")}
    hosts = on_hosts(stack, jobs)
    assert stack.hosts.started == ["prep"] and stack.jobs["report"]["reason"] == "it comes after s"
    drain(*hosts)
    assert stack.hosts.started == ["prep", "s/N=1", "s/N=2", "s/N=3", "report"]
    assert not stack.up().steps


def test_a_failure_skips_what_comes_after_until_it_is_run_again(stack):
    jobs = {"s": sweep(2), "report": job(1, after="s"), "mail": job(1, after="report")}
    (host,) = on_hosts(stack, jobs, count=1)
    stack.tasks("s/N=2")[0].exit(1)
    drain(host)
    assert not stack.up().steps
    assert [stack.statuses[name] for name in ("report", "mail")] == ["skipped"] * 2
    assert "s/N=2" in stack.jobs["mail"]["reason"]

    stack.env["GPUFLEET_RUN"] = "s/N=2"
    stack.up()
    drain(host)
    assert stack.hosts.started == ["s/N=1", "s/N=2", "s/N=2", "report", "mail"]

    stack.env["GPUFLEET_RUN"] = "s"
    stack.up()
    drain(host)
    del stack.env["GPUFLEET_RUN"]
    assert not stack.up().steps and stack.hosts.started[5:] == ["s/N=1", "s/N=2"]


def test_a_request_to_run_again_outlasts_its_deploy(stack):
    hosts = on_hosts(stack, {"wide": job(nodes=2)}, placement="cluster")
    stack.finish("wide")
    stack.config["jobs"]["a"] = job(1)
    stack.up()
    stack.env["GPUFLEET_RUN"] = "wide"
    stack.up()
    drain(*hosts)
    del stack.env["GPUFLEET_RUN"]
    stack.up()
    assert stack.hosts.started == ["wide", "wide", "a", "wide", "wide"]
    stack.env["GPUFLEET_RUN"] = "wid"
    assert "Did you mean wide?" in stack.up(fails=True).text


def test_a_job_whose_predecessors_are_on_several_hosts_waits_for_a_deploy(stack):
    first, second = on_hosts(stack, {"s": sweep(2), "report": job(1, after="s")}, gpus=1)
    assert not queues(stack)
    drain(first)
    stack.up()
    assert queues(stack) == {"lab-1": 1} and not first.active_tasks()
    drain(second)
    assert stack.hosts.started[-1] == "report"


def test_a_job_leaves_its_queue_when_a_predecessor_moves(stack):
    first, second = on_hosts(
        stack, {"prep": job(1), "s": sweep(3, after="prep"), "z": job(1, after="s")}, gpus=1
    )
    stack.finish("prep")
    stack.up()
    assert len(second.active_tasks()) == 1 and stack.jobs["z"]["queued_on"] is None
    drain(first, second)
    assert "z" not in stack.hosts.started


@only_a_deployment
def test_a_blocked_job_buys_nothing_and_a_skipped_one_keeps_no_node(stack):
    stack.config |= {"fleets": {"pool": cloud_fleet("0..4")}, "jobs": {"a": job(), "s": sweep(3, after="a")}}
    stack.up()
    assert stack.purchases == 1
    stack.tasks("a")[0].exit(1)
    stack.pass_time(2 * HOUR)
    stack.up()
    assert not stack.machines("pool") and stack.statuses["s/N=1"] == "skipped"


def test_a_blocked_job_that_fits_nothing_fails_the_first_preview(stack):
    stack.config["fleets"] = {"lab": ssh_fleet(stack.add_own_host(1))}
    stack.config["jobs"] = {"a": job(), "s": sweep(30, after="a") | {"resources": {"gpu": 8}}}
    assert stack.preview(fails=True).text.count("jobs.s fits nothing") == 1


@only_a_deployment
def test_a_blocked_job_may_need_a_node_that_is_not_bought_yet(stack):
    stack.config["fleets"] = {"lab": ssh_fleet(stack.add_own_host(1)), "pool": cloud_fleet("0..1", "H100:1")}
    stack.config["jobs"] = {"a": job(), "b": job("H100:1", after="a")}
    stack.up()
    assert stack.purchases == 0
    stack.finish("a")
    stack.up()
    assert stack.statuses["b"] == "running"


def test_a_job_that_the_user_stopped_stays_stopped(stack):
    (host,) = on_hosts(stack, {"a": job(2, restart="always"), "b": job(1, after="c"), "c": job(1)}, count=1)
    (owner, task_id), *_ = host.tasks
    host.stop(owner, [task_id], by="user")
    stack.up()
    assert stack.statuses["a"] == "stopped" and stack.hosts.started.count("a") == 1


def test_restart_always_starts_a_finished_job_and_keeps_it_going(stack):
    on_hosts(stack, {"a": job(1)}, count=1)
    stack.finish("a")
    stack.config["jobs"]["a"]["restart"] = "always"
    stack.up()
    stack.finish("a")
    stack.pass_time(5)
    assert not stack.up().steps
    assert (stack.jobs["a"]["status"], stack.jobs["a"]["attempts"]) == ("running", 2)


def test_files_go_to_a_host_once_and_a_run_keeps_those_that_it_got(stack):
    (stack.root / "code.py").write_text("one")
    jobs = {name: job(1, files=["code.py"]) for name in "abc"}
    (host,) = on_hosts(stack, jobs, count=1)
    assert len(stack.hosts.uploaded) == 1
    (stack.root / "code.py").write_text("two")
    assert not stack.up().steps
    jobs["d"] = job(1, files=["code.py"])
    stack.up()
    drain(host)
    a, b, c, d = (task.definition.files for task in stack.hosts.history)
    assert len(stack.hosts.uploaded) == 2 and a == b == c != d


def test_a_job_that_moves_keeps_the_files_that_it_was_queued_with(stack):
    (stack.root / "code.py").write_text("one")
    first, _ = on_hosts(stack, {"s": sweep(4, files=["code.py"])}, gpus=1)
    drain(first)
    (stack.root / "code.py").write_text("two")
    stack.up()
    assert first.active_tasks() and len({task.definition.files for task in stack.hosts.history}) == 1


def test_files_that_are_gone_matter_only_to_a_job_that_must_start(stack):
    (stack.root / "code.py").write_text("one")
    jobs = {name: job(1, files=["code.py"]) for name in "abc"}
    (host,) = on_hosts(stack, jobs, count=1, gpus=1)
    stack.finish("a")
    (stack.root / "code.py").unlink()
    assert not stack.up().steps
    jobs["b"]["revision"] = "2"
    assert "code.py" in stack.up(fails=True).text
    drain(host)
    assert [task.state for task in stack.hosts.history] == ["done"] * 3
