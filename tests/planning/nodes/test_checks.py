"""The problems with nodes that stop an operation."""

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.model.nodes import ProbeFailed
from tests.planning.simulated_stack import deployed, job


def test_a_node_that_is_unlisted_but_answers_means_the_wrong_account():
    stack = deployed(job("a"))
    listed, stack._nodes = stack._nodes, lambda desired: hidden(desired)

    def hidden(desired):
        machines, stack.machines = stack.machines, {}
        try:
            return listed(desired)
        finally:
            stack.machines = machines

    with pytest.raises(GpufleetError, match="is running, but aws does not list it"):
        stack.plan_capacity()


@pytest.mark.parametrize(
    ("failure", "faults"), [({"broken": True}, ()), ({"locked_out": True}, ("pool-0: it said no",))]
)
def test_only_a_refused_key_on_a_cloud_node_is_a_fault(failure, faults):
    stack = deployed()
    stack.unreachable, stack.probe_failure = {"m1"}, ProbeFailed("it said no", **failure)
    plan = stack.plan_capacity()
    assert (plan.faults, plan.nodes[0].unreachable_since) == (faults, stack.now)
