"""What a stack does with a job's `utilization_policy`, and with the jobs that it ends."""

from dataclasses import replace

from gpufleet.model.gpu_use import UtilizationPolicy
from tests.rigs.paper_stack import job, ssh_fleet

POLICY = {"min_gpu_utilization": 10, "time_window": "30m"}
REASON = "GPU 0 stayed below the 10% of its utilization_policy for 1800 s"


def end_by_policy(task):
    task.finish("stopped", REASON, stopped_by="utilization_policy")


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
