"""The connection to Azure Resource Manager.

Resources are plain dicts in their wire form. Compute has its own SDK client. The few network calls go through
the generic resource client, since importing azure-mgmt-network costs more than all the rest together.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from gpufleet.clouds.azure.errors import LOG_IN, Missing, translated
from gpufleet.clouds.errors import AccessDenied, CloudError, OutcomeUnknown
from gpufleet.model.cloud import Account

Json = dict[str, Any]
T = TypeVar("T")
R = TypeVar("R")

COMPUTE_API = "2026-04-01"
NETWORK_API = "2026-05-01"
ENDPOINT_VARIABLE = "AZURE_RESOURCE_MANAGER_URL"
PARALLEL_CALLS = 32
OPERATION_SECONDS = 20 * 60  # the largest sizes take over ten minutes to be made
POLL_SECONDS = 1  # where Azure sends no Retry-After


class Arm:
    def __init__(
        self,
        account: Account,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
        patience: float = OPERATION_SECONDS,
    ) -> None:
        self.account = account
        self.subscription_id = subscription_id(account)
        self.scope = f"/subscriptions/{self.subscription_id}"
        self._clock, self._sleep, self._patience = clock, sleep, patience
        self._lock = threading.Lock()
        self._settings: Json = {}
        self._clients: dict[type, Any] = {}

    @property
    def compute(self) -> Any:
        from azure.mgmt.compute import ComputeManagementClient

        return self._client(ComputeManagementClient)

    @property
    def generic(self) -> Any:
        from azure.mgmt.resource.resources import ResourceManagementClient

        return self._client(ResourceManagementClient)

    def _client(self, kind: type) -> Any:
        with self._lock:
            if kind not in self._clients:
                self._settings = self._settings or _client_settings()
                self._clients[kind] = kind(subscription_id=self.subscription_id, **self._settings)
            return self._clients[kind]

    def get(self, path: str, api: str, doing: str, **query: str) -> Json | None:
        with suppress(Missing):
            return self._read(path, {"api-version": api, **query}, doing)
        return None

    def listing(self, path: str, api: str, doing: str, **query: str) -> list[Json]:
        """Every page. The SDK's own pagers spend far longer building models than reading the reply."""
        page = self.get(path, api, doing, **query) or {}
        found = list(page.get("value", []))
        while page.get("nextLink"):
            page = self._read(page["nextLink"], {}, doing)
            found += page.get("value", [])
        return found

    def _read(self, url: str, query: dict[str, str], doing: str) -> Json:
        from azure.core.exceptions import HttpResponseError
        from azure.core.rest import HttpRequest
        from azure.mgmt.core.exceptions import ARMErrorFormat

        with translated(doing):
            response = self.generic.send_request(HttpRequest("GET", url, params=query))
            if response.status_code != 200:
                raise HttpResponseError(response=response, error_format=ARMErrorFormat)
            return dict(response.json())

    def finish(self, doing: str, begin: Callable[..., Any], *args: Any, **options: Any) -> None:
        """Start a long-running operation and wait for its end."""
        with translated(doing):
            poller = begin(*args, **options)
            poller.wait(self._patience)  # which returns in silence when the time is up
        if not poller.done():
            raise self._too_slow(doing)

    def rounds(self, doing: str) -> Iterator[None]:
        """Paces a polling loop, and ends it with OutcomeUnknown. Long waits poll less often."""
        start = self._clock()
        while True:
            yield
            waited = self._clock() - start
            if waited > self._patience:
                raise self._too_slow(doing)
            self._sleep(min(max(waited / 5, 0.2), 10))

    def _too_slow(self, doing: str) -> OutcomeUnknown:
        return OutcomeUnknown(f"Azure took over {self._patience:g} s to {doing}, and may still do it.")


class Part:
    """One part of the adapter."""

    def __init__(self, arm: Arm) -> None:
        self.arm = arm


def each(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Calls side by side. All of them are made before the first error is raised."""
    with ThreadPoolExecutor(PARALLEL_CALLS) as pool:
        futures = [pool.submit(call, item) for item in items]
    return [future.result() for future in futures]


def subscription_id(account: Account) -> str:
    given = account.options.get("subscription_id") or os.environ.get("AZURE_SUBSCRIPTION_ID", "")
    try:
        return str(uuid.UUID(given.strip()))
    except ValueError:
        raise CloudError(
            f"backends.azure.subscription_id is {given!r}, which is not a subscription's id. "
            "`az account show --query id` prints yours."
        ) from None


def _client_settings() -> Json:
    import requests
    from azure.core.pipeline.transport import RequestsTransport
    from azure.identity import DefaultAzureCredential

    try:
        credential = DefaultAzureCredential(retry_total=2)
    except ValueError as error:
        raise AccessDenied(f"Azure's credentials are not valid: {error} {LOG_IN}") from error
    session = requests.Session()
    session.mount("https://", requests.adapters.HTTPAdapter(pool_maxsize=2 * PARALLEL_CALLS))
    settings = {
        "credential": _SharedLogin(credential),
        "transport": RequestsTransport(
            session=session, session_owner=False, connection_timeout=20, read_timeout=120
        ),
        "retry_total": 0,
        "polling_interval": POLL_SECONDS,
    }
    if endpoint := os.environ.get(ENDPOINT_VARIABLE, "").rstrip("/"):
        if not endpoint.startswith("https://"):
            raise CloudError(f"{ENDPOINT_VARIABLE} is {endpoint!r}. It must start with https://.")
        settings |= {"base_url": endpoint, "credential_scopes": [f"{endpoint}/.default"]}
    return settings


class _SharedLogin:
    """One token for all clients and threads. Otherwise each of them would start an `az` process."""

    def __init__(self, credential: Any) -> None:
        self._credential = credential
        self._lock = threading.Lock()
        self._token: Any = None

    def get_token(self, *scopes: str, **options: Any) -> Any:
        with self._lock:
            if self._token is None or options.get("claims") or self._token.expires_on < time.time() + 300:
                self._token = self._credential.get_token(*scopes, **options)
            return self._token
