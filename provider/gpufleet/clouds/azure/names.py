"""Names, ids and tags. Names are a stored format: a repeated call finds its resource by them."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from gpufleet.clouds.azure.api import Json
from gpufleet.clouds.errors import CloudError
from gpufleet.model.cloud import OWNER_TAG, Ref

SLOT_TAG = "gpufleet-slot"
TOKEN_TAG = "gpufleet-token"
OFFER_TAG = "gpufleet-offer"
RESERVATION_TAG = "gpufleet-reservation"
ZONE_TAG = "gpufleet-zone"  # on a zone-redundant disk, which has no zone of its own

VMS = "providers/Microsoft.Compute/virtualMachines"
DISKS = "providers/Microsoft.Compute/disks"
PLACEMENT_GROUPS = "providers/Microsoft.Compute/proximityPlacementGroups"
SCALE_SETS = "providers/Microsoft.Compute/virtualMachineScaleSets"
RESERVATION_GROUPS = "providers/Microsoft.Compute/capacityReservationGroups"
INTERFACES = "providers/Microsoft.Network/networkInterfaces"
ADDRESSES = "providers/Microsoft.Network/publicIPAddresses"
SECURITY_GROUPS = "providers/Microsoft.Network/networkSecurityGroups"

MAX_TAGS = 50


def unique_name(label: str, *identity: str, suffix: str = "") -> str:
    """Valid for every kind of resource and as a host name, whatever the label holds."""
    readable = re.sub(r"[^a-z0-9]+", "-", label.lower())[:32].strip("-") or "gpufleet"
    digest = hashlib.sha256("\0".join((label, *identity)).encode()).hexdigest()[:12]
    return "-".join(part for part in (readable, suffix, digest) if part)


def is_id(text: str, kind: str) -> bool:
    pattern = rf"/subscriptions/[0-9a-f-]+/resourceGroups/[\w.()-]+/{kind}/[\w.-]+"
    return re.fullmatch(pattern, text, re.IGNORECASE) is not None


def canonical(resource_id: str) -> str:
    """Azure spells one id in several letter cases, depending on the call."""
    return resource_id.lower()


def group_and_name(resource_id: str) -> tuple[str, str]:
    parts = resource_id.split("/")
    return parts[4], parts[-1]


def group_id(resource_id: str) -> str:
    return canonical("/".join(resource_id.split("/")[:5]))


def linked(properties: Json, key: str) -> str:
    """The id that a property points at, or ""."""
    return canonical((properties.get(key) or {}).get("id", ""))


def tags_of(resource: Json) -> dict[str, str]:
    return resource.get("tags") or {}


def zone_of(resource: Json) -> str:
    return str((resource.get("zones") or [""])[0])


def ref_of(resource: Json) -> Ref:
    zone = zone_of(resource) or tags_of(resource).get(ZONE_TAG, "")
    return Ref("azure", resource["location"].lower(), zone, canonical(resource["id"]))


def placed(region: str, zone: str) -> Json:
    return {"location": region, "zones": [zone]} if zone else {"location": region}


def owned(resources: Iterable[Json], region: str, owner: str | None) -> list[Json]:
    ours = (resource for resource in resources if OWNER_TAG in tags_of(resource))
    return [r for r in ours if r["location"].lower() == region and owner in (None, r["tags"][OWNER_TAG])]


def checked_tags(tags: Mapping[str, str]) -> dict[str, str]:
    for key, value in tags.items():
        if not 0 < len(key) <= 512 or re.search(r"[<>%&\\?/]", key):
            raise CloudError(
                f"tags: Azure refuses the key {key!r}. Use 1 to 512 characters, none of <>%&\\?/"
            )
        if len(value) > 256:
            raise CloudError(f"tags.{key} is {len(value)} characters long. Azure takes at most 256.")
    if len(tags) > MAX_TAGS:
        raise CloudError(f"tags: there are {len(tags)} with gpufleet's own. Azure takes at most {MAX_TAGS}.")
    if len({key.lower() for key in tags}) < len(tags):
        raise CloudError(
            f"tags: Azure ignores letter case in keys, so two of {sorted(tags)} clash. Drop one."
        )
    return dict(tags)
