"""Waiting, repeating and overlapping calls to a cloud."""

from collections.abc import Callable
from typing import TypeVar

from gpufleet.clock import LONGEST_PAUSE, Clock
from gpufleet.clouds.errors import AccessDenied, OutcomeUnknown, Throttled

T = TypeVar("T")

SILENCE_SECONDS = 25  # how long a cloud may go on not answering


def with_retries(
    call: Callable[[], T], clock: Clock, seconds: float = 120, also: tuple[type[Exception], ...] = ()
) -> T:
    """Repeat `call` through throttling, lost replies and the errors in `also`, then raise the last one.

    Lost replies get less than `seconds`, unless `also` covers them, so that an unreachable cloud fails soon.
    """
    import tenacity

    deadline = clock.now() + seconds
    silent_since: float | None = None

    def worth_repeating(error: BaseException) -> bool:
        nonlocal silent_since
        if isinstance(error, AccessDenied) or clock.now() >= deadline:
            return False
        if isinstance(error, (Throttled, *also)):
            silent_since = None
            return True
        if silent_since is None:
            silent_since = clock.now()
        return isinstance(error, OutcomeUnknown) and clock.now() - silent_since < SILENCE_SECONDS

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(worth_repeating),
        wait=tenacity.wait_exponential(0.25, max=LONGEST_PAUSE) + tenacity.wait_random(0, 0.25),
        sleep=lambda pause: clock.sleep(max(0.0, min(pause, deadline - clock.now()))),
    )(call)
