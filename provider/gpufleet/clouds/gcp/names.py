"""Names, labels and descriptions. All three are stored formats: running machines are found by them.

Labels are for filters and bills, and hold only lower-case text. So the exact names of the fleet, the stack
and the volume go in the description, as JSON. Policies and firewall rules have no labels at all.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from gpufleet.clouds.errors import CloudError
from gpufleet.model.cloud import OWNER_TAG, STACK_TAG, LaunchRequest, Ref

BACKEND = "gcp"
TOKEN_LABEL = "gpufleet-token"
OFFER_LABEL = "gpufleet-offer"
NAME = r"[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?"
_TPU_PREFIX = "gftpu"
_MAX_LABELS = 64
_MAX_LABEL_LENGTH = 63

log = logging.getLogger("gpufleet.clouds.gcp")


def last(link: str) -> str:
    return link.rpartition("/")[2]


def relative(link: str) -> str:
    """`projects/...`, from that or from a full URL."""
    return re.sub(r"^https://.*?/(?=projects/)", "", link)


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def zonal_ref(zone: str, name: str) -> Ref:
    return Ref(BACKEND, region_of(zone), zone, name)


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:10]


def slug(text: str) -> str:
    """A readable part of a name. A digest beside it keeps names apart."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:24].strip("-") or "x"


def machine_name(request: LaunchRequest, slot: int, tpu: bool = False) -> str:
    suffix = digest(request.owner, request.fleet, request.token)
    return f"{_TPU_PREFIX if tpu else 'gf'}-{slug(request.fleet)}-{slot}-{suffix}"


def slot_of(name: str) -> int | None:
    """None for a machine that only carries our labels, such as a copy made in the console."""
    match = re.fullmatch(rf"(?:gf|{_TPU_PREFIX})-.+-(\d+)-[0-9a-f]{{10}}", name)
    return int(match[1]) if match else None


def is_tpu(ref: Ref) -> bool:
    return ref.id.startswith(f"{_TPU_PREFIX}-")


def owner_filter(owner: str | None) -> str:
    return f'labels.{OWNER_TAG} = "{owner}"' if owner else f"labels.{OWNER_TAG}:*"


def name_filter(owner: str | None) -> str:
    """For what has no labels, and so carries its owner in its name."""
    return f'name eq "gf-{owner or ".*"}-.*"'


def describe(**facts: Any) -> str:
    return json.dumps({"gpufleet": 1, **{key: value for key, value in facts.items() if value}})


def described(description: str) -> dict[str, Any]:
    """What `describe` wrote, or nothing for anyone else's text."""
    try:
        facts = json.loads(description)
    except ValueError:
        return {}
    return facts if isinstance(facts, dict) and "gpufleet" in facts else {}


def stack_of(labels: Mapping[str, str], facts: Mapping[str, Any]) -> str:
    """The exact name, unless the label was changed since."""
    exact, label = facts.get("stack", ""), labels.get(STACK_TAG, "")
    return exact if _label_text(exact)[:_MAX_LABEL_LENGTH] == label else label


def _label_text(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text.lower())


def to_labels(tags: Mapping[str, str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, value in tags.items():
        name, text = _label_text(key), _label_text(value)
        if key.startswith("gpufleet-"):
            text = text[:_MAX_LABEL_LENGTH]
        elif not name[:1].isalpha() or max(len(name), len(text)) > _MAX_LABEL_LENGTH:
            raise CloudError(
                f"tags.{key}: {value!r} cannot be a GCP label. Start the key with a letter, "
                f"and keep the key and the value to {_MAX_LABEL_LENGTH} characters each."
            )
        elif (name, text) != (key, value):
            log.warning("GCP labels are limited: the tag %r is stored as %s=%s", f"{key}={value}", name, text)
        if name in labels:
            raise CloudError(f"tags.{key} and another tag would both be the GCP label {name!r}. Rename one.")
        labels[name] = text
    if len(labels) > _MAX_LABELS:
        raise CloudError(
            f"tags: with gpufleet's own there are {len(labels)}, and GCP takes {_MAX_LABELS}. Remove some."
        )
    return labels


def relabelled(labels: Mapping[str, str], tags: Mapping[str, str], remove: Sequence[str]) -> dict[str, str]:
    dropped = {_label_text(key) for key in remove}
    return {key: value for key, value in labels.items() if key not in dropped} | to_labels(tags)
