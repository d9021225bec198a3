"""Reservations, by name or as `projects/OWNER/reservations/NAME`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from gpufleet.clouds.errors import AccessDenied, NoCapacity
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.families import ATTACHED_GPUS, family
from gpufleet.clouds.gcp.names import BACKEND, NAME, last, log, region_of, seconds
from gpufleet.model.offers import Reservation

_ID = re.compile(rf"(?:projects/(?P<project>[^/]+)/reservations/)?(?P<name>{NAME})")
_AWS_ID = re.compile(r"cr-[0-9a-f]{17}")  # also a valid name here
_AWAITED = ("PENDING_APPROVAL", "APPROVED", "COMMITTED", "PROCURING", "PROVISIONING")
_GPU_NAMES = {accelerator: name for name, accelerator in ATTACHED_GPUS.items()}


def find_all(api: Api, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
    found = []
    for written in dict.fromkeys(ids):
        if (match := _ID.fullmatch(written)) and not _AWS_ID.fullmatch(written):
            found += _find(api, written, match["project"] or api.project, match["name"], regions)
    return found


def _find(api: Api, written: str, project: str, name: str, regions: Sequence[str]) -> list[Reservation]:
    listed = api.in_regions(
        "reservations.aggregated_list", regions, project=project, filter=f'name = "{name}"'
    )
    by_zone = {last(item.zone): _read(written, item) for item in listed}
    if not any(item.status == "READY" for item in listed):
        # Before its first day, a calendar-mode reservation is absent or inactive. Its order has the dates.
        with suppress(AccessDenied):
            for order in api.in_regions("future_reservations.aggregated_list", regions, project=project):
                if order.reservation_name == name and order.status.procurement_status in _AWAITED:
                    by_zone[last(order.zone)] = _read_order(written, order)
    return [by_zone[zone] for zone in sorted(by_zone)]


def for_launch(api: Api, written: str, zone: str) -> Any:
    """The reservation as it is now, since a launch must repeat its placement and its local SSDs."""
    match = _ID.fullmatch(written)
    found = match and api.find(
        "reservations.get", project=match["project"] or api.project, zone=zone, reservation=match["name"]
    )
    if not found or found.status == "DELETING":
        message = f"GCP reservation {written} no longer exists in {zone}."
        log.warning("%s Skipping it.", message)
        raise NoCapacity(message)
    return found


def _subject(written: str, zone_link: str, machine: Any) -> dict[str, Any]:
    """What is reserved, and where."""
    subject = {
        "id": written,
        "backend": BACKEND,
        "region": region_of(last(zone_link)),
        "zone": last(zone_link),
        "instance_type": machine.machine_type,
        "own_placement": True,  # even with no policy of its own, a reservation refuses ours
    }
    if family(machine.machine_type) == "n1":
        gpus = [last(gpu.accelerator_type) for gpu in machine.guest_accelerators]
        subject["gpu_name"] = _GPU_NAMES.get(gpus[0], gpus[0]) if gpus else None
        subject["gpu_count"] = sum(gpu.accelerator_count for gpu in machine.guest_accelerators)
    return subject


def _read(written: str, item: Any) -> Reservation:
    slots = item.specific_reservation
    state, detail = _state(item)
    return Reservation(
        **_subject(written, item.zone, slots.instance_properties),
        state=state,
        detail=detail,
        total=slots.count,
        free=max(0, slots.assured_count - slots.in_use_count),
        ends_at=seconds(item.delete_at_time) if item.delete_at_time else None,
    )


def _read_order(written: str, order: Any) -> Reservation:
    slots, window = order.specific_sku_properties, order.time_window
    return Reservation(
        **_subject(written, order.zone, slots.instance_properties),
        state="not-started",
        total=slots.total_count,
        free=0,
        starts_at=seconds(window.start_time) if window.start_time else None,
        ends_at=seconds(window.end_time) if window.end_time else None,
    )


def _state(item: Any) -> tuple[Literal["active", "not-started", "expired", "unusable"], str]:
    if item.status == "CREATING":
        return "not-started", ""
    if item.status == "DELETING":
        return "expired", ""
    if item.status != "READY":
        return "unusable", f"its status is {item.status}"
    if not item.specific_reservation.instance_properties.machine_type:
        return "unusable", "it doesn't reserve a machine type"
    if not item.specific_reservation_required:
        return "unusable", "it cannot be targeted by name; matching VMs use it without `reservation`"
    return "active", ""
