"""Makes, finds, grows and deletes Verda's block volumes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from gpufleet.clock import wait_until
from gpufleet.clouds.aux_names import aux_owner
from gpufleet.clouds.errors import CloudError, InUse, OutcomeUnknown, Throttled
from gpufleet.clouds.verda.api import ID, Api, Json, NotFound, ref_of
from gpufleet.clouds.verda.tags import tag_list, tags_of
from gpufleet.model.cloud import (
    OWNER_TAG,
    RETAIN_TAG,
    VOLUME_TAG,
    Attachment,
    Device,
    Disk,
    DiskRequest,
    Ref,
)

_VISIBLE_SECONDS = 60  # how long a volume may take to be listed
_CHANGE_SECONDS = 300
_GONE = ("deleting", "deleted", "canceled")
_BLOCK_TYPES = ("NVMe", "HDD")  # the others are shared filesystems, or belong to one host
_ATTACHMENT_STATES: dict[str, Literal["attaching", "attached", "detaching"]] = {
    "attaching": "attaching",
    "attached": "attached",
    "detaching": "detaching",
}


def present_volumes(api: Api, region: str) -> list[Json]:
    """Returns all of the project's volumes in the region, oldest first."""
    rows = [row for row in api.rows("/volumes") if row["location"] == region and row["status"] not in _GONE]
    return sorted(rows, key=lambda row: (row["created_at"], row["id"]))


def create_disk(api: Api, request: DiskRequest) -> Disk:
    """Makes the volume unless it is listed. It takes its own back if an older one then shows up."""
    named: list[Json] = []

    def is_listed(volume_id: str | None = None) -> bool:
        named[:] = [
            row
            for row in present_volumes(api, request.region)
            if ((disk := _disk_of(row)).owner, disk.name) == (request.owner, request.name)
        ]
        return any(volume_id in (None, row["id"]) for row in named)

    def has_appeared(volume_id: str | None) -> bool:
        try:
            return is_listed(volume_id)
        except (OutcomeUnknown, Throttled):  # the caller would start over, and might make a second one
            return False

    def is_ready() -> bool:
        return is_listed() and named[0]["status"] not in ("ordered", "creating")

    if not is_listed():
        made = None
        with suppress(OutcomeUnknown):
            made = api.create("/volumes", _volume_spec(api, request))
        if not wait_until(lambda: has_appeared(made), api.clock, _VISIBLE_SECONDS):
            raise (CloudError if made else OutcomeUnknown)(
                f"verda was asked for volume {request.name}, but does not list it after {_VISIBLE_SECONDS} s"
            )
        if made and named[0]["id"] != made:  # an interrupted `up` made one that was not listed yet
            delete_volume(api, made)
    if not wait_until(is_ready, api.clock, _CHANGE_SECONDS):
        raise OutcomeUnknown(f"verda has not finished making volume {request.name} after {_CHANGE_SECONDS} s")
    return _disk_of(named[0])


def disks(api: Api, region: str, owner: str | None) -> list[Disk]:
    made = map(_disk_of, present_volumes(api, region))
    return [disk for disk in made if disk.owner and owner in (None, disk.owner)]


def find_disk(api: Api, region: str, disk_id: str) -> Disk | None:
    row = api.find(f"/volumes/{disk_id}") if ID.fullmatch(disk_id) else None
    if not row or row["location"] != region or row["status"] in _GONE:
        return None
    if row["is_os_volume"] and aux_owner(row["name"], region):
        raise CloudError(
            f"verda's volume {disk_id} is the OS disk {row['name']}, and gpufleet deletes a disk with such a "
            "name once no machine has it. Rename it in Verda's console."
        )
    return _disk_of(row)


def grow_disk(api: Api, ref: Ref, size_gb: int) -> None:
    def has_grown() -> bool:
        return _existing(api, ref).size_gb >= size_gb

    if (disk := _existing(api, ref)).size_gb >= size_gb:
        return
    if disk.attachments:  # its guest would not see the new size, and knows it by the old one
        raise InUse(
            f"verda grows volume {ref.id} only while no machine has it, and {disk.attachments[0].machine.id} "
            "does. Keep its size until that node has gone."
        )
    api.call("PUT", "/volumes", {"action": "resize", "id": ref.id, "size": size_gb})
    if not wait_until(has_grown, api.clock, _CHANGE_SECONDS):
        raise OutcomeUnknown(f"verda has not grown volume {ref.id} after {_CHANGE_SECONDS} s")


def delete_disk(api: Api, ref: Ref) -> None:
    if disk := find_disk(api, ref.region, ref.id):
        if disk.attachments:  # Verda itself would take it from a machine that is shut down
            raise InUse(f"verda's volume {ref.id} is attached to {disk.attachments[0].machine.id}")
        delete_volume(api, ref.id)


def delete_volume(api: Api, volume_id: str) -> None:
    """Deletes a volume for good, since one in the trash still counts against the quota."""
    with suppress(NotFound):
        api.call("DELETE", f"/volumes/{volume_id}", {"is_permanent": True})


def check_launchable(api: Api, refs: Sequence[Ref]) -> None:
    """Raises unless a new machine can take these volumes, and its guest can tell them apart."""
    by_size: dict[int, Disk] = {}
    for disk in (_existing(api, ref) for ref in refs):
        name = disk.name or disk.ref.id
        if disk.type not in _BLOCK_TYPES:
            raise CloudError(f"verda's volume {name} is of type {disk.type}. Use one of type NVMe or HDD.")
        if (other := by_size.setdefault(disk.size_gb, disk)) is not disk:
            raise CloudError(
                f"verda's volumes {other.name or other.ref.id} and {name} both have {disk.size_gb}GB, "
                f"and a node can tell them apart only by size. Make one {disk.size_gb + 1}GB."
            )
        for attachment in disk.attachments:
            said = f"verda's volume {name} is still attached to {attachment.machine.id}"
            holder = api.find(f"/instances/{attachment.machine.id}")
            if holder is None or holder["status"] in ("deleting", "discontinued", "notfound"):
                raise Throttled(said)  # it is on its way off, so the launcher is to wait and ask again
            raise InUse(f"{said}. Delete that machine, or shut it down and detach the volume.")


def _existing(api: Api, ref: Ref) -> Disk:
    if (disk := find_disk(api, ref.region, ref.id)) is None:
        raise CloudError(f"verda has no volume {ref.id} in {ref.region}.")
    return disk


def _volume_name(owner: str, name: str) -> str:
    return f"gpufleet-{owner}-{name}"


def _volume_spec(api: Api, request: DiskRequest) -> Json:
    tags = {**api.account.tags, **request.tags, OWNER_TAG: request.owner, VOLUME_TAG: request.name}
    return {
        "type": {kind.lower(): kind for kind in _BLOCK_TYPES}.get(
            (request.type or "nvme").lower(), request.type
        ),
        "name": _volume_name(request.owner, request.name),
        "size": request.size_gb,
        "location_code": request.region,
        "on_spot_discontinue": "keep_detached",
        "tags": tag_list(tags),
    }


def _disk_of(row: Json) -> Disk:
    tags, region = tags_of(row), row["location"]
    owner, name = tags.get(OWNER_TAG, ""), tags.get(VOLUME_TAG, "")
    # A user's clone may have the same tags, but has a name of its own.
    is_ours = row["name"] == _volume_name(owner, name) and not row["is_os_volume"]
    state = _ATTACHMENT_STATES.get(row["status"])
    # `target` is the hypervisor's name for it, which the guest's kernel need not follow. No serial is told.
    device = Device(size_gb=row["size"])
    holder = row.get("instance_id")
    return Disk(
        ref_of(region, row["id"]),
        row["size"],
        row["type"],
        owner=owner if is_ours else None,
        name=name if is_ours else None,
        retained=tags.get(RETAIN_TAG) == "true",
        attachments=(Attachment(ref_of(region, holder), row.get("target") or "", state, device),)
        if state and holder
        else (),
    )
