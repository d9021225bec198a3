"""A fleet or a job with `renamed_from` keeps all that it has."""

import itertools
import json

import pytest

from gpufleet.clouds.errors import AccessDenied
from tests.engine.buying import bare, ids, live
from tests.engine.stories import SMALL, alive, sleeper, starts
from tests.rigs.paper_stack import HOUR, MODES, PaperStack, cloud_fleet, job, ssh_fleet

both_kinds = pytest.mark.parametrize("kind", ["cloud", "ssh"])
both_modes = pytest.mark.parametrize("mode", MODES)
OFFERS = "**gpufleet:Offers::*"


@pytest.fixture
def mode():
    return "Deployment"


@pytest.fixture
def kind():
    return "cloud"


@pytest.fixture
def stack(tmp_path, mode, kind):
    return deployed(tmp_path, mode, kind)


def deployed(folder, mode="Deployment", kind="cloud"):
    """Returns a stack whose fleet `old` has two nodes, with a job that runs and one that is done."""
    stack = PaperStack(folder, mode)
    own = [stack.add_own_host(), stack.add_own_host()] if kind == "ssh" else []
    fleet = ssh_fleet(*own, blocks=4, env={"A": "1"}) if own else cloud_fleet(2, "L4:4", blocks=4)
    stack.config |= {"fleets": {"old": fleet}, "jobs": {"runs": job(3), "ended": job(3)}}
    if (mode, kind) == ("Deployment", "cloud"):
        stack.config["volumes"] = {"data": {"backend": "aws", "region": stack.cloud.region, "size": "10GB"}}
        stack.config["jobs"]["runs"]["volumes"] = ["data:/data"]
    stack.up()
    stack.finish("ended")
    return stack


def rename(stack, old="old", new="new", section="fleets", key=True):
    entry = stack.config[section].pop(old)
    entry.pop("renamed_from", None)
    stack.config[section][new] = {**entry, **({"renamed_from": old} if key else {})}
    return stack.config[section][new]


def possessions(stack):
    """Returns all that a rename must leave as it is."""
    shims = stack.hosts.shims.values()
    on_hosts = [(shim.machine.id, sorted(shim.holders), sorted(shim.mounts)) for shim in shims]
    tasks = [(task.id, task.state, task.exists) for task in stack.hosts.history]
    return on_hosts, tasks, stack.purchases, dict(stack.cloud.volumes)


def assert_settled(stack, before, fleet="new"):
    assert possessions(stack) == before
    assert sorted(stack.nodes) == [f"{fleet}-0", f"{fleet}-1"]
    assert stack.statuses == {"runs": "running", "ended": "done"}
    assert {each["placements"][0]["node"] for each in stack.jobs.values()} == set(stack.nodes)
    assert stack.kinds["Shim"] == 2 and stack.preview().steps == {}


def assert_destroys_all(stack):
    stack.destroy()
    assert stack.cloud.live() == [] and stack.hosts.running() == []
    assert not any(shim.holders for shim in stack.hosts.shims.values())


def cut_up(stack, steps):
    """Kills an `up` once it has taken that many steps. Returns whether it had that many."""
    stack.applied = []
    stack.is_killed = lambda: len(stack.applied) >= steps
    outcome = stack.up(fails=None)
    stack.is_killed = lambda: False
    return bool(outcome.status)


@both_kinds
def test_a_fleet_keeps_its_nodes_with_the_key_left_in_and_once_it_is_removed(stack):
    before, fleet = possessions(stack), rename(stack)
    assert "Fleet old is now new, and keeps its nodes" in stack.preview().text
    stack.up()
    assert_settled(stack, before)
    assert "is now new" not in stack.up().text
    del fleet["renamed_from"]
    assert stack.up().steps == {}
    assert_settled(stack, before)
    assert_destroys_all(stack)


def test_without_the_key_a_new_name_is_a_new_fleet(stack):
    rename(stack, key=False)
    stack.up()
    assert (stack.purchases, stack.machines("old"), stack.hosts.started.count("runs")) == (4, [], 2)


@both_kinds
@pytest.mark.parametrize("then", ["again", "revert", "destroy"])
def test_a_fleets_rename_may_be_cut_at_any_step(tmp_path, kind, then):
    for steps in itertools.count(1):
        stack = deployed(tmp_path / str(steps), kind=kind)
        before = possessions(stack)
        rename(stack)
        was_cut = cut_up(stack, steps)
        assert possessions(stack) == before
        if then == "revert":
            rename(stack, "new", "old", key=False)
        if then != "destroy":
            stack.up()
            assert_settled(stack, before, "old" if then == "revert" else "new")
        assert_destroys_all(stack)
        if not was_cut:
            break
    assert steps > 8


@both_kinds
def test_a_fleet_may_be_renamed_twice_and_go_back_to_its_first_name(stack):
    before = possessions(stack)
    for old, new, key in ("old", "new", True), ("new", "newer", True), ("newer", "old", False):
        rename(stack, old, new, key=key)
        stack.up()
        assert_settled(stack, before, new)


@both_kinds
def test_a_host_that_is_silent_during_the_rename_keeps_its_job(stack):
    before, shim = possessions(stack), stack.tasks("runs")[0].shim
    rename(stack)
    shim.silent = True
    # It answers again just as its old records are deleted.
    stack.is_killed = lambda: setattr(shim, "silent", not any("delete" in step for step in stack.applied))
    stack.up()
    assert stack.jobs["runs"]["placements"][0]["node"] in stack.nodes
    stack.is_killed, shim.silent = lambda: False, False
    stack.up()
    assert_settled(stack, before)


def test_a_rename_while_the_cloud_is_down_loses_nothing_even_if_the_key_then_goes(stack):
    stack.up()
    before, fleet = possessions(stack), rename(stack)
    stack.cloud.always["machines"] = AccessDenied("the login has expired")
    stack.up(fails=True)
    stack.cloud.always.clear()
    del fleet["renamed_from"]
    stack.up()
    assert_settled(stack, before)


def test_a_fleet_that_waits_for_capacity_keeps_its_jobs_through_a_rename(stack):
    stack.config["fleets"]["old"]["retry"] = {"on_events": ["no-capacity"], "duration": 60}
    stack.config["fleets"]["other"] = cloud_fleet("0..1", "H100:1")
    stack.up()
    before, fleet = possessions(stack), rename(stack)
    fleet["nodes"], stack.cloud.sold_out = 3, {"L4"}
    stack.up(fails=True)
    fleet["nodes"] = 2
    stack.up()
    assert_settled(stack, before)


def test_another_job_can_share_a_volume_that_was_mounted_under_the_old_name(stack):
    rename(stack)
    stack.up()
    stack.config["jobs"]["reader"] = job(1, volumes=["data:/data"])
    stack.up()
    assert stack.tasks("reader")[0].shim is stack.tasks("runs")[0].shim


@both_kinds
def test_replacing_offers_after_the_key_is_gone_keeps_the_nodes(stack):
    before, fleet = possessions(stack), rename(stack)
    stack.up()
    del fleet["renamed_from"]
    assert "Offers" in stack.up("--replace", OFFERS).steps["replace"]
    assert_settled(stack, before)
    assert_destroys_all(stack)


def test_a_renamed_fleet_grows_heals_shrinks_and_goes(stack):
    busy, idle = (task.shim for task in sorted(stack.hosts.history, key=lambda task: not task.active))
    fleet = rename(stack)
    fleet["nodes"] = 3
    stack.up()
    assert (sorted(stack.nodes), stack.purchases) == (["new-0", "new-1", "new-2"], 3)
    stack.cloud.preempt(idle)
    stack.up()
    assert (sorted(stack.nodes), stack.purchases) == (["new-0", "new-1", "new-2"], 4)
    fleet["nodes"] = "0..3"
    stack.pass_time(2 * HOUR)
    stack.up()
    assert (stack.machines("old"), stack.machines("new")) == ([busy], [])
    assert sorted(stack.hosts.started) == ["ended", "runs"]
    stack.config |= {"fleets": {}, "jobs": {}}
    stack.up()
    assert stack.cloud.live() == []


def test_a_later_fleet_may_take_the_old_name(stack):
    fleet = rename(stack)
    stack.up()
    first = ids(stack)
    del fleet["renamed_from"]
    stack.config["fleets"]["old"] = dict(fleet)
    stack.up()
    assert first.items() < ids(stack).items() and len(set(ids(stack).values())) == 4
    assert len(stack.cloud.live()) == 4 and stack.preview().steps == {}

    del stack.config["fleets"]["old"]
    fleet["renamed_from"] = "old"
    assert "old and new both have nodes, and fleets can't be merged" in stack.up(fails=True).text
    del fleet["renamed_from"]
    stack.up()
    assert {machine.ref.id for machine in stack.cloud.live()} == set(first.values())
    assert sorted(stack.hosts.started) == ["ended", "runs"]


def test_machines_that_a_killed_up_bought_under_the_old_name_are_kept(tmp_path):
    stack = PaperStack(tmp_path, "Deployment")
    stack.config |= {"fleets": {"old": cloud_fleet(2)}, "jobs": {"a": job()}}
    stack.cloud.boot_seconds, stack.is_killed = 300, lambda: stack.purchases > 0
    started = stack.clock.now()
    stack.up(fails=True)
    stack.clock.elapsed -= stack.clock.now() - started  # so they are still booting
    stack.is_killed = lambda: False
    rename(stack)
    assert "Waiting for new-0" in stack.up().text
    assert (sorted(stack.nodes), stack.purchases, stack.statuses) == (["new-0", "new-1"], 2, {"a": "running"})
    assert stack.preview().steps == {}


def test_the_key_saves_a_busy_node_after_a_rename_without_it_has_failed(stack):
    fleet, stack.cloud.sold_out = rename(stack, key=False), {"L4"}
    stack.up(fails=True)
    fleet["renamed_from"], stack.cloud.sold_out = "old", set()
    stack.up()
    assert (len(stack.cloud.live()), sorted(stack.hosts.started)) == (2, ["ended", "runs"])


@pytest.mark.parametrize(
    ("fleets", "error"),
    [
        ({"old": cloud_fleet(2, "L4:4"), "new": cloud_fleet(1, renamed_from="old")}, "is still declared"),
        ({name: cloud_fleet(2, "L4:4", renamed_from="old") for name in "ab"}, "Only one can take its place"),
        ({"new": {"local": True, "renamed_from": "old"}}, "only one of old and new is a cloud fleet"),
    ],
)
def test_a_bad_use_is_refused_and_changes_nothing(stack, fleets, error):
    before, stack.config["fleets"] = possessions(stack), fleets
    assert error in stack.up(fails=True).text
    assert possessions(stack) == before


@both_kinds
@pytest.mark.parametrize("mode", ["Scheduler"])
def test_a_fleet_that_is_a_component_refuses_the_key_and_loses_nothing(stack):
    before = possessions(stack)
    rename(stack)
    assert "`renamed_from` works only in a Deployment" in stack.up(fails=True).text
    rename(stack, "new", "old", key=False)
    stack.up()
    assert_settled(stack, before, "old")


@pytest.mark.parametrize("backend", ["aws", "gcp", "azure"])
def test_a_cluster_keeps_its_machines_and_its_group_and_grows_there(backend, request, cloud_project):
    rig = request.getfixturevalue(backend)
    project = cloud_project(rig, fleets={"old": bare(2, "H100:8", placement="cluster")})
    project.up()
    first, [group], made = live(rig), rig.groups(), len(rig.everything())

    fleet = rename(project)
    fleet["tags"] = {"team": "vision"}
    project.up()
    assert (live(rig), rig.groups(), len(rig.everything())) == (first, [group], made)
    assert [machine.tags["team"] for machine in rig.machines()] == ["vision"] * 2

    del fleet["renamed_from"]
    fleet["nodes"] = 3
    project.up()
    assert first < live(rig) == set(ids(project).values()) and rig.groups() == [group]
    assert [machine.group for machine in rig.machines()] == [group.id] * 3
    assert sum(helper.kind == "scale-set" for helper in rig.helpers()) == (backend == "azure")
    assert project.preview().steps == {}

    project.config["fleets"] = {}
    project.up()
    assert (rig.machines(), rig.groups()) == ([], [])


def rename_jobs(stack):
    return [rename(stack, name, f"{name}-2", "jobs") for name in ("runs", "ended")]


@both_modes
def test_jobs_keep_their_runs_with_the_key_left_in_and_once_it_is_removed(stack):
    before, entries = possessions(stack), rename_jobs(stack)
    for _ in range(2):
        stack.up()
        assert (possessions(stack), stack.statuses) == (before, {"runs-2": "running", "ended-2": "done"})
    for entry in entries:
        del entry["renamed_from"]
    assert stack.up().steps == {}
    stack.hosts.history[stack.hosts.started.index("runs")].exit()
    stack.up()
    assert (len(stack.hosts.history), stack.statuses) == (2, {"runs-2": "done", "ended-2": "done"})


@both_modes
def test_a_finished_job_whose_node_is_gone_stays_finished_under_its_new_name(stack):
    stack.up()
    stack.cloud.preempt(stack.hosts.history[stack.hosts.started.index("ended")].shim)
    stack.up()
    rename_jobs(stack)
    stack.up()
    assert (len(stack.hosts.history), stack.statuses["ended-2"]) == (2, "done")


@both_modes
def test_a_job_that_is_renamed_and_edited_starts_again_once(stack):
    for entry in rename_jobs(stack):
        entry["commands"] = ["train longer"]
    for _ in range(2):
        stack.up()
        assert sorted(stack.hosts.started) == ["ended", "ended-2", "runs", "runs-2"]
        assert sorted(job for _, job in stack.hosts.running()) == ["ended-2", "runs-2"]
    assert [task.exists for task in stack.hosts.history] == [False, False, True, True]


@both_modes
def test_a_renamed_job_on_a_silent_host_is_not_started_elsewhere(tmp_path, mode):
    stack = deployed(tmp_path, mode, "ssh")
    before, shim = possessions(stack), stack.tasks("runs")[0].shim
    entries, shim.silent = rename_jobs(stack), True
    stack.up()
    del entries[0]["renamed_from"]
    shim.silent = False
    stack.up()
    assert (possessions(stack), stack.statuses) == (before, {"runs-2": "running", "ended-2": "done"})


@both_modes
@pytest.mark.parametrize("then", ["again", "revert"])
def test_a_jobs_rename_may_be_cut_short(tmp_path, mode, then):
    for calls in itertools.count(0, 6):
        stack = deployed(tmp_path / str(calls), mode, "ssh")
        before, names, counter = possessions(stack), ["runs-2", "ended-2"], itertools.count()
        rename_jobs(stack)
        stack.is_killed = lambda counter=counter, calls=calls: next(counter) >= calls
        was_cut = stack.up(fails=None).status
        stack.is_killed = lambda: False
        if then == "revert":
            names = ["runs", "ended"]
            for name in names:
                rename(stack, f"{name}-2", name, "jobs", key=False)
        stack.up()
        assert (possessions(stack), [stack.statuses[name] for name in names]) == (before, ["running", "done"])
        if not was_cut:
            break
    assert calls > 30


@both_modes
def test_a_later_job_may_take_the_old_name(stack):
    entry = rename(stack, "ended", "ended-2", "jobs")
    stack.up()
    del entry["renamed_from"]
    stack.config["jobs"]["ended"] = dict(entry)
    stack.up()
    assert stack.statuses == {"runs": "running", "ended": "running", "ended-2": "done"}
    assert [task.exists for task in stack.hosts.history] == [True] * 3


@pytest.mark.real_engine
def test_the_cli_reads_jobs_after_they_and_their_fleet_are_renamed(project, tmp_path):
    runs, ended = sleeper(tmp_path, "runs"), {"commands": ["echo result"], "resources": SMALL}
    runs["commands"].insert(0, "echo progress")
    project.config |= {
        "fleets": {"old": {"local": True, "blocks": 2}},
        "jobs": {"runs": runs, "ended": ended},
    }
    project.up()
    [pid] = starts(tmp_path, "runs")
    assert project.cli("logs", "ended", "-f").stdout == "result\n"

    rename(project)
    rename_jobs(project)
    project.up()
    assert starts(tmp_path, "runs") == [pid] and alive(pid)
    assert [project.cli("logs", name).stdout for name in ("runs-2", "ended-2")] == ["progress\n", "result\n"]
    status = json.loads(project.cli("status", "--json").stdout)
    assert {name: each["status"] for name, each in status["jobs"].items()} == {
        "runs-2": "running",
        "ended-2": "done",
    }
    assert [node["reason"] for node in status["fleets"]["new"]["nodes"]] == ["runs runs-2"]

    project.destroy()
    assert not alive(pid)


def test_a_job_with_a_secret_in_its_env_is_renamed_and_back_with_no_restart(tmp_path):
    stack = PaperStack(tmp_path, "Deployment")
    stack.config |= {"fleets": {"lab": ssh_fleet(stack.add_own_host())}, "jobs": {"a": job()}}
    stack.set_secret("jobs.a.env.TOKEN", "hunter2")
    stack.up()
    keys = stack.config["jobs"]["a"]
    for jobs in {"b": {**keys, "renamed_from": "a"}}, {"b": keys}, {"a": keys}:
        stack.config["jobs"] = jobs
        stack.up()
        assert (stack.hosts.started, stack.statuses) == (["a"], dict.fromkeys(jobs, "running"))
