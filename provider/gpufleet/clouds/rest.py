"""The HTTP client for clouds that have a REST API: timeouts, paging and rate limits."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import requests

from gpufleet.clock import Clock
from gpufleet.clouds.errors import CloudError, OutcomeUnknown, Throttled

CONNECT_SECONDS = 10
READ_SECONDS = 60
MAX_PAGES = 1000

Query = Mapping[str, str | int]


@dataclass(frozen=True)
class Reply:
    """A cloud's answer to one request."""

    status: int
    body: Any  # the parsed JSON, or else the text


class RestClient:
    """One account's requests to one API. It is thread-safe, and sends each request once."""

    def __init__(
        self,
        backend: str,
        url: str,
        clock: Clock,
        headers: Callable[[], Mapping[str, str]],
        error_of: Callable[[str, Reply], CloudError | None],
        interval: float = 0,
    ) -> None:
        """`headers` gives the login for each request, and `interval` is the least time between two.

        `error_of` translates a refusal of a request such as "POST /pods". For None, a server's error is an
        OutcomeUnknown and any other a plain CloudError. Status 429 is always Throttled.
        """
        self._backend, self._url, self._headers, self._error_of = backend, url.rstrip("/"), headers, error_of
        self._limit = _LIMITS.setdefault(clock, {}).setdefault(self._url, _RateLimit(interval))
        self._clock, self._session = clock, requests.Session()

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        allow: tuple[int, ...] = (),
    ) -> Reply:
        """Sends the request, and raises for a status of 300 or more that is not in `allow`."""
        request, headers = f"{method} {path}", {"User-Agent": "gpufleet", **self._headers()}
        self._limit.wait(self._clock)
        try:
            response = self._session.request(
                method, self._url + path, params=query, json=body, headers=headers,
                timeout=(CONNECT_SECONDS, READ_SECONDS), allow_redirects=False,
                auth=lambda sent: sent,  # or an entry in ~/.netrc would replace the login
            )  # fmt: skip
        except requests.RequestException as error:
            # Only the error's kind is told, since its text can quote the login's header.
            raise OutcomeUnknown(
                f"{self._backend} did not answer {request} ({type(error).__name__})"
            ) from None
        try:
            reply = Reply(response.status_code, response.json())
        except ValueError:
            reply = Reply(response.status_code, response.text)
        if reply.status < 300 or reply.status in allow:
            return reply
        said = f"{self._backend} answered {request} with {reply.status}: {response.text[:300]!r}"
        if reply.status == 429:
            after = response.headers.get("Retry-After", "")
            if after.isdecimal():
                self._limit.pause_until(self._clock.now() + min(int(after), READ_SECONDS))
            raise Throttled(said)
        raise self._error_of(request, reply) or (OutcomeUnknown if reply.status >= 500 else CloudError)(said)

    def pages(self, path: str, query: Query, following: Callable[[Any], Query | None]) -> Iterator[Any]:
        """Yields the body of each page. `following` returns what the next one adds to the query, if any."""
        more: Query | None = {}
        for _ in range(MAX_PAGES):
            yield (body := self.call("GET", path, query={**query, **(more or {})}).body)
            if not (more := following(body)):
                return
        raise CloudError(f"{self._backend} has more than {MAX_PAGES} pages of {path}.")


class _RateLimit:
    """Spaces out the requests of all threads."""

    def __init__(self, interval: float) -> None:
        self._interval, self._next, self._lock = interval, 0.0, threading.Lock()

    def wait(self, clock: Clock) -> None:
        with self._lock:
            if (seconds := self._next - clock.now()) > 0:
                clock.sleep(seconds)
            self.pause_until(clock.now() + self._interval)

    def pause_until(self, time: float) -> None:
        self._next = max(self._next, time)


# By URL, since a process may have several clients for one API.
_LIMITS: WeakKeyDictionary[Clock, dict[str, _RateLimit]] = WeakKeyDictionary()
