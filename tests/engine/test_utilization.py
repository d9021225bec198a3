"""What a stack does with a job's `utilization_policy`, and with the jobs that it ends."""

from dataclasses import replace

import pytest

from gpufleet.model.gpu_use import UtilizationPolicy
from tests.rigs.paper_stack import job, ssh_fleet

POLICY = {"min_gpu_utilization": 10, "time_window": "30m"}
REASON = "GPU 0 stayed below the 10% of its utilization_policy for 1800 s"


def end_by_policy(task, seconds_to_stop=0):
    found_at = task.shim.hosts.clock.now() - seconds_to_stop
    task.finish("stopped", REASON, stopped_by="utilization_policy", found_underused_at=found_at)


def test_the_key_reaches_running_and_queued_jobs_and_neither_it_nor_a_sample_restarts_any(stack):
    sweep = job(matrix={"N": "1..2"})
    stack.config |= {"fleets": {"lab": ssh_fleet(stack.add_own_host(1))}, "jobs": {"sweep": sweep}}
    stack.up()
    (first,) = stack.hosts.history
    for written, sent in ((POLICY, UtilizationPolicy(10, 1800)), ("off", None)):
        sweep["utilization_policy"] = written
        stack.up()
        assert first.definition.program.utilization_policy == sent
    sweep["utilization_policy"] = POLICY | {"time_window": "1h"}
    stack.up()
    first.report = replace(first.report, mean_utilization=42.0)
    assert not stack.up().steps and first.active and len(stack.hosts.started) == 1

    end_by_policy(first)
    first.shim.start_queued()
    (second,) = first.shim.active_tasks()
    assert second.definition.program.utilization_policy == UtilizationPolicy(10, 3600)


def test_a_job_that_it_ends_has_failed_for_good_on_all_of_its_nodes(stack):
    lab = ssh_fleet(stack.add_own_host(1), stack.add_own_host(1), placement="cluster")
    jobs = {"a": job(nodes=2, retry=True, utilization_policy=POLICY), "b": job(after="a")}
    stack.config |= {"fleets": {"lab": lab}, "jobs": jobs}
    stack.up()
    end_by_policy(stack.tasks("a")[1])
    stack.up()
    assert not stack.tasks("a")
    del jobs["a"]["utilization_policy"]
    stack.up()
    assert (len(stack.hosts.started), stack.statuses) == (2, {"a": "failed", "b": "skipped"})
    assert stack.jobs["a"]["reason"].endswith(REASON)


@pytest.mark.parametrize(("seconds_to_stop", "is_retried"), [(0, True), (1830, False)])
def test_a_crash_is_retried_unless_the_policy_caused_it_by_stopping_a_peer(
    stack, seconds_to_stop, is_retried
):
    lab = ssh_fleet(stack.add_own_host(1), stack.add_own_host(1), placement="cluster")
    jobs = {"a": job(nodes=2, retry=True, utilization_policy=POLICY, stop_duration="1h")}
    stack.config |= {"fleets": {"lab": lab}, "jobs": jobs}
    stack.up()
    crashes, peer = stack.tasks("a")
    stack.pass_time(3600)
    crashes.exit(1)
    stack.pass_time(1800)
    end_by_policy(peer, seconds_to_stop)
    stack.up()
    assert len(stack.tasks("a")) == 2 * is_retried
    assert stack.jobs["a"]["reason"].endswith(REASON) != is_retried
