"""Which queued tasks start, for any mix of stacks, sizes and priorities."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.queues import ShareRequest
from gpufleet.scheduler.topology import lay_out
from gpufleet.shim.queue_rule import Occupant, StackQueue, Waiting, next_starts
from gpufleet.shim.rules import conflict
from gpufleet.shim.shares import share_of

SHAPE = Shape(16, 65536, tuple(Gpu("nvidia", "A10", 24576, index) for index in range(4)))
FOUR, TWO = (lay_out(SHAPE, None, count).as_json() for count in (4, 2))


def waiting(key, blocks=1, entries=1, **more):
    return Waiting(key, entries, vars(ShareRequest(blocks)), **more)


def on(*blocks, **more):
    return Occupant(share_of(FOUR, blocks), **more)


def starts(*queues, beside=()):
    return "".join(key for key, _ in next_starts([StackQueue(FOUR, each) for each in queues], beside))


def test_stacks_take_turns():
    assert starts([waiting("a", entries=9)], [waiting("b", entries=9)]) == "abab"


def test_a_smaller_task_passes_a_larger_one_only_at_the_same_priority():
    assert starts([waiting("a", 4), waiting("b")], beside=[on(0)]) == "b"
    assert starts([waiting("a", 4, priority=1), waiting("b")], beside=[on(0)]) == ""


def test_blocks_are_kept_for_the_stack_whose_turn_it_is():
    large, small = [waiting("a", 4)], [waiting("b", entries=9)]
    assert starts(large, small, beside=[on(0)]) == ""
    assert starts(small, large) == "bbbb"


def test_nothing_is_kept_where_waiting_would_not_help():
    assert starts([waiting("a", 4, priority=1), waiting("b")], beside=[on(0, endless=True)]) == "b"
    assert starts([waiting("a", priority=1, ports=[80]), waiting("b")], beside=[on(0, ports=[80])]) == "b"


def test_two_tasks_never_get_one_port():
    assert starts([waiting("a", entries=3, ports=[80]), waiting("b")]) == "ab"


_ARRAYS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 2), st.integers(1, 3)), max_size=4)


@given(_ARRAYS, _ARRAYS, st.randoms(use_true_random=False))
def test_every_task_of_two_stacks_starts_once_and_none_shares_a_gpu(first, second, random):
    layouts = {0: FOUR, 1: TWO}
    left = {
        (stack, -priority, number, blocks): entries
        for stack, arrays in enumerate((first, second))
        for number, (priority, blocks, entries) in enumerate(arrays)
    }
    turns, running = [0, 1], []
    while any(left.values()):
        queues = [
            StackQueue(
                layouts[s], [waiting(k, k[3], left[k], priority=-k[1]) for k in sorted(left) if k[0] == s]
            )
            for s in turns
        ]
        for key, share in list(next_starts(queues, running)):
            assert left[key] > 0 and not any(
                left[other] for other in left if other[:2] < key[:2] and other[0] == key[0]
            )
            left[key] -= 1
            running.append(Occupant(share))
            turns = [1 - key[0], key[0]]
        assert running and not any(conflict(a.share, b.share) for a, b in combinations(running, 2))
        running.pop(random.randrange(len(running)))
