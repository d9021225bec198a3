"""Calls to the SDK by name, such as `instances.get`, with paging, operations and errors handled once."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import google.auth

from gpufleet.clouds.errors import CloudError, OutcomeUnknown
from gpufleet.clouds.gcp import sdk
from gpufleet.clouds.gcp.errors import NotFound, check_operation, check_tpu_operation, translated
from gpufleet.clouds.gcp.names import last, region_of

T = TypeVar("T")
R = TypeVar("R")

_CALL_SECONDS = 60
_WAIT_CALL_SECONDS = 150  # the server holds a `wait` for up to two minutes
_OPERATION_SECONDS = 900
_WORKERS = 8  # below the 10 connections that a client keeps


class Api:
    def __init__(
        self,
        project: str | None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._project = project
        self._clock = clock
        self._sleep = sleep
        self._lock = threading.RLock()
        self._credentials: Any = None
        self._clients: dict[str, Any] = {}

    @property
    def project(self) -> str:
        if not self._project:
            self._log_in()
        if not self._project:
            raise CloudError("GCP's credentials name no project. Set backends.gcp.project.")
        return self._project

    def call(self, call: str, timeout: float = _CALL_SECONDS, **request: Any) -> Any:
        service, method = call.split(".")
        if service != "tpu":
            request.setdefault("project", self.project)
        with translated(call):
            return getattr(self._client(service), method)(request=request, retry=None, timeout=timeout)

    def find(self, call: str, **request: Any) -> Any | None:
        try:
            return self.call(call, **request)
        except NotFound:
            return None

    def pages(self, call: str, **request: Any) -> Iterator[Any]:
        # The SDK's pagers would retry later pages for ten minutes, and raise their own errors.
        while True:
            page = self.call(call, **request)
            yield page
            if not page.next_page_token:
                return
            request["page_token"] = page.next_page_token

    def items(self, call: str, **request: Any) -> list[Any]:
        return [item for page in self.pages(call, **request) for item in page.items]

    def in_regions(self, call: str, regions: Iterable[str], **request: Any) -> list[Any]:
        """An aggregated list's items in these regions. An outage elsewhere doesn't matter."""
        wanted, found = set(regions), []
        for page in self.pages(call, **request):
            silent = [name for name, scope in page.items.items() if scope.warning.code == "UNREACHABLE"]
            require_reached(call, [*page.unreachables, *silent], wanted)
            for name, scope in page.items.items():
                if name.startswith("zones/") and region_of(last(name)) in wanted:
                    found += getattr(scope, call.split(".")[0])
        return found

    def start(self, call: str, **request: Any) -> Any:
        """Start a Compute Engine operation. The `_unary` methods return it as it is, with no poller."""
        return self.call(f"{call}_unary", **request)

    def change(self, call: str, **request: Any) -> None:
        self.finish(call, self.start(call, **request))

    def finish(self, call: str, operation: Any) -> None:
        for _ in self.patiently(call):
            if not is_done(operation):
                operation = self._wait(operation)
            if is_done(operation):
                break
        check_operation(call, operation)

    def finish_tpu(self, call: str, operation: Any) -> None:
        for _ in self.patiently(call):
            if not operation.done:
                operation = self._follow("tpu.get_operation", name=operation.name)
            if operation.done:
                break
        check_tpu_operation(call, operation)

    def patiently(self, what: str) -> Iterator[None]:
        """Turns of a polling loop, ever further apart, until the time for an operation is spent."""
        deadline, pause = self._clock() + _OPERATION_SECONDS, 0.1
        while self._clock() < deadline:
            yield
            self._sleep(pause)
            pause = min(pause * 1.5, 5)
        raise OutcomeUnknown(f"GCP {what} has not finished after {_OPERATION_SECONDS // 60} minutes.")

    def _wait(self, operation: Any) -> Any:
        request = {"operation": operation.name, "timeout": _WAIT_CALL_SECONDS}
        if operation.zone:
            return self._follow("zone_operations.wait", zone=last(operation.zone), **request)
        if operation.region:
            return self._follow("region_operations.wait", region=last(operation.region), **request)
        return self._follow("global_operations.wait", **request)

    def _follow(self, call: str, **request: Any) -> Any:
        try:
            return self.call(call, **request)
        except NotFound as error:  # the operation is missing, which says nothing of its target
            raise OutcomeUnknown(str(error)) from error

    def _log_in(self) -> Any:
        with self._lock, translated("login"):
            if self._credentials is None:
                scopes = ["https://www.googleapis.com/auth/cloud-platform"]
                self._credentials, project = google.auth.default(scopes=scopes)
                self._project = self._project or project
            return self._credentials

    def _client(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                credentials = self._log_in()  # first, since it fails faster than the SDK imports
                self._clients[service] = sdk.client_class(service)(
                    credentials=credentials,
                    transport="rest",
                    client_options={"api_endpoint": _endpoint("TPU" if service == "tpu" else "COMPUTE")},
                )
            return self._clients[service]


def _endpoint(api: str) -> str | None:
    """gcloud's setting for private endpoints. It ends in the API's path, which the SDK adds itself."""
    url = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api}")
    return urlsplit(url)._replace(path="").geturl() if url else None


def is_done(operation: Any) -> bool:
    return bool(operation.status.name == "DONE")


def require_reached(call: str, unreachable: Iterable[str], regions: set[str]) -> None:
    """A list that lacks a zone must not pass for a zone with nothing in it."""
    if zones := sorted({last(name) for name in unreachable if region_of(last(name)) in regions}):
        raise OutcomeUnknown(f"GCP {call} could not reach {', '.join(zones)}.")


def together(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Every item is tried, even if one fails. The first failure is then raised."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        futures = [pool.submit(work, item) for item in items]
    return [future.result() for future in futures]
