"""Reads reservations, whose ids are a name or `projects/OWNER/reservations/NAME`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from gpufleet.clouds.errors import AccessDenied, NoCapacity
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.families import ATTACHED_GPUS, family
from gpufleet.clouds.gcp.names import BACKEND, NAME, basename, log, region_of, unix_time
from gpufleet.model.offers import Reservation

_ID = re.compile(rf"(?:projects/(?P<project>[^/]+)/reservations/)?(?P<name>{NAME})")
_AWS_ID = re.compile(r"cr-[0-9a-f]{17}")  # also a valid name here
_PENDING_STATUSES = ("PENDING_APPROVAL", "APPROVED", "COMMITTED", "PROCURING", "PROVISIONING")
_GPU_NAMES = {accelerator: name for name, accelerator in ATTACHED_GPUS.items()}


def find_all(api: Api, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
    """Returns the reservations with these ids, one for each zone that has the name."""
    found = []
    for reservation_id in dict.fromkeys(ids):
        if (match := _ID.fullmatch(reservation_id)) and not _AWS_ID.fullmatch(reservation_id):
            found += _find(api, reservation_id, match["project"] or api.project, match["name"], regions)
    return found


def _find(
    api: Api, reservation_id: str, project: str, name: str, regions: Sequence[str]
) -> list[Reservation]:
    listed = api.aggregated_items(
        "reservations.aggregated_list", regions, project=project, filter=f'name = "{name}"'
    )
    by_zone = {
        basename(reservation.zone): _to_reservation(reservation_id, reservation) for reservation in listed
    }
    if not any(reservation.status == "READY" for reservation in listed):
        # Before its first day, a calendar-mode reservation is absent or inactive. Its request has the dates.
        with suppress(AccessDenied):
            for future in api.aggregated_items(
                "future_reservations.aggregated_list", regions, project=project
            ):
                if future.reservation_name == name and future.status.procurement_status in _PENDING_STATUSES:
                    by_zone[basename(future.zone)] = _from_future_reservation(reservation_id, future)
    return [by_zone[zone] for zone in sorted(by_zone)]


def for_launch(api: Api, reservation_id: str, zone: str) -> Any:
    """Returns the reservation as it is now, or raises NoCapacity if it is gone.

    A launch must repeat its placement and its local SSDs.
    """
    match = _ID.fullmatch(reservation_id)
    found = match and api.find(
        "reservations.get", project=match["project"] or api.project, zone=zone, reservation=match["name"]
    )
    if not found or found.status == "DELETING":
        message = f"GCP reservation {reservation_id} no longer exists in {zone}."
        log.warning("%s Skipping it.", message)
        raise NoCapacity(message)
    return found


def _common_fields(reservation_id: str, zone_link: str, machine: Any) -> dict[str, Any]:
    """Returns the fields of a Reservation that say what is reserved, and where."""
    fields = {
        "id": reservation_id,
        "backend": BACKEND,
        "region": region_of(basename(zone_link)),
        "zone": basename(zone_link),
        "instance_type": machine.machine_type,
        "own_placement": True,  # even with no policy of its own, a reservation refuses ours
    }
    if family(machine.machine_type) == "n1":
        gpus = [basename(gpu.accelerator_type) for gpu in machine.guest_accelerators]
        fields["gpu_name"] = _GPU_NAMES.get(gpus[0], gpus[0]) if gpus else None
        fields["gpu_count"] = sum(gpu.accelerator_count for gpu in machine.guest_accelerators)
    return fields


def _to_reservation(reservation_id: str, reservation: Any) -> Reservation:
    slots = reservation.specific_reservation
    state, detail = _state(reservation)
    return Reservation(
        **_common_fields(reservation_id, reservation.zone, slots.instance_properties),
        state=state,
        detail=detail,
        total=slots.count,
        free=max(0, slots.assured_count - slots.in_use_count),
        ends_at=unix_time(reservation.delete_at_time) if reservation.delete_at_time else None,
    )


def _from_future_reservation(reservation_id: str, future: Any) -> Reservation:
    slots, window = future.specific_sku_properties, future.time_window
    return Reservation(
        **_common_fields(reservation_id, future.zone, slots.instance_properties),
        state="not-started",
        total=slots.total_count,
        free=0,
        starts_at=unix_time(window.start_time) if window.start_time else None,
        ends_at=unix_time(window.end_time) if window.end_time else None,
    )


def _state(reservation: Any) -> tuple[Literal["active", "not-started", "expired", "unusable"], str]:
    """Returns the reservation's state, and the reason if that is "unusable"."""
    if reservation.status == "CREATING":
        return "not-started", ""
    if reservation.status == "DELETING":
        return "expired", ""
    if reservation.status != "READY":
        return "unusable", f"its status is {reservation.status}"
    if not reservation.specific_reservation.instance_properties.machine_type:
        return "unusable", "it doesn't reserve a machine type"
    if not reservation.specific_reservation_required:
        return "unusable", "it cannot be targeted by name; matching VMs use it without `reservation`"
    return "active", ""
