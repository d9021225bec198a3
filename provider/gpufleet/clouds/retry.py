"""Retries calls to a cloud. Each adapter is wrapped once, so that its callers need no loops of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from gpufleet.clock import LONGEST_PAUSE, Clock
from gpufleet.clouds.errors import AccessDenied, OutcomeUnknown, Throttled
from gpufleet.clouds.protocol import Cloud

T = TypeVar("T")
Errors = tuple[type[Exception], ...]

RETRY_SECONDS = 120
NO_REPLY_SECONDS = 25  # how long a cloud may go on not answering


class RetryingCloud(Cloud, Protocol):
    """A cloud whose every call goes through `retry`."""

    adapter: Cloud  # for a caller that must see each try
    clock: Clock

    def retrying(self, *also: type[Exception], seconds: float = RETRY_SECONDS) -> Cloud:
        """Returns the same cloud, retrying these errors too and for this long."""


def with_retries(adapter: Cloud, clock: Clock) -> RetryingCloud:
    """Wraps an adapter so that its calls outlast throttling and lost replies."""
    return cast(RetryingCloud, _Proxy(adapter, clock, RETRY_SECONDS, ()))


class _Proxy:
    def __init__(self, adapter: Cloud, clock: Clock, seconds: float, also: Errors) -> None:
        self.adapter, self.clock, self._seconds, self._also = adapter, clock, seconds, also

    def retrying(self, *also: type[Exception], seconds: float = RETRY_SECONDS) -> "_Proxy":
        return _Proxy(self.adapter, self.clock, seconds, also)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self.adapter, name)
        return lambda *args, **kwargs: retry(
            partial(method, *args, **kwargs), self.clock, self._seconds, self._also
        )


def retry(call: Callable[[], T], clock: Clock, seconds: float, also: Errors = ()) -> T:
    """Repeats `call` through throttling, lost replies and the errors in `also`, then raises the last one.

    Lost replies get less than `seconds`, unless `also` covers them, so that an unreachable cloud fails soon.
    """
    no_reply_since: float | None = None

    def should_retry(error: BaseException) -> bool:
        nonlocal no_reply_since
        if isinstance(error, AccessDenied):
            return False
        if isinstance(error, (Throttled, *also)):
            no_reply_since = None
            return True
        if no_reply_since is None:
            no_reply_since = clock.now()
        return isinstance(error, OutcomeUnknown) and clock.now() - no_reply_since < NO_REPLY_SECONDS

    return _repeat(call, clock, seconds, should_retry)


def retry_throttled(call: Callable[[], T], clock: Clock, seconds: float) -> T:
    """Repeats `call` through throttling alone, which is safe even for one that must take effect only once."""
    return _repeat(call, clock, seconds, lambda error: isinstance(error, Throttled))


def _repeat(
    call: Callable[[], T], clock: Clock, seconds: float, through: Callable[[BaseException], bool]
) -> T:
    import tenacity

    deadline = clock.now() + seconds
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: clock.now() < deadline and through(error)),
        wait=tenacity.wait_exponential(0.25, max=LONGEST_PAUSE) + tenacity.wait_random(0, 0.25),
        sleep=lambda pause: clock.sleep(max(0.0, min(pause, deadline - clock.now()))),
    )(call)
