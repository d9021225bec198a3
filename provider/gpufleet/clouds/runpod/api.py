"""The requests of one Runpod account: its login, the meaning of its refusals, and its listings."""

import os
import re
import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote

from gpufleet.clock import Clock
from gpufleet.clouds.errors import AccessDenied, CloudError, OutcomeUnknown
from gpufleet.clouds.rest import Query, Recent, Reply, RestClient, rows_of
from gpufleet.clouds.runpod.credentials import find_key

BACKEND = "runpod"
SHARED_SECONDS = 2  # for how long one region's listing also serves the others

Row = dict[str, Any]


@dataclass
class _Listing:
    rows: list[Row]
    read_at: float
    changes: int
    regions: set[str | None] = field(default_factory=set)  # those that it has served


class Api:
    """One account's client. It is thread-safe."""

    def __init__(self, clock: Clock) -> None:
        url = os.environ.get("RUNPOD_API_BASE_URL") or "https://api.runpod.io"
        self.clock = clock
        # The quota depends on the account, and the replies' headers tell it, so there is no fixed interval.
        self.rest = RestClient(BACKEND, f"{url.rstrip('/')}/v2", clock, self._headers, self.error_of)
        self._listings: dict[str, _Listing] = {}
        self._catalog = Recent(clock)
        self._changes, self._lock = 0, threading.Lock()

    @cached_property
    def login(self) -> tuple[str, str]:
        """Returns the key, and where it came from."""
        return find_key()

    def change(self, method: str, path: str, body: object = None, allow: tuple[int, ...] = ()) -> Reply:
        """Sends a request that changes something, after which no earlier listing is used again."""
        try:
            return self.rest.call(method, path, body, allow=allow)
        finally:
            self._changes += 1

    def find(self, collection: str, item_id: str) -> Row | None:
        """Returns the item, or None if there is none."""
        reply = self.rest.call("GET", path_of(collection, item_id), allow=(404,))
        return None if reply.status == 404 else reply.body

    def listing(self, collection: str, key: str, region: str | None = None) -> list[Row]:
        """Returns all of the account's items, in any region.

        Callers go through the regions, and the quota is small. So a new listing serves each `region` once.
        """
        with self._lock:
            last = self._listings.get(collection)
            if not (
                last
                and region
                and region not in last.regions
                and last.changes == self._changes
                and self.clock.now() - last.read_at < SHARED_SECONDS
            ):
                changes, rows = self._changes, self._read(collection, key, {})
                last = self._listings[collection] = _Listing(rows, self.clock.now(), changes)
            last.regions.add(region)
            return last.rows

    def pods(self, region: str | None = None) -> list[Row]:
        """Returns the account's pods, as `listing` does."""
        return self.listing("pods", "pods", region)

    def catalog(self, name: str, key: str, query: Query) -> list[Row]:
        """Returns a part of the catalog, as it was at most a few seconds ago."""
        return self._catalog.get(f"{name} {query}", lambda: self._read(f"catalog/{name}", key, query))

    def error_of(self, request: str, reply: Reply) -> CloudError:
        """Returns the error for a refusal that means the same for any request."""
        # The refusal of a registry login could quote its password.
        detail = "it refused the registry login" if request == "POST /registries" else detail_of(reply)
        said = f"{BACKEND} answered {request} with {reply.status}: {detail}."
        if reply.status == 401:
            return AccessDenied(f"{said} Check the API key in {self.login[1]}.")
        if reply.status == 403:
            return AccessDenied(f"{said} The API key in {self.login[1]} needs read and write access.")
        return (OutcomeUnknown if reply.status >= 500 else CloudError)(said)

    def _read(self, collection: str, key: str, query: Query) -> list[Row]:
        rows = []
        for page in self.rest.pages(f"/{collection}", query, _next_page):
            listed = page.get(key) if isinstance(page, dict) else None
            rows += rows_of(BACKEND, f"/{collection}", listed, "id")
        return rows

    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.login[0]}"}


def path_of(collection: str, item_id: str) -> str:
    """Returns the path of one item, whose id may be a user's text."""
    return f"/{collection}/{quote(item_id, safe='')}"


def detail_of(reply: Reply) -> str:
    """Returns the words of a refusal, on one line and with no full stop."""
    body = reply.body
    parts = [body.get("detail", ""), *(body.get("errors") or [])] if isinstance(body, dict) else [body]
    return re.sub(r"\s+", " ", " ".join(map(str, parts)))[:300].strip(" .")


def _next_page(page: Any) -> Query | None:
    paging = page.get("pagination") or {}
    if paging.get("hasNextPage") and not paging.get("nextCursor"):
        raise OutcomeUnknown(f"{BACKEND} sent part of a listing, and no cursor for the rest.")
    return {"cursor": paging["nextCursor"]} if paging.get("hasNextPage") else None
