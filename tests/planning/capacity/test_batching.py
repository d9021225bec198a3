"""How an order's batches fail over."""

from dataclasses import replace

import pytest

from gpufleet.model.requirements import Requirements, Span
from tests.planning.capacity.memory_stack import (
    BIG,
    MEDIUM,
    SMALL,
    MemoryStack,
    fleet,
    jobs,
    sell_out,
)


@pytest.mark.parametrize(
    ("wanted", "work", "machines"),
    [
        (fleet(0, 20, blocks="auto"), jobs(3), 1),
        (fleet(0, 20, blocks="auto"), jobs(9), 2),
        (fleet(0, 20, blocks="flexible"), jobs(9), 2),
        (fleet(2, 20, blocks="auto"), jobs(5), 2),
        (fleet(0, 20), jobs(3), 3),
        (fleet(0, 20, blocks="auto"), jobs(3, host_ports=(80,)), 3),
    ],
)
def test_failover_to_larger_machines_buys_only_as_many_as_are_needed(wanted, work, machines):
    stack = MemoryStack(SMALL, BIG)
    sell_out(stack, "small")
    any_number = Requirements(gpu_count=Span(1))
    plan = stack.up(wanted, jobs=tuple(replace(job, requirements=any_number) for job in work))
    assert len(plan.planned) == len(work) and stack.types() == ["big"] * machines
    assert not any("Fleet train got" in message for message in stack.cloud.messages)


def test_a_larger_machine_takes_over_from_a_partial_launch():
    stack = MemoryStack(SMALL, BIG)
    stack.cloud.capacity = {("east-a", "small"): 2, ("east-b", "small"): 0}
    stack.up(fleet(0, 20, blocks="auto"), jobs=jobs(10))
    assert stack.types() == ["big", "small", "small"]


@pytest.mark.parametrize(
    ("sold_out", "types"), [((), ["small"] * 4), (("small",), ["big"] * 2 + ["medium"] * 2)]
)
def test_nodes_with_different_fallbacks_share_launches_and_keep_their_own(sold_out, types):
    stack = MemoryStack(SMALL, MEDIUM, BIG)
    sell_out(stack, *sold_out)
    picky = jobs(2, "picky", Requirements(gpu_count=Span(1), gpu_names=("H100",)))
    plan = stack.up(fleet(0, 9), jobs=(*jobs(2), *picky))
    assert len(plan.orders["train"].batches) == 2 and stack.types() == types
    assert {request.slots for request in stack.cloud.requests if request.offer.price == 1} == {(0, 1, 2, 3)}
