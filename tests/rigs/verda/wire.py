"""The forms that Verda's requests and replies share."""

from datetime import datetime, timezone

from tests.rigs.cloud import Reply
from tests.rigs.cloud_state import Refusal

MAX_TAGS = 10
# By a Refusal's kind: the status, the code, and the message where Verda always has the same one.
ERRORS = {
    "no-capacity": (503, "service_unavailable", "Not enough resources to deploy this instance"),
    "not-in-zone": (503, "service_unavailable", "Not enough resources to deploy this instance"),
    "outage": (503, "service_unavailable", "Service temporarily unavailable"),
    "no-quota": (400, "invalid_request", "Instance quota exceeded"),
    "no-funds": (402, "insufficient_funds", "Insufficient funds"),
    "not-found": (404, "not_found", None),
    "conflict": (409, "conflict", None),
    "in-use": (400, "invalid_request", "Volume is attached to a running instance"),
    "not-ready": (403, "forbidden_action", None),
    "invalid": (400, "invalid_request", None),
    "throttled": (429, "rate_limit_exceeded", "Too many requests"),
    "denied": (403, "forbidden_action", None),
    "unauthenticated": (401, "unauthorized_request", "Access token is missing or invalid"),
    "server-error": (500, "server_error", "Internal server error"),
}


def error_reply(refusal):
    status, code, message = ERRORS[refusal.kind]
    return Reply.json({"code": code, "message": message or refusal.message}, status)


def require(condition, message):
    if not condition:
        raise Refusal("invalid", message)


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds")[:-6] + "Z"


def parse_tags(tags, present=None):
    """Returns the tags that a thing has once these are added."""
    result = dict(present or {})
    for tag in tags or ():
        key, value = tag["key"].lower(), tag.get("value", "")
        require(0 < len(key) <= 63 and len(value) <= 127, "Tag key or value is too long")
        if key in result:
            raise Refusal("conflict", f"Tag {key} already exists")
        result[key] = value
    require(len(result) <= MAX_TAGS, f"tags must contain no more than {MAX_TAGS} elements")
    return result


def render_tags(tags):
    return [{"id": f"tag-{key}", "key": key, "value": value} for key, value in tags.items()]
