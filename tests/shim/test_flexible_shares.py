"""Which share a task gets of a flexible host or of one with different GPUs, and which queued tasks start."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.model.hardware import Cpu, Gpu, HostFacts, Shape
from gpufleet.model.queues import ShareRequest
from gpufleet.scheduler.topology import lay_out
from gpufleet.shim import flexible
from gpufleet.shim.queue_rule import Occupant, StackQueue, Waiting, next_starts
from gpufleet.shim.rules import conflict
from gpufleet.shim.shares import busy_blocks, pick_share, pick_shares, unusable_share

GB = 1024


def host(gpus, cpus, memory_gb, blocks=None, real_cpus=None):
    """Returns the layout of a host with two NUMA nodes, NVLink in pairs, and two threads to a core."""
    devices = (Gpu("nvidia", "A10", 24 * GB, n, numa_node=2 * n // gpus, island=n // 2) for n in range(gpus))
    shape, cores = Shape(cpus, memory_gb * GB, tuple(devices)), (real_cpus or cpus) // 2
    facts = HostFacts(shape, tuple(Cpu(n, 2 * (n % cores) // cores, n % cores) for n in range(2 * cores)))
    return lay_out(shape, facts, blocks or max(1, gpus), flexible=not blocks).as_json()


def asks(gpus, cpus=None, memory_gb=None, **more):
    return vars(ShareRequest(gpus, cpus=cpus, memory_mib=memory_gb and memory_gb * GB, **more))


def one_by_one(layout, *requests):
    held = []
    for request in requests:
        share = pick_share(layout, request, held)
        assert share, (request, held)
        held.append(share)
    return held


def sizes(shares):
    return [(len(s["gpus"]), flexible.amount_of(s, "cpus"), s["memory_mib"] / GB) for s in shares]


def test_a_task_takes_what_it_asks_for_in_whole_cores_near_its_gpus():
    _, pair, plain = one_by_one(host(8, 96, 768), asks(1, 4, 10), asks(2, 6, 20), asks(0, 2, 1))
    assert (pair["gpus"], pair["cpus"], pair["memory_mib"]) == ((2, 3), (2, 3, 4, 50, 51, 52), 20 * GB)
    assert (plain["gpus"], plain["blocks"], plain["whole_host"]) == ((), (), False)
    assert plain["cpus"][1] - plain["cpus"][0] == 48


def test_a_task_with_gpus_on_two_numa_nodes_has_cpus_on_both():
    (share,) = one_by_one(host(4, 32, 64), asks(4, 8, 1))
    assert share["cpus"] == (0, 1, 8, 9, 16, 17, 24, 25)


@pytest.mark.parametrize("gpus, cpus, memory_gb", [(4, 16, 32), (8, 12, 64), (8, 4, 64), (1, 16, 16)])
@pytest.mark.parametrize("position", [0, 8])
def test_the_defaults_leave_room_for_a_task_on_each_gpu_and_one_with_none(gpus, cpus, memory_gb, position):
    requests = [asks(1)] * gpus
    requests.insert(position, asks(0))
    shares = one_by_one(host(gpus, cpus, memory_gb), *requests)
    assert min(share["memory_mib"] for share in shares) >= memory_gb * GB // gpus // 8
    assert not any(conflict(*pair) for pair in combinations(shares, 2))


def test_an_unwritten_amount_is_the_fair_part_of_what_is_free():
    layout = host(4, 66, 264)
    assert sizes(one_by_one(layout, asks(1), asks(2))) == [(1, 16, 64), (2, 32, 128)]
    assert sizes(one_by_one(layout, asks(2, 48, 200), asks(1)))[1] == (1, 8, 28)


def test_tasks_that_start_together_leave_each_other_room():
    shares = pick_shares(host(2, 16, 64), [asks(1), asks(0, 4, 20), asks(1, 8, 30)], [])
    assert sizes(shares) == [(1, 4, 14), (0, 4, 20), (1, 8, 30)]


def test_cpus_are_counted_where_nobody_is_pinned():
    layout = host(1, 16, 64, real_cpus=2)
    held = one_by_one(layout, asks(0, 10, 1), asks(1, 6, 1))
    assert [share["cpus"] for share in held] == [(), ()] and not conflict(*held)
    assert pick_share(layout, asks(0, 1, 1), held) is None


def test_flexible_and_equal_shares_keep_off_each_other():
    equal, layout = host(4, 16, 64, blocks=4), host(4, 16, 64)
    (block,), (plain,) = one_by_one(equal, asks(1)), one_by_one(layout, asks(0, 6, 1))
    assert flexible.room(layout, [block]) == ({1, 2, 3}, 12, 48 * GB)
    assert len(busy_blocks(equal, [plain])) == 2
    assert pick_share(layout, asks(0, 1, 1), one_by_one(equal, asks(4))) is None
    assert pick_share(layout, asks(4, whole=True), [plain]) is None


def test_an_unusable_gpu_keeps_its_fair_part_for_when_it_is_back():
    layout = host(2, 18, 72)
    first = pick_share(layout, asks(1), [unusable_share([1])])
    assert sizes([first, pick_share(layout, asks(1), [first])]) == [(1, 8, 32)] * 2


def test_an_unusable_gpu_takes_out_only_itself():
    failed = [unusable_share([1])]
    whole = pick_share(host(4, 16, 64, blocks=1), asks(1, least_gpus=3), failed)
    assert whole["gpus"] == (0, 2, 3) and not conflict(whole, failed[0])
    assert pick_share(host(4, 16, 64, blocks=1), asks(1, least_gpus=4), failed) is None
    assert pick_share(host(4, 16, 64, blocks=2), asks(1, least_gpus=2), failed)["gpus"] == (2, 3)
    assert busy_blocks(host(4, 16, 64, blocks=4), failed) == {1}


@pytest.mark.parametrize("blocks", [None, 2])
def test_a_task_gets_a_gpu_that_suits_it_and_leaves_those_that_others_depend_on(blocks):
    layout = host(2, 16, 64, blocks)
    any_gpu, first_only = asks(1, least_gpus=1), asks(1, least_gpus=1, suitable=(0,))
    assert [s["gpus"] for s in pick_shares(layout, [any_gpu, first_only], [])] == [(1,), (0,)]
    queue = StackQueue(layout, [Waiting("any", 1, any_gpu), Waiting("first", 1, first_only)])
    assert [(key, s["gpus"]) for key, s in next_starts([queue], [])] == [("any", (1,)), ("first", (0,))]


_AMOUNT = st.none() | st.integers(1, 12)
_REQUEST = st.builds(asks, st.integers(0, 2), _AMOUNT, _AMOUNT)


@given(st.sampled_from([(4, 16, 32), (8, 12, 64), (8, 4, 64), (2, 24, 16)]), st.lists(_REQUEST, max_size=6))
def test_tasks_all_get_shares_exactly_when_their_least_amounts_add_up(hardware, requests):
    layout, (gpus, cpus, memory_gb) = host(*hardware), hardware
    least = [flexible.at_its_least(layout, request) for request in requests]
    totals = {"blocks": gpus, "cpus": cpus, "memory_mib": memory_gb * GB}
    shares = pick_shares(layout, requests, [])
    assert all(shares) == all(sum(each[key] for each in least) <= total for key, total in totals.items())
    shares = list(filter(None, shares))
    assert not any(conflict(*pair) for pair in combinations(shares, 2))
    assert all(sum(flexible.amount_of(s, key) for s in shares) <= totals[key] for key in flexible.DEFAULTS)


ONE_GPU = host(1, 16, 64)


def starts(*queues, beside=()):
    return "".join(key for key, _ in next_starts([StackQueue(ONE_GPU, each) for each in queues], beside))


def running(*requests):
    return [Occupant(share) for share in one_by_one(ONE_GPU, *requests)]


def test_tasks_with_no_gpus_leave_what_a_queued_one_with_gpus_needs():
    prep, train = Waiting("p", 9, asks(0, 2, 1)), Waiting("t", 1, asks(1, 10, 1))
    assert starts([prep, train]) == starts([prep], [train]).replace("t", "") + "t" == "pppt"
    assert starts([prep, train], beside=running(asks(1, 2, 1))) == "ppp"
    assert starts([prep, train], beside=running(asks(1, 10, 1))) == "ppp"
    assert starts([prep._replace(priority=1), train]) == "p" * 8


def test_a_task_that_waits_for_a_gpu_keeps_no_other_cpus():
    prep, train = Waiting("p", 9, asks(0, 2, 1)), Waiting("t", 1, asks(1, 10, 1), priority=1)
    busy = running(asks(1, 10, 1))
    assert starts([train, prep], beside=busy) == starts([train], [prep], beside=busy) == "ppp"


def test_a_task_that_waits_for_an_unusable_gpu_keeps_nothing():
    prep, train = Waiting("p", 9, asks(0, 2, 1)), Waiting("t", 1, asks(1, 10, 1), priority=1)
    assert starts([train, prep], beside=[Occupant(unusable_share([0]), endless=True)]) == "p" * 8


def test_a_queued_fair_part_leaves_room_for_what_starts_beside_it():
    queue = StackQueue(ONE_GPU, [Waiting("t", 1, asks(1)), Waiting("p", 1, asks(0, 6, 24))])
    assert sizes(share for _, share in next_starts([queue], [])) == [(1, 10, 40), (0, 6, 24)]


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.tuples(st.booleans(), _REQUEST), min_size=2, max_size=3))
def test_no_stack_starves_however_long_the_others_queues_are(stacks):
    flexible_layout, equal = host(2, 16, 32), host(2, 16, 32, blocks=2)
    turns = [
        StackQueue(equal, [Waiting(n, 999, asks(request["blocks"] or 1))])
        if is_equal
        else StackQueue(flexible_layout, [Waiting(n, 999, request)])
        for n, (is_equal, request) in enumerate(stacks)
    ]
    occupants, waited = [], dict.fromkeys(range(len(stacks)), 0)
    for _ in range(40):
        for key, share in list(next_starts(turns, occupants)):
            occupants.append(Occupant(share))
            turns.sort(key=lambda queue: queue.arrays[0].key == key)
            waited[key] = 0
        assert not any(conflict(a.share, b.share) for a, b in combinations(occupants, 2))
        assert sum(each.share["memory_mib"] for each in occupants) <= 32 * GB
        occupants.pop(0)
        waited = {key: count + 1 for key, count in waited.items()}
    assert max(waited.values()) < 36
