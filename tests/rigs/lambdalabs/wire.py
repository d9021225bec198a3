"""How Lambda words its refusals, and which requests its schemas refuse."""

import re

from tests.rigs.cloud import Reply
from tests.rigs.cloud_state import Refusal

_NO_CAPACITY = (
    400,
    "instance-operations/launch/insufficient-capacity",
    "Not enough capacity to fulfill launch request.",
)
_ERRORS = {
    "no-capacity": _NO_CAPACITY,
    "not-in-zone": _NO_CAPACITY,
    "no-quota": (400, "global/quota-exceeded", "Quota exceeded."),
    "invalid": (400, "global/invalid-parameters", None),
    "in-use": (400, "ssh-keys/key-in-use", None),
    "unauthenticated": (401, "global/invalid-api-key", "API key was invalid, expired, or deleted."),
    "denied": (403, "global/account-inactive", "Your account is inactive."),
    "not-found": (404, "global/object-does-not-exist", None),
    "throttled": (429, "global/rate-limited", "Too many requests."),
    "server-error": (500, "global/internal-error", "An internal server error occurred."),
}
_SUGGESTIONS = {
    "no-quota": "Contact Support to increase your quota.",
    "unauthenticated": "Check your API key or create a new one, then try again.",
    "denied": "Make sure you have verified your email address and have a valid payment method.",
}


def error_reply(refusal):
    status, code, message = _ERRORS[refusal.kind]
    error = {"code": refusal.code or code, "message": message or refusal.message}
    if refusal.kind in _SUGGESTIONS:
        error["suggestion"] = _SUGGESTIONS[refusal.kind]
    return Reply.json({"error": error}, status, {"Retry-After": "1"} if status == 429 else None)


def require(condition, field):
    if not condition:
        raise Refusal("invalid", f"Invalid request data: {field}")


def read_tags(entries):
    """Returns a request's tags as a dict."""
    for entry in entries:
        key, value = entry["key"], entry["value"]
        require(re.fullmatch(r"[a-z][a-z0-9:-]+", key) and len(key) <= 55, f"tag key {key}")
        require(not key.startswith("lambda-ai-"), f"reserved tag key {key}")
        require(isinstance(value, str) and len(value) <= 128, f"the value of tag {key}")
    return {entry["key"]: entry["value"] for entry in entries}
