import pytest

from gpufleet.clock import backoff, polls, wait_until
from tests.rigs.memory_cloud import FakeClock


@pytest.mark.parametrize(("last_poll", "times"), [(True, [0, 1, 3, 7, 12]), (False, [0, 1, 3, 7])])
def test_polls_back_off_until_the_deadline(last_poll, times):
    clock, schedule = FakeClock(), backoff(first=1, factor=2, longest=5)
    assert [clock.elapsed for _ in polls(clock, 10, schedule, last_poll=last_poll)] == times


def test_waiting_polls_first_at_once_and_last_at_the_deadline():
    clock, times = FakeClock(), []
    assert not wait_until(lambda: times.append(clock.elapsed), clock, 2.5)
    assert times == [0, 1, 2, 2.5]


def test_waiting_ends_with_the_first_poll_that_holds():
    clock = FakeClock()
    assert wait_until(lambda: clock.elapsed >= 2, clock, 60) and clock.elapsed == 2
