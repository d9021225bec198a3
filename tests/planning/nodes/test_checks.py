"""The problems with nodes that stop an operation."""

from contextlib import nullcontext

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


@pytest.mark.parametrize(("failure", "fatal"), [({"broken": True}, False), ({"locked_out": True}, True)])
def test_only_a_refused_key_on_a_cloud_node_stops_an_up(failure, fatal):
    stack = deployed()
    stack.unreachable, stack.probe_failure = {"m1"}, ProbeFailed("it said no", **failure)
    with pytest.raises(GpufleetError, match="pool-0: it said no") if fatal else nullcontext():
        assert stack.plan_capacity().nodes[0].unreachable_since == stack.now
