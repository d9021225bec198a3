"""Writes and reads the marks by which a machine is recognised on a cloud that has no launch tokens.

An adapter stores them in the call that creates the machine: as tags, or wherever its listings return text.
"""

import re
from collections.abc import Mapping
from typing import Any

from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, STACK_TAG, LaunchRequest, Machine, Ref

LAUNCH_TAG = "gpufleet-launch"  # several facts in one, since a cloud may allow as few as ten tags
MARKS = (OWNER_TAG, FLEET_TAG, STACK_TAG, LAUNCH_TAG)
MAX_LENGTH = 127  # of a mark's value

_LAUNCH = re.compile(r"(\d+):(\w+):(\w+):(\d+):(\d*):(\w*):([^:]+)", re.ASCII)


def marks_of(request: LaunchRequest, user: str, now: float) -> dict[str, str]:
    """Returns the marks for the one machine of a request, whose login is `user`."""
    (slot,), offer = request.slots, request.offer
    launch = slot, request.token, offer.key, int(now), offer.shape.disk_gb or "", request.workload, user
    return {
        OWNER_TAG: request.owner,
        FLEET_TAG: request.fleet,
        STACK_TAG: request.tags.get(STACK_TAG, "")[:MAX_LENGTH],
        LAUNCH_TAG: ":".join(map(str, launch)),
    }


def marked_machine(ref: Ref, marks: Mapping[str, str], **reported: Any) -> Machine | None:
    """Returns the machine with these marks and with what its cloud reports, or None if it isn't ours."""
    if not (marks.get(OWNER_TAG) and (launch := _LAUNCH.fullmatch(marks.get(LAUNCH_TAG, "")))):
        return None
    slot, token, offer_key, launched_at, disk_gb, workload, user = launch.groups()
    return Machine(
        ref,
        owner=marks[OWNER_TAG],
        fleet=marks.get(FLEET_TAG, ""),
        slot=int(slot),
        token=token,
        offer_key=offer_key,
        user=user,
        launched_at=float(launched_at),
        disk_gb=int(disk_gb) if disk_gb else None,
        stack=marks.get(STACK_TAG, ""),
        workload=workload,
        **reported,
    )
