"""The HTTP client for clouds that have a REST API: timeouts, paging and rate limits."""

import itertools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import requests

from gpufleet.clock import Clock
from gpufleet.clouds.errors import AccessDenied, CloudError, OutcomeUnknown, Throttled
from gpufleet.clouds.rate_limit import RateLimit

CONNECT_SECONDS = 10
READ_SECONDS = 60
MAX_PAGES = 1000
QUIET_SECONDS = 2
STREAM_SECONDS = 5
RECENT_SECONDS = 10

Query = Mapping[str, str | int]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Reply:
    """A cloud's answer to one request."""

    status: int
    body: Any  # the parsed JSON, or else the text


@dataclass
class _Read:
    """The last answer to a GET for which some threads are waiting."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    sent: int = 0  # a tick of its client
    reply: Reply | None = None


def rows_of(backend: str, path: str, rows: Any, *fields: str) -> list[dict[str, Any]]:
    """Returns a listing's rows, which all have these fields. No other reply may pass for an empty listing."""
    if not (
        isinstance(rows, list) and all(isinstance(row, dict) and row.keys() >= {*fields} for row in rows)
    ):
        raise OutcomeUnknown(f"{backend} answered GET {path} with something other than a list of its items.")
    return rows


class Recent:
    """Remembers what is the same for all regions, such as the stock. It is thread-safe."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._known: dict[str, tuple[float, Any]] = {}

    def get(self, key: str, read: Callable[[], _T], seconds: float = RECENT_SECONDS) -> _T:
        """Returns what `read` gave for this key within the last `seconds`, or else calls it."""
        with self._lock:
            if key not in self._known or self._clock.now() - self._known[key][0] >= seconds:
                value = read()
                self._known[key] = self._clock.now(), value
            return cast(_T, self._known[key][1])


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
        self._limit, self._clock = RateLimit(self._url, interval, clock), clock
        self._session, self._lock, self._ticks = requests.Session(), threading.Lock(), itertools.count(1)
        self._reads: WeakValueDictionary[str, _Read] = WeakValueDictionary()

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        allow: tuple[int, ...] = (),
    ) -> Reply:
        """Sends the request, and raises for a status of 300 or more that is not in `allow`.

        Threads that wait for the same GET share its reply, so callers must not change a body. That makes one
        request of an account-wide listing that is asked for in each region.
        """
        if method != "GET":
            self._limit.wait()
            return self._send(method, path, body, query, allow)
        with self._lock:
            read, asked = self._reads.setdefault(repr((path, query, allow)), _Read()), next(self._ticks)
        with read.lock:
            if read.reply is None or read.sent < asked:  # an earlier request may miss the caller's own change
                self._limit.wait()
                read.sent, read.reply = next(self._ticks), None
                read.reply = self._send(method, path, body, query, allow)
            return read.reply

    def lines(self, path: str, query: Query) -> list[str]:
        """Returns the lines of a stream that may never end, until it pauses or a few seconds have passed."""
        self._limit.wait()
        with closing(self._open("GET", path, None, query, stream=True)) as response:
            deadline, lines = self._clock.now() + STREAM_SECONDS, []
            with suppress(requests.RequestException):
                if response.status_code >= 300:
                    self._reply(f"GET {path}", response, ())
                for line in response.iter_lines(chunk_size=1):  # a larger read would wait to be filled
                    lines.append(line.decode(errors="replace"))
                    if self._clock.now() >= deadline:
                        break
            return lines

    def _send(
        self, method: str, path: str, body: object, query: Query | None, allow: tuple[int, ...]
    ) -> Reply:
        return self._reply(f"{method} {path}", self._open(method, path, body, query), allow)

    def _open(self, method: str, path: str, body: object, query: Query | None, stream: bool = False) -> Any:
        request, headers = f"{method} {path}", {"User-Agent": "gpufleet", **self._headers()}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise AccessDenied(
                f"backends.{self._backend}: the key has a character that can't be part of one, such as a "
                "line break or a curly quote. Copy it again."
            )
        try:
            response = self._session.request(
                method, self._url + path, params=query, json=body, headers=headers,
                timeout=(CONNECT_SECONDS, QUIET_SECONDS if stream else READ_SECONDS), stream=stream,
                allow_redirects=False,
                auth=lambda sent: sent,  # or an entry in ~/.netrc would replace the login
            )  # fmt: skip
        except requests.RequestException as error:
            raise OutcomeUnknown(
                f"{self._backend} did not answer {request} ({type(error).__name__})"
            ) from error
        # The standard header gives each quota's remaining calls, and the seconds until it is renewed.
        for seconds in re.findall(r"\br=0;\s*t=(\d+)", response.headers.get("RateLimit", "")):
            self._limit.pause(min(int(seconds), READ_SECONDS))
        return response

    def _reply(self, request: str, response: Any, allow: tuple[int, ...]) -> Reply:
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
                self._limit.pause(min(int(after), READ_SECONDS))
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
