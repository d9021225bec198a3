"""Nodes as the scheduler is given them."""

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.model.access import Hop, Route
from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.nodes import Node
from gpufleet.planning.jobs.snapshot import total_blocks


def test_a_host_that_does_not_divide_is_named_with_both_counts():
    node = Node("lab-0", "lab", blocks=4, route=Route(Hop("gpu1", "me")), facts=HostFacts(Shape(6, 1024)))
    with pytest.raises(GpufleetError, match="gpu1:22: 6 CPUs and 0 GPUs cannot be split into 4"):
        total_blocks(node)
