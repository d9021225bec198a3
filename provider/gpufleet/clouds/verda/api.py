"""Logs in to Verda's API, sends requests, and translates its refusals."""

import base64
import json
import re
import threading
from typing import Any

from gpufleet.clock import Clock
from gpufleet.clouds.errors import (
    AccessDenied,
    CloudError,
    InUse,
    NoCapacity,
    NoQuota,
    OfferRefused,
    OutcomeUnknown,
)
from gpufleet.clouds.rest import Query, Reply, RestClient, rows_of
from gpufleet.clouds.verda.credentials import find_credentials
from gpufleet.model.cloud import Account, Ref

Json = dict[str, Any]

ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_RENEW_SECONDS = 60  # how long before its end a token is replaced
_GONE = re.compile(r"invalid \w+ id|discontinue a discontinued", re.IGNORECASE)
_BUSY = re.compile(r"can't discontinue an? \w+ instance|attached|in use", re.IGNORECASE)
_SOLD_OUT = re.compile(r"resources|capacity", re.IGNORECASE)
_OVER_QUOTA = re.compile(r"quota|limit", re.IGNORECASE)


class NotFound(CloudError):
    """Verda has no such thing, or has it no longer."""


class _TokenRefused(AccessDenied):
    """The request was refused before it had any effect."""


class Api:
    """One account's requests. It reads the credentials at its first request, and is thread-safe."""

    def __init__(self, account: Account, clock: Clock) -> None:
        self.account, self.clock = account, clock
        self._lock = threading.RLock()
        self._client: RestClient | None = None
        self._token, self._renew_at = "", 0.0

    def call(self, method: str, path: str, body: object = None, query: Query | None = None) -> Any:
        """Returns the body of the reply."""
        try:
            return self._connected().call(method, path, body, query).body
        except _TokenRefused:  # it can end early, such as while this computer sleeps
            self._renew_at = 0
            return self._connected().call(method, path, body, query).body

    def rows(self, path: str, query: Query | None = None) -> list[Json]:
        """Returns a listing."""
        fields = ("id", "status", "location") if path == "/instances" else ()
        return rows_of("verda", path, self.call("GET", path, query=query), *fields)

    def find(self, path: str) -> Json | None:
        """Returns one thing, or None if it is gone."""
        try:
            found = self.call("GET", path)
        except NotFound:
            return None
        if not isinstance(found, dict):
            raise OutcomeUnknown(f"verda answered GET {path} with something other than an object")
        return found

    def create(self, path: str, body: Json) -> str:
        """Makes a thing, and returns its id, which Verda sends as plain text or as a JSON string."""
        made = str(self.call("POST", path, body)).strip()
        if not ID.fullmatch(made):
            raise OutcomeUnknown(f"verda answered POST {path} with no id")
        return made

    def project(self) -> str:
        """Returns the id of the project that the token is for, or "" if the token doesn't tell."""
        try:
            return str(
                json.loads(base64.urlsafe_b64decode(self._valid_token().split(".")[1] + "=="))["project_id"]
            )
        except (LookupError, TypeError, ValueError):
            return ""

    def _connected(self) -> RestClient:
        with self._lock:
            if self._client is None:
                self._client = RestClient(
                    "verda",
                    find_credentials().url,
                    self.clock,
                    lambda: {"Authorization": f"Bearer {self._valid_token()}"},
                    error_of,
                )
            return self._client

    def _valid_token(self) -> str:
        with self._lock:
            if self.clock.now() >= self._renew_at:
                self._token, seconds = _log_in(self.clock)
                self._renew_at = self.clock.now() + max(seconds - _RENEW_SECONDS, seconds / 2)
            return self._token


def _log_in(clock: Clock) -> tuple[str, float]:
    """Returns a new token, and how many seconds it lasts."""
    credentials = find_credentials()

    def refusal(request: str, reply: Reply) -> CloudError:
        if reply.status >= 500:
            return OutcomeUnknown(f"verda answered {request} with {reply.status}")
        return AccessDenied(
            f"verda refused the credentials in {credentials.source} ({reply.status}). "
            "Use a project's Cloud API credentials from Verda's console."
        )

    login = {
        "grant_type": "client_credentials",
        "client_id": credentials.client_id,
        "client_secret": credentials.secret,
    }
    body = (
        RestClient("verda", credentials.url, clock, dict, refusal).call("POST", "/oauth2/token", login).body
    )
    try:
        return body["access_token"], float(body["expires_in"])
    except (KeyError, TypeError, ValueError):
        raise OutcomeUnknown("verda answered POST /oauth2/token with no token") from None


def error_of(request: str, reply: Reply) -> CloudError | None:
    """Translates a refusal. One that isn't in Verda's form, such as a gateway's 404, proves nothing."""
    if not (isinstance(reply.body, dict) and "message" in reply.body):
        return None
    code, message = reply.body.get("code"), str(reply.body["message"])
    said = f"verda refused {request}: {message}"
    if code == "insufficient_funds":
        return NoQuota(f"{said} (the project's balance is too low; add to it in Verda's console)")
    if reply.status == 401:
        return _TokenRefused(said)
    if request == "POST /instances":
        # An outage has the same status and code, and may have come after the machine was made.
        if reply.status == 503 and _SOLD_OUT.search(message):
            return NoCapacity(said)
        if reply.status < 500 and _OVER_QUOTA.search(message):
            return NoQuota(said)
        if "operating system is not valid" in message.lower():
            return OfferRefused(said)
    if reply.status >= 500:
        return None
    if code == "not_found" or _GONE.search(message):
        return NotFound(said)
    if _BUSY.search(message):
        return InUse(said)
    return AccessDenied(said) if reply.status == 403 else CloudError(said)


def ref_of(region: str, thing_id: str) -> Ref:
    return Ref("verda", region, "", thing_id)
