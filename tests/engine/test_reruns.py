"""A job starts again only for a cause, whatever became of the deploys between its start and now."""

import pytest

from gpufleet.clouds.errors import AccessDenied
from gpufleet.hosts.errors import Unreachable
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import HOUR, ONE_UNTIL_IDLE, cloud_fleet, job, ssh_fleet


def run_on_one_node(stack, nodes=ONE_UNTIL_IDLE):
    stack.config |= {"fleets": {"pool": cloud_fleet(nodes)}, "jobs": {"a": job()}}
    stack.up()


def finish_and_release(stack):
    """Leaves the stack with a job that is known to be done, and no machine."""
    run_on_one_node(stack)
    stack.finish("a")
    stack.up()
    stack.pass_time(2 * HOUR)
    stack.up()
    assert (stack.statuses, stack.machines("pool")) == ({"a": "done"}, [])


def fail_to_replace_the_node(stack):
    """Leaves the job running on its L4, after an `up` that could not buy an H100."""
    run_on_one_node(stack)
    stack.config["fleets"]["pool"], stack.cloud.sold_out = cloud_fleet(1, "H100:1"), {"H100"}
    stack.up(fails=True)
    stack.cloud.sold_out = set()
    assert stack.hosts.running() == [(stack.machines("pool")[0].machine.id, "a")]


def test_a_job_that_ends_after_a_failed_replacement_does_not_run_on_the_new_node(stack):
    fail_to_replace_the_node(stack)
    stack.finish("a")
    stack.up()
    assert (stack.hosts.started, stack.statuses) == (["a"], {"a": "done"})
    assert [shim.shape.gpus[0].name for shim in stack.machines("pool")] == ["H100"]


def test_a_node_whose_failed_replacement_was_reverted_is_released_once_idle(stack):
    fail_to_replace_the_node(stack)
    stack.finish("a")
    stack.config["fleets"]["pool"] = cloud_fleet(ONE_UNTIL_IDLE)
    stack.up()
    stack.pass_time(2 * HOUR)
    stack.up()
    assert (stack.machines("pool"), stack.purchases) == ([], 1)
    assert (stack.hosts.started, stack.statuses) == (["a"], {"a": "done"})


@only_a_deployment
@pytest.mark.parametrize("fault", ["sold out", "denied"])
def test_reverting_an_edit_whose_launch_failed_buys_and_starts_nothing(stack, fault):
    finish_and_release(stack)
    stack.config["jobs"]["a"] = job(commands=["train longer"])
    if fault == "sold out":
        stack.cloud.sold_out = {"L4"}
    else:
        stack.cloud.always["launch"] = AccessDenied("launching is denied")
    stack.up(fails=None)
    stack.config["jobs"]["a"], stack.cloud.sold_out, stack.cloud.always = job(), set(), {}
    for _ in range(2):
        stack.up()
        assert (stack.purchases, stack.hosts.started, stack.statuses) == (1, ["a"], {"a": "done"})


def test_reverting_an_edit_that_had_to_wait_keeps_the_finished_run_and_its_files(stack):
    stack.config |= {"fleets": {"lab": ssh_fleet(stack.add_own_host(1))}, "jobs": {"a": job()}}
    stack.up()
    (first,) = stack.tasks("a")
    stack.finish("a")
    stack.config["jobs"]["b"] = job()
    stack.up()
    stack.config["jobs"]["a"] = job(commands=["train longer"])
    stack.up()
    assert stack.statuses == {"a": "pending", "b": "running"}

    stack.config["jobs"]["a"] = job()
    stack.up()
    stack.finish("b")
    stack.up()
    assert (stack.hosts.started, stack.statuses) == (["a", "b"], {"a": "done", "b": "done"})
    assert first.exists


def test_a_job_that_ends_while_its_nodes_replacement_boots_stays_done(stack):
    run_on_one_node(stack, nodes=1)
    stack.config["fleets"]["pool"] = cloud_fleet(1, "H100:1")
    stack.cloud.on_purchase = lambda machine: stack.finish("a")
    for _ in range(2):
        stack.up()
        assert (stack.hosts.started, stack.statuses) == (["a"], {"a": "done"})
    assert [shim.shape.gpus[0].name for shim in stack.machines("pool")] == ["H100"]


@pytest.mark.parametrize("with_another_node", [True, False])
def test_a_job_whose_end_is_first_seen_as_its_idle_node_is_released_stays_done(stack, with_another_node):
    run_on_one_node(stack)
    if with_another_node:
        stack.config["fleets"]["lab"] = ssh_fleet(stack.add_own_host())
        stack.up()
    stack.finish("a")
    stack.pass_time(2 * HOUR)
    stack.up()
    assert (stack.machines("pool"), stack.statuses) == ([], {"a": "done"})
    assert stack.up().steps == {}
    assert (stack.purchases, stack.hosts.started) == (1, ["a"])


@pytest.mark.parametrize("kind", ["Offers", "Schedule"])
def test_replacing_a_plan_forgets_no_finished_job(stack, kind):
    finish_and_release(stack)
    stack.config["fleets"]["lab"] = ssh_fleet(stack.add_own_host())
    stack.up()
    assert stack.up("--replace", f"**:{kind}::**").steps_of(kind)["replace"]
    stack.up()
    assert (stack.hosts.started, stack.statuses) == (["a"], {"a": "done"})


@only_a_deployment
def test_replacing_the_capacity_plan_buys_nothing_for_a_finished_job(stack):
    stack.config |= {"fleets": {"pool": cloud_fleet("0..1")}, "jobs": {"a": job()}}
    stack.up()
    stack.finish("a")
    stack.pass_time(2 * HOUR)
    stack.up()
    assert stack.up("--replace", "**:Offers::**").steps_of("Offers")["replace"]
    assert (stack.purchases, stack.machines("pool")) == (1, [])


def test_a_destroy_that_fails_at_the_terminate_forgets_no_finished_job(stack):
    run_on_one_node(stack, nodes=1)
    stack.finish("a")
    stack.up()
    stack.cloud.always["terminate"] = AccessDenied("terminating is denied")
    stack.destroy(fails=True)
    stack.cloud.always.clear()
    stack.up()
    assert (stack.purchases, stack.hosts.started, stack.statuses) == (1, ["a"], {"a": "done"})


@only_a_deployment
@pytest.mark.parametrize("silent", ["a", "b", "c", "d"])
def test_nothing_is_bought_or_started_for_the_jobs_of_a_silent_node(stack, silent):
    """These jobs have several placements that are equally good, so two solves may well differ."""
    stack.config["fleets"] = {
        "pool": cloud_fleet("0..9", "L4:4", blocks="auto"),
        "lab": ssh_fleet(stack.add_own_host(), blocks=4),
    }
    stack.config["jobs"] = {"a": job(2), "b": job(2), "c": job(4), "d": job(1)}
    stack.up()
    stack.tasks(silent)[0].shim.silent = True
    for _ in range(2):
        stack.up()
        assert (stack.purchases, sorted(stack.hosts.started)) == (2, ["a", "b", "c", "d"])


def test_a_new_variable_of_a_fleet_restarts_only_its_running_jobs(stack):
    lab = ssh_fleet(stack.add_own_host(), blocks=4)
    stack.config |= {"fleets": {"lab": lab}, "jobs": {name: job() for name in ("seen", "unseen", "busy")}}
    stack.up()
    stack.finish("seen")
    stack.up()
    stack.finish("unseen")
    lab["env"] = {"CACHE": "/scratch"}
    stack.up()
    assert sorted(stack.hosts.started) == ["busy", "busy", "seen", "unseen"]
    assert stack.statuses == {"busy": "running", "seen": "done", "unseen": "done"}
    assert [task.variable("CACHE") for task in stack.tasks("busy")] == ["/scratch"]


def test_a_job_placed_after_an_edit_of_blocks_shares_no_gpu_or_port_with_an_older_one(stack):
    lab = ssh_fleet(stack.add_own_host(8), blocks=8)
    stack.config |= {"fleets": {"lab": lab}, "jobs": {"a": job(), "b": job()}}
    stack.up()
    on_gpu = {task.share.gpus: task for task in stack.hosts.history}
    on_gpu[0,].exit()
    lab["blocks"], stack.config["jobs"]["new"] = 2, job(4)
    stack.up()
    old, (new,) = on_gpu[1,], stack.tasks("new")
    assert old.active and new.share.gpus == (4, 5, 6, 7)
    assert old.variable("MASTER_PORT") != new.variable("MASTER_PORT")


def run_on_two_hosts(stack, **keys):
    lab = ssh_fleet(stack.add_own_host(1), stack.add_own_host(1), placement="cluster")
    stack.config |= {"fleets": {"lab": lab}, "jobs": {"a": job(nodes=2, retry=True, **keys)}}
    stack.up()


def test_a_multi_node_job_that_failed_early_and_then_ran_for_days_is_retried_after_a_reboot(stack):
    run_on_two_hosts(stack)
    stack.tasks("a")[0].exit(1)
    stack.up()
    assert len(stack.hosts.started) == 4
    stack.pass_time(5 * 24 * HOUR)
    stack.tasks("a")[0].shim.reboot()
    stack.up()
    assert (len(stack.hosts.started), len(stack.tasks("a")), stack.statuses) == (6, 2, {"a": "running"})


def test_a_multi_node_job_is_not_retried_after_its_max_duration(stack):
    run_on_two_hosts(stack, max_duration="10m")
    stack.pass_time(11 * 60)
    stack.up()
    assert (len(stack.hosts.started), stack.statuses) == (2, {"a": "failed"})


def test_the_reason_of_a_multi_node_retry_that_waits_does_not_grow(stack):
    run_on_two_hosts(stack)
    failed, unseen = stack.tasks("a")
    failed.exit(1)
    unseen.shim.silent = True
    reasons = []
    for _ in range(3):
        stack.up()
        reasons.append(stack.jobs["a"]["reason"])
    assert reasons[0] and reasons == reasons[:1] * 3
    assert len(stack.hosts.started) == 2


def test_replacing_any_record_stops_and_deletes_nothing(stack):
    stack.config["fleets"] = {
        "pool": cloud_fleet(1, "L4:4", blocks=4, placement="cluster"),
        "lab": ssh_fleet(stack.add_own_host(), blocks=4),
    }
    jobs = {f"{fleet}-{end}": job(fleets=fleet) for fleet in ("pool", "lab") for end in ("busy", "done")}
    stack.config["jobs"] = jobs
    if stack.mode == "Deployment":
        stack.config["volumes"] = {"data": {"backend": "aws", "region": stack.cloud.region, "size": "10GB"}}
        jobs["pool-busy"]["volumes"] = ["data:/data"]
    stack.up()
    stack.finish("pool-done")
    stack.finish("lab-done")
    stack.up()

    def books():
        cloud, tasks = stack.cloud, [(task.job, task.state, task.exists) for task in stack.hosts.history]
        return tasks, cloud.live(), dict(cloud.volumes), dict(cloud.placement), stack.statuses

    before = books()
    for kind in sorted(set(stack.kinds) - {"Claim"}):
        assert stack.up("--replace", f"**:{kind}::**").steps_of(kind)["replace"]
        assert books() == before, kind


@pytest.mark.parametrize("mode", ["Deployment"])  # a Fleet is not told that a Scheduler's job was removed
def test_a_fleet_that_shrinks_as_a_job_is_removed_gives_up_that_jobs_node(stack):
    stack.config |= {"fleets": {"f": cloud_fleet(2)}, "jobs": {"a": job(), "b": job()}}
    stack.up()
    on_node = {job["placements"][0]["node"]: name for name, job in stack.jobs.items()}
    (kept,) = stack.tasks(on_node["f-1"])
    del stack.config["jobs"][on_node["f-0"]]
    stack.config["fleets"]["f"]["nodes"] = 1
    stack.up()
    assert (list(stack.nodes), stack.machines("f")) == (["f-1"], [kept.shim])
    assert kept.active and len(stack.hosts.started) == 2


@only_a_deployment
def test_a_job_stops_with_its_removed_host_although_no_other_node_can_be_bought(stack):
    own, stack.cloud.sold_out = stack.add_own_host(), {"L4"}
    stack.config |= {"fleets": {"pool": cloud_fleet(1), "lab": ssh_fleet(own)}, "jobs": {"a": job()}}
    stack.up(fails=True)
    del stack.config["fleets"]["lab"]
    stack.up(fails=True)
    assert (stack.hosts.started, stack.tasks("a")) == (["a"], [])


def test_a_removed_job_is_erased_although_the_up_that_sent_it_was_killed(stack):
    own = stack.add_own_host()
    stack.config |= {"fleets": {"lab": ssh_fleet(own)}, "jobs": {"a": job()}}
    stack.is_killed = lambda: bool(stack.hosts.started)
    stack.up(fails=True)
    stack.is_killed, stack.config["jobs"] = lambda: False, {}
    stack.up()
    assert (own.tasks, stack.up().steps) == ({}, {})


@pytest.mark.parametrize("mode", ["Deployment"])  # each ShimDeploy is an owner of its own
def test_a_destroy_removes_the_shim_of_a_host_that_was_given_up_and_listed_again(stack):
    first, second = stack.add_own_host(), stack.add_own_host()
    stack.config["fleets"] = {"lab": ssh_fleet(first, second)}
    stack.up()
    second.silent, stack.config["fleets"] = True, {"lab": ssh_fleet(first)}
    stack.up()
    second.silent, stack.config["fleets"] = False, {"lab": ssh_fleet(first), "other": ssh_fleet(second)}
    stack.up()
    assert len(second.holders) == 2
    stack.destroy()
    assert not first.holders and not second.holders


def test_a_job_whose_new_run_is_in_doubt_can_be_removed(stack):
    def freeze(shim, call):
        shim.silent |= call == "deliver"

    hosts = stack.add_own_host(), stack.add_own_host()
    stack.config |= {"fleets": {"lab": ssh_fleet(*hosts)}, "jobs": {"a": job(instances=["lab-0"])}}
    stack.up()
    stack.finish("a")
    stack.config["jobs"]["a"], stack.hosts.before_call = job(instances=["lab-1"], revision="2"), freeze
    stack.up()
    del stack.config["jobs"]["a"]
    stack.up()
    assert (stack.hosts.started, stack.statuses) == (["a"], {})


def test_a_finished_job_that_is_put_back_after_a_failed_release_stays_finished(stack):
    fleets = {"lab": ssh_fleet(stack.add_own_host()), "pool": cloud_fleet(ONE_UNTIL_IDLE)}
    jobs = {"a": job(fleets="lab")}
    stack.config |= {"fleets": fleets, "jobs": jobs}
    stack.up()
    stack.finish("a")
    stack.pass_time(2 * HOUR)
    stack.config["jobs"], stack.cloud.always["terminate"] = {}, AccessDenied("terminating is denied")
    stack.up(fails=True)
    stack.config["jobs"], stack.cloud.always = jobs, {}
    stack.up()
    assert (stack.hosts.started, stack.statuses) == (["a"], {"a": "done"})


def test_a_run_in_doubt_on_a_removed_host_is_stopped_before_its_job_starts_elsewhere(stack):
    calls = []
    first, second = stack.add_own_host(), stack.add_own_host()
    stack.config |= {"fleets": {"lab": ssh_fleet(first, second)}, "jobs": {"a": job()}}
    stack.is_killed = lambda: bool(stack.hosts.started)
    stack.up(fails=True)
    assert first.tasks

    def kill_before_stop(shim, call):
        if call == "stop":
            calls.append(call)
            raise Unreachable("the update was killed")

    stack.config["fleets"] = {"lab": ssh_fleet(second)}
    stack.is_killed, stack.hosts.before_call = lambda: bool(calls), kill_before_stop
    stack.up(fails=True)
    stack.is_killed, stack.hosts.before_call = lambda: False, lambda shim, call: calls.append((shim, call))
    stack.up()
    assert calls.index((first, "stop")) < calls.index((second, "deliver"))
