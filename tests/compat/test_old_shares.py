"""The first release took hosts for larger than they are. Its jobs still hold only their own blocks."""

import pytest

from gpufleet.model.hardware import Cpu, Gpu, HostFacts, Shape
from gpufleet.model.nodes import Node
from gpufleet.planning.jobs.snapshot import layout_of
from gpufleet.shim.shares import busy_blocks, pick_share
from tests.shim.test_flexible_shares import asks

GPUS = tuple(Gpu("nvidia", "H100", 81559, index=index) for index in range(4))
# Block 1 of 4, of 64 CPUs and 1 TiB.
OLD = {"blocks": [1], "gpus": [1], "cpus": list(range(16, 32)), "memory_mib": 1 << 18, "whole_host": False}


def layout(cpus, memory_mib, blocks):
    facts = HostFacts(Shape(cpus, memory_mib, GPUS), tuple(map(Cpu, range(64))))
    return layout_of(Node("lab-0", "lab", blocks=blocks, facts=facts)).as_json()


@pytest.mark.parametrize("blocks", [4, "auto"])
@pytest.mark.parametrize(
    ("cpus", "memory_mib"),
    [(64, 1_020_000), (64, 200_000), (27, 1 << 20), (2, 200_000)],
    ids=["less-than-the-catalog", "a-memory-limit", "a-cpu-quota", "both"],
)
def test_the_other_blocks_stay_free(cpus, memory_mib, blocks):
    assert busy_blocks(layout(cpus, memory_mib, blocks), [OLD]) == {1}


def test_a_flexible_share_of_that_size_holds_all_of_its_memory():
    share = pick_share(layout(64, 1_020_000, "flexible"), asks(1, 16, 256), [])
    assert busy_blocks(layout(64, 1_020_000, 4), [share]) == {0, 1}
