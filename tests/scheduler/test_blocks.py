from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.errors import GpufleetError
from gpufleet.model.hardware import Cpu, HostFacts
from gpufleet.model.placement import UsedShare
from gpufleet.model.requirements import Requirements, Span
from gpufleet.model.tasks import Share
from gpufleet.scheduler.blocks import block_count, blocks_needed, busy_blocks, divisible
from gpufleet.shim.rules import conflict
from tests.scheduler.build import GB, host, job, plan, shape


@pytest.mark.parametrize(
    ("hardware", "blocks", "count"),
    [
        (shape(8, cpus=30), "auto", 8),
        (shape(8, cpus=2), "auto", 2),
        (shape(0, cpus=6), "auto", 6),
        (shape(8), 4, 4),
        (shape(4, "v5litepod-4", vendor="google"), "auto", 1),
        (shape(4, "v5litepod-4", vendor="google"), 3, 1),
    ],
)
def test_block_counts(hardware, blocks, count):
    assert divisible(hardware, blocks)
    assert block_count(hardware, blocks) == count


def test_a_count_that_does_not_divide_names_both_counts_and_those_that_would():
    assert not divisible(shape(8, cpus=30), 4)
    with pytest.raises(
        GpufleetError, match=r"30 CPUs and 8 GPUs .* 4 equal blocks: set `blocks` to 1, 2, auto or flexible"
    ):
        block_count(shape(8, cpus=30), 4)


def test_a_job_takes_the_fewest_blocks_that_meet_its_request():
    def needed(**wanted):
        return blocks_needed(Requirements(**wanted), shape(8, disk_gb=1000), 8)

    assert needed() == 1
    assert needed(cpus=Span(17), gpu_count=Span(1)) == 3
    assert needed(memory_mib=Span(65 * GB)) == 2
    assert needed(gpu_total_memory_mib=Span(320 * GB)) == 4
    assert needed(disk_gb=Span(200, 200)) == 1
    assert needed(cpus=Span(17), gpu_count=Span(1, 2)).wording == "have too few CPUs in 2 blocks"
    capped = needed(memory_mib=Span(65 * GB), gpu_count=Span(1, 1))
    assert capped.wording == "have too little memory in a block"
    assert "write `gpu: 1..`" in capped.hint
    assert needed(gpu_count=Span(9)).wording == "have too few GPUs"


@settings(max_examples=40)
@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([1, 2, 4, 8]), st.sampled_from([0, 8]), st.data())
def test_editing_blocks_under_a_running_job_gives_nothing_away_twice(before, after, gpus, data):
    taken = data.draw(st.sets(st.integers(0, before - 1), min_size=1))
    edited = replace(host("a", gpus, before, running={"old": taken}), blocks=after)
    solution = plan([job(f"new-{n}", 0) for n in range(8)], [edited])
    shares = [edited.held[0].share, *(ranks[0].share for ranks in solution.placements.values())]
    assert len(solution.placements) == after - len(busy_blocks(edited))
    assert sum(share.memory_mib for share in shares) <= edited.shape.memory_mib
    for part in ("gpus", "cpus"):
        owned = [item for share in shares for item in getattr(share, part)]
        assert len(owned) == len(set(owned))


@pytest.mark.slow
@settings(max_examples=100, derandomize=True)
@given(st.sampled_from([0, 8]), st.sampled_from([4, 24]), st.data())
def test_after_any_edits_of_blocks_the_shim_accepts_every_share_that_is_placed(gpus, real_cpus, data):
    hardware = shape(gpus, cpus=24)
    # With fewer CPUs than its offer said, a host pins nobody.
    facts = HostFacts(hardware, tuple(map(Cpu, range(real_cpus))))
    counts = st.sampled_from([count for count in range(1, 25) if divisible(hardware, count)])
    held = []
    for edit, blocks in enumerate(data.draw(st.lists(counts, min_size=2, max_size=4))):
        node = replace(host("a", blocks=blocks, hardware=hardware, facts=facts), held=tuple(held))
        cpus = data.draw(st.lists(st.sampled_from([1, 3, 6, 12, 24]), min_size=1, max_size=4))
        jobs = [job(f"j{edit}-{n}", 0, needs={"cpus": Span(least)}) for n, least in enumerate(cpus)]
        held += [UsedShare(name, ranks[0].share) for name, ranks in plan(jobs, [node]).placements.items()]
        assert not any(conflict(vars(a.share), vars(b.share)) for a, b in combinations(held, 2))
        held = [used for used in held if data.draw(st.booleans())]


def test_a_block_number_from_before_an_edit_holds_only_its_own_gpus():
    edited = replace(host("a", running={"old": {1}}), blocks=2)
    (placed,) = plan([job("new", 4)], [edited]).placements["new"]
    assert (placed.share.blocks, placed.share.gpus) == ((1,), (4, 5, 6, 7))
    assert conflict(vars(placed.share), vars(edited.held[0].share)) is None


def test_a_share_holds_the_blocks_of_its_gpus_and_enough_for_its_memory():
    def busy(share):
        return busy_blocks(replace(host("a"), held=(UsedShare("other", share),)))

    assert busy(Share((), (5,), (), 0)) == {5}
    assert busy(Share((9,), (), (), 0)) == {0}  # in no block, but the host is no longer whole
    assert busy(Share((0,), (5,), (), 130 * GB)) == {0, 1, 5}


def two_sockets(nodes=(0, 0, 0, 0, 1, 1, 1, 1), islands=(None,) * 8):
    """Returns CPUs numbered as Linux does: each socket's cores in turn, then their second threads."""
    hardware = shape(8, cpus=32)
    gpus = tuple(
        replace(g, numa_node=n, island=i) for g, n, i in zip(hardware.gpus, nodes, islands, strict=True)
    )
    cpus = tuple(Cpu(number, number % 16 // 8, number % 16) for number in range(32))
    return HostFacts(replace(hardware, gpus=gpus), cpus)


def shares(sizes, facts=None, running=None):
    node = host("a", hardware=shape(8, cpus=32), facts=facts, running=running)
    solution = plan([job(f"job-{n}", gpus) for n, gpus in enumerate(sizes)], [node])
    return [ranks[0].share for ranks in solution.placements.values()]


def test_two_4_gpu_jobs_get_a_socket_each_even_if_the_indices_alternate():
    first, second = shares([4, 4], two_sockets(nodes=(1, 0, 1, 0, 1, 0, 1, 0)))
    assert (first.gpus, first.cpus) == ((0, 2, 4, 6), (*range(8, 16), *range(24, 32)))
    assert (second.gpus, second.cpus) == ((1, 3, 5, 7), (*range(8), *range(16, 24)))


def test_a_block_has_whole_cores():
    assert [share.cpus for share in shares([1, 1], two_sockets())] == [(0, 1, 16, 17), (2, 3, 18, 19)]


def test_cpus_come_from_afar_only_when_the_near_ones_run_out():
    near, far = shares([4, 4], two_sockets(nodes=(1,) * 8))
    assert set(near.cpus) == {*range(8, 16), *range(24, 32)}
    assert set(far.cpus) == set(range(32)) - set(near.cpus)


def test_a_job_stays_on_one_nvlink_island():
    facts = two_sockets(islands=(0, 1, 0, 1, 2, 3, 2, 3))
    assert shares([2], facts, running={"old": [0]})[0].gpus == (1, 3)


def test_a_job_stays_on_one_socket_rather_than_take_the_first_free_blocks():
    assert shares([3], two_sockets(), running={"old": [0, 1]})[0].gpus == (4, 5, 6)


def test_the_largest_aligned_ranges_are_left():
    assert shares([1], running={"old": [4]})[0].gpus == (5,)
    assert shares([2], running={"old": [4]})[0].gpus == (6, 7)
    assert [share.gpus for share in shares([1, 2, 4])] == [(6,), (4, 5), (0, 1, 2, 3)]


def test_spare_cpus_stay_with_the_system():
    solution = plan([job("all", 8)], [host("a", hardware=shape(8, cpus=30))])
    assert solution.placements["all"][0].share.cpus == tuple(range(24))


def test_a_host_with_fewer_cpus_than_its_offer_pins_nobody():
    facts = HostFacts(shape(8, cpus=2), (Cpu(0), Cpu(1)))
    assert [(share.gpus, share.cpus) for share in shares([1], facts)] == [((0,), ())]
