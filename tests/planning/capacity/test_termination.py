"""When a leaving machine gives up its reservation slot."""

from dataclasses import replace

import pytest

from tests.planning.capacity.memory_stack import BIG, MemoryStack, bare
from tests.rigs.memory_cloud import reservation


@pytest.mark.parametrize(("slots", "first"), [(2, 2), (3, 1), (4, 0)])
def test_only_the_slots_that_are_short_are_released_first(slots, first):
    stack = MemoryStack(BIG)
    stack.cloud.reserved = [reservation(total=slots, free=slots)]
    stack.up(bare(2, reservations=("cr-1",)))
    stack.cloud.reserved = [reservation(total=slots, free=slots - 2)]
    renamed = replace(bare(2, reservations=("cr-1",)), name="other")
    plan = stack.plan_capacity(renamed)
    assert len(plan.release_first) == first and len(plan.planned) == 2
    assert any("go first" in warning for warning in plan.warnings) == bool(first)


def test_a_slot_that_our_ending_node_still_holds_is_waited_for():
    stack, wanted = MemoryStack(BIG), bare(1, reservations=("cr-1",))
    stack.cloud.reserved = [reservation(total=1, free=1)]
    stack.up(wanted)
    stack.cloud.reserved, stack.cloud.ending_seconds = [reservation(total=1, free=0)], 600
    stack.cloud.terminate([machine.ref for machine in stack.cloud.live()])
    [batch] = stack.plan_capacity(wanted).orders["train"].batches
    assert batch.offers[0].reservation.returning == 1
