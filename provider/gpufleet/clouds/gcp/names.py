"""The names of our resources, and the parts of GCP's links.

Names are a stored format: running machines are found by them.
"""

import hashlib
import logging
import re
from datetime import datetime

from gpufleet.model.cloud import LaunchRequest, Ref

BACKEND = "gcp"
NAME = r"[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?"
_TPU_PREFIX = "gftpu"

log = logging.getLogger("gpufleet.clouds.gcp")


def basename(link: str) -> str:
    """Returns the last part of a link."""
    return link.rpartition("/")[2]


def relative_path(link: str) -> str:
    """Returns the `projects/...` path, given that or a full URL."""
    return re.sub(r"^https://.*?/(?=projects/)", "", link)


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def zonal_ref(zone: str, name: str) -> Ref:
    return Ref(BACKEND, region_of(zone), zone, name)


def unix_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def digest(*parts: str) -> str:
    """Returns ten hex digits that depend on all the parts."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:10]


def slug(text: str) -> str:
    """Returns a readable part of a name. A digest beside it keeps names apart."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:24].strip("-") or "x"


def machine_name(request: LaunchRequest, slot: int, tpu: bool = False) -> str:
    """Returns the name of the request's machine in this slot, which is the same on every repeat."""
    suffix = digest(request.owner, request.fleet, request.token)
    return f"{_TPU_PREFIX if tpu else 'gf'}-{slug(request.fleet)}-{slot}-{suffix}"


def slot_of(name: str) -> int | None:
    """Returns the slot in a machine's name, or None if we didn't name it.

    A copy made in the console carries our labels all the same.
    """
    match = re.fullmatch(rf"(?:gf|{_TPU_PREFIX})-.+-(\d+)-[0-9a-f]{{10}}", name)
    return int(match[1]) if match else None


def is_tpu(ref: Ref) -> bool:
    return ref.id.startswith(f"{_TPU_PREFIX}-")


def name_filter(owner: str | None) -> str:
    """Returns the filter for the owner's resources that have no labels, and so carry it in their names."""
    return f'name eq "gf-{owner or ".*"}-.*"'
