"""When a region that the stack no longer uses is swept."""

from gpufleet.model.desired import Volume
from gpufleet.planning.capacity.termination import terminated_by_launch, terminated_by_offers
from tests.planning.capacity.memory_stack import SMALL, MemoryStack, bare
from tests.rigs.memory_cloud import offer


def regions(accounts):
    return [region for account in accounts for region in account.regions]


def test_a_removed_region_is_swept_only_once_its_nodes_have_successors():
    stack = MemoryStack(SMALL, offer("small", 2.0, "west", shape=SMALL.shape))
    stack.up(bare(1))
    plan = stack.up(bare(1), regions=("west",))
    assert (regions(plan.retiring), plan.abandoned) == (["east"], ())
    assert terminated_by_offers(plan, stack.desired) == []
    assert [node.awaits_successor for node in terminated_by_launch(plan, "train")] == [True]
    plan = stack.plan_capacity(bare(1), regions=("west",))
    assert (regions(plan.territories), regions(plan.abandoned)) == (["west"], ["east"])


def test_a_region_is_not_swept_while_it_has_a_volume():
    stack, volume = MemoryStack(SMALL), Volume("data", "aws", "east", "east-a", 10, retain=False)
    stack.up(bare(1), volumes=(volume,))
    assert stack.up(volumes=(volume,)).abandoned == ()
    assert stack.up(regions=None).abandoned == ()
    assert regions(stack.up(regions=None).abandoned) == ["east"]
