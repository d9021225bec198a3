"""What `gpufleet costs` reports of a stack on paper, where every time is known."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.hosts.probe import probe_hosts
from gpufleet.resources.support.session import Session
from gpufleet.views.spending import in_hundredths, spending
from pulumi_gpufleet.cli.costs import cost_report, cost_table
from pulumi_gpufleet.cli.support.usage import gather_usage
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import HOUR, ONE_UNTIL_IDLE, cloud_fleet, job, ssh_fleet

MINUTES_OF_BOOTS = 2 * 4 / 60  # in dollars, at $4 an hour


@pytest.fixture
def spent(stack, monkeypatch):
    """Returns what the stack has spent, and the warnings."""
    monkeypatch.setenv("XDG_STATE_HOME", str(stack.archive_folder.parents[1]))

    def gather(by="job", since=None):
        deployed, now = stack.deployed, stack.clock.now()
        probes = probe_hosts([node for _, node in deployed.nodes.values()], {}, 1, stack.hosts.connect)
        session, start = Session(stack.clock, lambda *_: stack.cloud), now - since if since else 0
        usage = gather_usage(deployed, probes, session, start)
        return spending(usage.machines, usage.uses, by, start, now), usage.warnings

    return gather


@pytest.fixture
def costs(spent):
    """Returns each row's dollars and GPU-hours by name, and the warnings."""

    def report(by="job", since=None):
        amounts, warnings = spent(by, since)
        told = cost_report(amounts)
        rows = {row["name"]: row for row in told["rows"]} | {"idle": told["idle"]}
        for unit in ("dollars", "gpu_hours"):
            assert sum(row[unit] for row in rows.values()) == pytest.approx(told["total"][unit])
        return {name: (row["dollars"], row["gpu_hours"]) for name, row in rows.items()}, warnings

    return report


def about(dollars, gpu_hours):
    return pytest.approx((dollars, gpu_hours), abs=MINUTES_OF_BOOTS)


def two_jobs_for_three_hours(stack, **keys):
    """On a node of four GPUs for $4 an hour, `big` has two for three hours and `small` one for the first."""
    pool = cloud_fleet(ONE_UNTIL_IDLE, "L4:4", blocks=4, tags={"team": "vision"}, **keys)
    stack.config |= {"fleets": {"pool": pool}, "jobs": {"big": job(2), "small": job(1)}}
    stack.up()
    for name, hours in (("small", 1), ("big", 2)):
        stack.pass_time(hours * HOUR)
        stack.finish(name)


def test_the_figures_are_the_same_on_the_host_with_the_node_off_and_with_it_gone(stack, costs):
    two_jobs_for_three_hours(stack)
    assert costs() == ({"big": (6, 6), "small": (1, 1), "idle": about(5, 5)}, [])
    stack.pass_time(HOUR)
    stack.pass_time(9 * HOUR)
    rows, warnings = costs()
    assert sum(dollars for dollars, _ in rows.values()) == pytest.approx(16, abs=MINUTES_OF_BOOTS)
    assert warnings == ["pool-0 does not answer, so some of its runs may count as idle time."]

    stack.up()
    stack.pass_time(5 * HOUR)
    assert costs() == ({"big": (6, 6), "small": (1, 1), "idle": about(9, 9)}, [])
    assert costs("fleet")[0] == {"pool": (7, 7), "idle": about(9, 9)}
    assert costs("tag")[0] == {"team=vision": (7, 7), "idle": about(9, 9)}
    assert costs(since=16 * HOUR)[0] == {"big": about(2, 2), "idle": about(6, 6)}


def test_the_shim_tells_when_a_node_went_off_where_its_cloud_does_not(stack, costs):
    two_jobs_for_three_hours(stack)
    stack.pass_time(HOUR)
    (vm,) = stack.cloud.live()
    stack.cloud.vms[vm.ref.id] = replace(vm, stopped_at=None)
    stack.pass_time(9 * HOUR)
    assert "estimate" in costs()[1][-1]
    stack.up()
    assert costs() == ({"big": (6, 6), "small": (1, 1), "idle": about(9, 9)}, [])


def test_the_time_off_is_not_billed_for_a_node_that_was_started_by_hand(stack, costs):
    two_jobs_for_three_hours(stack)
    stack.pass_time(HOUR)
    stack.pass_time(48 * HOUR)
    stack.cloud.start_machine(stack.machines("pool")[0])
    stack.up()
    assert costs() == ({"big": (6, 6), "small": (1, 1), "idle": about(9, 9)}, [])


def test_a_machine_that_left_the_listing_long_ago_counts_until_it_was_last_seen(stack, costs):
    two_jobs_for_three_hours(stack)
    stack.up()
    stack.cloud.preempt(stack.machines("pool")[0])
    stack.cloud.vms.clear()
    stack.pass_time(72 * HOUR)
    for _ in range(2):
        rows, warnings = costs()
        assert rows == {"big": (6, 6), "small": (1, 1), "idle": about(5, 5)} and "estimate" in warnings[0]
        stack.up(fails=None)


@only_a_deployment
def test_a_machine_that_no_later_deploy_saw_still_counts(stack, costs):
    two_jobs_for_three_hours(stack)
    stack.cloud.preempt(stack.machines("pool")[0])
    stack.cloud.vms.clear()
    stack.config |= {"fleets": {"lab": ssh_fleet(stack.add_own_host())}, "jobs": {}}
    stack.up()
    rows, warnings = costs()
    assert rows.keys() == {"idle"} and "pool-0" in warnings[0]


@only_a_deployment
@pytest.mark.parametrize("keeps_a_host", [True, False])
def test_runs_are_archived_and_count_when_all_jobs_go_with_the_last_cloud_fleet(stack, costs, keeps_a_host):
    two_jobs_for_three_hours(stack)
    fleets = {"lab": ssh_fleet(stack.add_own_host())} if keeps_a_host else {}
    stack.config |= {"fleets": fleets, "jobs": {}, "backends": {}}
    (stack.root / "blocked").touch()
    stack.config["archive"] = str(stack.root / "blocked/archive")
    for _ in range(2):
        assert "could not be archived" in stack.up(fails=True).text and stack.cloud.live()
    del stack.config["archive"]
    stack.up()
    assert not stack.cloud.live() and not stack.preview().steps
    assert costs() == ({"big": (6, 6), "small": (1, 1), "idle": about(5, 5)}, [])


@pytest.mark.parametrize("mode", ["Scheduler"])
def test_the_runs_on_a_removed_fleet_component_count_as_gpu_hours(stack, costs):
    two_jobs_for_three_hours(stack)
    stack.config |= {"fleets": {"lab": ssh_fleet(stack.add_own_host())}, "jobs": {}}
    stack.up()
    rows, (warning,) = costs()
    assert rows == {"big": (0, 6), "small": (0, 1), "idle": (0, 0)} and "price of pool-0" in warning


def test_every_run_and_attempt_counts_and_an_own_host_costs_only_gpu_hours(stack, costs):
    sweep = job(2, matrix={"N": "1..2"}, retry=True)
    stack.config |= {"fleets": {"lab": ssh_fleet(stack.add_own_host(), blocks=4)}, "jobs": {"sweep": sweep}}
    stack.up()
    stack.pass_time(HOUR)
    stack.hosts.history[0].exit(1)
    stack.pass_time(HOUR)
    sweep["revision"] = "2"
    stack.up()
    stack.pass_time(HOUR)
    assert costs() == ({"sweep": (0, 12), "idle": (0, 0)}, [])
    assert costs("fleet")[0] == {"lab": (0, 12), "idle": (0, 0)}


@only_a_deployment
def test_utilization_is_weighted_by_gpu_time_and_what_is_unknown_is_left_out(stack, spent):
    pool = cloud_fleet(ONE_UNTIL_IDLE, "L4:4", blocks=4, tags={"team": "vision"})
    stack.config |= {"fleets": {"pool": pool}, "jobs": {"big": job(2), "none": job(1), "unused": job(1)}}
    stack.up()
    stack.pass_time(HOUR)
    for name, mean in (("big", 90.0), ("unused", 0.0)):
        (task,) = stack.tasks(name)
        task.report = replace(task.report, mean_utilization=mean)

    def means(by):
        told = cost_report(spent(by)[0])
        rows = {row["name"]: row for row in told["rows"]} | {"total": told["total"]}
        return {name: (row["mean_utilization"], row["sampled_gpu_hours"]) for name, row in rows.items()}

    by_job = {"big": (90, 2), "none": (None, 0), "unused": (0, 1), "total": (60, 3)}
    assert (means("job"), means("fleet")["pool"], means("tag")["team=vision"]) == (by_job, (60, 3), (60, 3))
    _, *rows, _, total = cost_table(spent()[0], "JOB")
    assert [row.split()[-1] for row in rows] == ["90%", "unknown", "0%", "-"]
    assert total.endswith("GPU-hours. Jobs used their GPUs at 60%.")
    assert cost_table(spent("fleet")[0], "FLEET")[1].endswith("60% in 3.00 GPU-hours")

    for name in stack.config["jobs"]:
        stack.finish(name)
    stack.up()
    stack.machines("pool")[0].silent = True
    assert means("job") == by_job
    stack.machines("pool")[0].silent = False
    stack.config |= {"fleets": {"lab": ssh_fleet(stack.add_own_host())}, "jobs": {"next": job(4)}}
    stack.up()
    assert not stack.cloud.live()
    assert means("job").items() >= by_job.items()


@given(st.lists(st.floats(0, 1e6), max_size=30))
def test_rounded_rows_add_up_and_each_is_within_a_cent(values):
    cents = in_hundredths(values)
    assert sum(cents) == round(sum(values) * 100)
    assert all(abs(each - value * 100) <= 1 for each, value in zip(cents, values, strict=True))
