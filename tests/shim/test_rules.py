import pytest

from gpufleet.model.tasks import Share
from gpufleet.shim.rules import STEADY_SECONDS, conflict, retry_window_start, should_retry, should_start_again

BOTH = {"events": ["error", "interruption"], "duration": 3600}


def share(blocks=(), gpus=(), cpus=(), whole_host=False):
    return vars(Share(blocks, gpus, cpus, 0, whole_host))


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        (share((0,), (0, 1, 2, 3)), share((1,), (1,)), "GPU 1"),
        (share((0,), (0,), (4, 5)), share((1,), (1,), (5, 4)), "CPU 4"),
        (share((1,), (4, 5, 6, 7)), share((1,), (1,)), None),
        (share((1,), cpus=(4, 5)), share((1,), cpus=(1,)), None),
        (share((1,)), share((1,), (1,), (1,)), "block 1"),
        (share((1,), gpus=(1,)), share((1,), cpus=(1,)), "block 1"),
        (share((0,)), share((1,)), None),
        (share(whole_host=True), share((1,), (1,)), "the whole host"),
    ],
)
def test_block_numbers_count_only_where_no_devices_can_be_compared(one, other, shared):
    assert conflict(one, other) == conflict(other, one) == shared


def test_only_the_listed_events_are_retried_and_a_stop_never_is():
    states = ("starting", "running", "done", "failed", "stopped", "lost")
    assert [state for state in states if should_retry(BOTH, state, 0, 0)] == ["failed", "lost"]
    assert not should_retry({**BOTH, "events": ["error"]}, "lost", 0, 0)
    assert not should_retry(None, "failed", 0, 0)


def test_a_steady_attempt_opens_a_new_window():
    opened, later = retry_window_start(None, 5, now=100), 5 * 24 * 3600
    assert opened == 100 and should_retry(BOTH, "failed", opened, 3700)
    assert not should_retry(BOTH, "lost", retry_window_start(opened, STEADY_SECONDS - 1, later), later)
    assert should_retry(BOTH, "lost", retry_window_start(opened, STEADY_SECONDS, later), later)


def test_restart_always_follows_every_end_but_a_stop_for_ever():
    states = ("starting", "running", "done", "failed", "stopped", "lost")
    program = {"restart_always": True, "retry": None}
    assert [s for s in states if should_start_again(program, s, 0, 1e9)] == ["done", "failed", "lost"]
    assert [s for s in states if should_start_again({"retry": BOTH}, s, 0, 0)] == ["failed", "lost"]
