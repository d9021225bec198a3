"""Reads Capacity Reservations and Capacity Blocks."""

from collections.abc import Sequence
from typing import Literal

from gpufleet.clouds.aws.api import Api, Json
from gpufleet.clouds.errors import NoCapacity
from gpufleet.model.offers import Reservation

BLOCK_NOTICE_SECONDS = 1800  # AWS starts to terminate a Capacity Block's instances this long before its end

_STATES: dict[str, Literal["active", "not-started", "expired"]] = {
    "active": "active",
    "expired": "expired",
    "pending": "not-started",
    "scheduled": "not-started",
    "payment-pending": "not-started",
    "assessing": "not-started",
    "delayed": "not-started",
}


def find_all(api: Api, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
    """Returns the reservations with these ids, searching the regions in turn until all are found."""
    missing = {name.lower(): name for name in ids if name.lower().startswith("cr-")}
    found = []
    for region in regions:
        if not missing:
            break
        for reservation in _describe_all(api, region):
            if name := missing.pop(reservation["CapacityReservationId"], None):
                found.append(_to_reservation(api, name, region, reservation))
    return found


def _describe_all(api: Api, region: str) -> list[Json]:
    """Returns all the region's reservations.

    There is no filter by id, and naming one that is elsewhere fails the call.
    """
    return api.items(region, "DescribeCapacityReservations", "CapacityReservations", MaxResults=1000)


def is_capacity_block(reservation: Json) -> bool:
    return reservation.get("ReservationType") == "capacity-block"


def has_own_placement(reservation: Json) -> bool:
    """Returns whether the reservation decides where its machines go, in place of our placement group."""
    return is_capacity_block(reservation) or bool(reservation.get("PlacementGroupArn"))


def for_launch(api: Api, region: str, name: str) -> Json:
    """Returns the reservation as it is now, or raises NoCapacity unless it is active."""
    for reservation in _describe_all(api, region):
        if reservation["CapacityReservationId"] == name.lower():
            if reservation["State"] != "active":
                raise NoCapacity(f"AWS reservation {name} is {reservation['State']}")
            return reservation
    raise NoCapacity(f"AWS {region} no longer has the reservation {name}")


def _to_reservation(api: Api, name: str, region: str, reservation: Json) -> Reservation:
    state, platform = reservation["State"], reservation.get("InstancePlatform", "Linux/UNIX")
    detail = "" if state in _STATES else f"its state is {state}"
    if platform.startswith("Windows") or (platform != "Linux/UNIX" and not api.account.images):
        detail = f"it is for {platform}, and the image is Linux/UNIX"
    notice = BLOCK_NOTICE_SECONDS if is_capacity_block(reservation) else 0
    return Reservation(
        id=name,
        backend="aws",
        region=region,
        zone=reservation["AvailabilityZone"],
        instance_type=reservation["InstanceType"],
        state="unusable" if detail else _STATES[state],
        total=reservation.get("TotalInstanceCount", 0),
        free=reservation.get("AvailableInstanceCount", 0),
        starts_at=reservation["StartDate"].timestamp() if "StartDate" in reservation else None,
        ends_at=reservation["EndDate"].timestamp() - notice if "EndDate" in reservation else None,
        own_placement=has_own_placement(reservation),
        detail=detail,
    )
