"""Lambda's API: the login, the replies and what each refusal means."""

import os
import re
from pathlib import Path
from typing import Any

from gpufleet.clock import Clock
from gpufleet.clouds.errors import AccessDenied, CloudError, InUse, NoCapacity, NoQuota, OutcomeUnknown
from gpufleet.clouds.rest import Recent, Reply, RestClient, rows_of

URL = "https://cloud.lambda.ai/api/v1"
KEY_FILE = "~/.lambda_cloud/lambda_keys"
LOGIN_FIX = f"Set LAMBDA_API_KEY to an API key from Lambda's console, or put `api_key = KEY` in {KEY_FILE}."

Json = dict[str, Any]


class NotFound(CloudError):
    """A request names something that the account doesn't have."""


_ERRORS: dict[str, type[CloudError]] = {
    "instance-operations/launch/insufficient-capacity": NoCapacity,
    "global/quota-exceeded": NoQuota,
    "global/invalid-address": NoQuota,  # for billing, so only launches fail
    "global/object-does-not-exist": NotFound,
    "ssh-keys/key-in-use": InUse,
}


class Api:
    """One account's requests, of which Lambda takes one a second."""

    def __init__(self, clock: Clock) -> None:
        url = os.environ.get("LAMBDA_API_BASE_URL") or URL
        self._client = RestClient("lambda", url, clock, _login, _error_of, interval=1)
        self._recent = Recent(clock)

    def call(self, method: str, path: str, body: Json | None = None, allow: tuple[int, ...] = ()) -> Any:
        """Returns the reply's data, or None for a refusal whose status is in `allow`."""
        reply = self._client.call(method, path, body, allow=allow)
        return None if reply.status in allow else _data(reply.body)

    def recent(self, path: str) -> Any:
        """Reads something that all regions ask for, such as the stock, at most once in a few seconds."""
        return self._recent.get(path, lambda: self.call("GET", path))

    def instances(self) -> list[Json]:
        """Returns the instances of all regions."""

        def following(body: Json) -> dict[str, str] | None:
            return {"page_token": body["page_token"]} if body.get("page_token") else None

        fields = "id", "status", "region", "instance_type"
        pages = map(_data, self._client.pages("/instances", {}, following))
        return [each for page in pages for each in rows_of("lambda", "/instances", page, *fields)]


def _data(body: Any) -> Any:
    if not (isinstance(body, dict) and "data" in body):
        raise OutcomeUnknown("lambda sent a reply that is not its API's. A proxy may be in the way.")
    return body["data"]


def _login() -> dict[str, str]:
    key = os.environ.get("LAMBDA_API_KEY", "").strip() or _key_in_file()
    return {"Authorization": "Bearer " + key.strip("\"'")}


def _key_in_file() -> str:
    try:
        text = Path(KEY_FILE).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise AccessDenied(
            f"There is no key for lambda ({KEY_FILE}: {error.strerror}). {LOGIN_FIX}"
        ) from None
    except UnicodeError:
        raise AccessDenied(f"lambda's {KEY_FILE} is not UTF-8. Save it as UTF-8.") from None
    if not (line := re.search(r"^[ \t]*api_key[ \t]*=[ \t]*(\S+)", text, re.MULTILINE)):
        raise AccessDenied(f"There is no key for lambda in {KEY_FILE}. {LOGIN_FIX}")
    return line[1]


def _error_of(request: str, reply: Reply) -> CloudError | None:
    error = reply.body.get("error") if isinstance(reply.body, dict) else None
    if not isinstance(error, dict):
        return None
    code = error.get("code", "")
    said = (
        f"lambda refused {request} ({code}): {error.get('message')} {error.get('suggestion') or ''}".strip()
    )
    if reply.status >= 500 or code.startswith("provider/"):  # one of Lambda's own suppliers has failed
        return OutcomeUnknown(said)
    return _ERRORS.get(code, AccessDenied if reply.status in (401, 403) else CloudError)(said)
