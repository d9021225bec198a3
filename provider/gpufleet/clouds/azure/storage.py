"""Managed disks, shared or not."""

import itertools
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from gpufleet.clouds.azure import names
from gpufleet.clouds.azure.api import Arm, Json, Part, each
from gpufleet.clouds.azure.errors import Missing, translated
from gpufleet.clouds.azure.instances import get_vm, status_codes
from gpufleet.clouds.azure.market import PREMIUM_DISKS, STANDARD_DISKS
from gpufleet.clouds.azure.names import canonical, group_and_name, linked, tags_of
from gpufleet.clouds.azure.resource_groups import change_tags, resource_group
from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.model.cloud import OWNER_TAG, RETAIN_TAG, VOLUME_TAG, Attachment, Device, Disk, DiskRequest, Ref

DISK_API = "2026-03-02"
TUNABLE_DISK = "PremiumV2_LRS"

# By VM, and shared by every connection of the process: two attachments at once would pick the same LUN.
_vm_locks: dict[str, threading.Lock] = {}


class Disks(Part):
    def create_disk(self, request: DiskRequest) -> Disk:
        body = _disk_body(request, self.arm.account.tags)
        doing = f"make the volume {request.name}"
        made = [
            d for d in self._volumes(request.region, request.owner) if d["tags"][VOLUME_TAG] == request.name
        ]
        if made:
            disk_id = made[0]["id"]
        else:
            home = resource_group(self.arm, request.owner, request.region, "volumes")
            disk_id = f"{home}/{names.DISKS}/{names.unique_name(request.name, request.owner, request.region)}"
        disk = self._get(disk_id)
        if disk is None or disk["properties"]["provisioningState"] == "Failed":
            self.arm.finish(
                doing, self.arm.compute.disks.begin_create_or_update, *group_and_name(disk_id), body
            )
        for _ in self.arm.rounds(doing):
            disk = self._get(disk_id)
            if disk is None or disk["properties"]["provisioningState"] in ("Succeeded", "Failed"):
                break
        if disk is None or disk["properties"]["provisioningState"] == "Failed":
            raise CloudError(f"Azure could not {doing}: {disk_id} failed or was deleted.")
        return self._describe(disk)

    def disks(self, region: str, owner: str | None) -> list[Disk]:
        return each(self._describe, self._volumes(region, owner))

    def find_disk(self, region: str, disk_id: str) -> Disk | None:
        disk = self._get(disk_id) if names.is_id(disk_id, names.DISKS) else self._named(region, disk_id)
        return self._describe(disk) if disk and disk["location"].lower() == region else None

    def grow_disk(self, ref: Ref, size_gb: int) -> None:
        if self._existing(ref)["properties"]["diskSizeGB"] < size_gb:
            change = {"properties": {"diskSizeGB": size_gb}}
            update = self.arm.compute.disks.begin_update
            self.arm.finish(f"grow {ref.id} to {size_gb} GB", update, *group_and_name(ref.id), change)
        for _ in self.arm.rounds(f"grow {ref.id}"):
            if self._existing(ref)["properties"]["provisioningState"] != "Updating":
                return

    def retag_disk(self, ref: Ref, tags: Mapping[str, str], remove: Sequence[str]) -> None:
        change_tags(self.arm, ref.id, tags, remove)

    def delete_disk(self, ref: Ref) -> None:
        delete_disk(self.arm, ref.id)

    def attach(self, disk: Ref, machine: Ref, read_only: bool) -> Attachment:
        """Azure attaches every disk for writing. Only the mount can be read-only."""
        with _vm_locks.setdefault(canonical(machine.id), threading.Lock()):
            vm = get_vm(self.arm, machine.id)
            if vm is None:
                raise CloudError(f"Azure could not attach {disk.id}: the VM {machine.id} is gone.")
            if _entry(vm, disk.id):
                return _attachment(vm, disk.id)
            _require_idle(vm)
            found = self._existing(disk)
            if len(holders := _holders(found)) >= found["properties"].get("maxShares", 1):
                raise InUse(f"Azure's disk {found['name']} is attached to {', '.join(holders)}.")
            taken = {entry["lun"] for entry in _data_disks(vm)}
            lun = next(lun for lun in itertools.count() if lun not in taken)
            # Shared disks and Premium SSD v2 refuse a host cache.
            entry = {"diskId": found["id"], "lun": lun, "caching": "None", "deleteOption": "Detach"}
            self._change(machine, f"attach {disk.id}", {"dataDisksToAttach": [entry]})
            return _at_lun(names.ref_of(vm), lun, "attached")

    def detach(self, disk: Ref, machine: Ref, force: bool) -> None:
        with _vm_locks.setdefault(canonical(machine.id), threading.Lock()):
            vm = get_vm(self.arm, machine.id)
            entry = _entry(vm, disk.id) if vm else None
            if vm is None or entry is None or vm["properties"]["provisioningState"] == "Deleting":
                return
            if not force:
                if entry.get("toBeDetached") and vm["properties"]["provisioningState"] == "Updating":
                    return
                _require_idle(vm)
            order = {"diskId": entry["managedDisk"]["id"]} | (
                {"detachOption": "ForceDetach"} if force else {}
            )
            # Not waited for: a detach can stick, and then the caller must be free to force it.
            with suppress(Missing), translated(f"detach {disk.id}"):
                self.arm.compute.virtual_machines.begin_attach_detach_data_disks(
                    *group_and_name(machine.id), {"dataDisksToDetach": [order]}, polling=False
                )

    def _change(self, machine: Ref, doing: str, change: Json) -> None:
        begin = self.arm.compute.virtual_machines.begin_attach_detach_data_disks
        self.arm.finish(doing, begin, *group_and_name(machine.id), change)

    def _volumes(self, region: str, owner: str | None) -> list[Json]:
        return list(filter(_is_volume, names.owned(list_disks(self.arm, self.arm.scope), region, owner)))

    def _get(self, disk_id: str) -> Json | None:
        return self.arm.get(disk_id, DISK_API, f"read {disk_id}")

    def _existing(self, ref: Ref) -> Json:
        disk = self._get(ref.id)
        if disk is None:
            raise CloudError(f"Azure's disk {ref.id} is gone.")
        return disk

    def _named(self, region: str, name: str) -> Json | None:
        if not re.fullmatch(r"[\w.-]+", name):
            return None
        disks = list_disks(self.arm, self.arm.scope)
        found = [d for d in disks if (d["name"].lower(), d["location"].lower()) == (name.lower(), region)]
        if len(found) > 1:
            ids = ", ".join(disk["id"] for disk in found)
            raise CloudError(f"volume_id: {name!r} names several Azure disks. Write one of {ids}")
        return found[0] if found else None

    def _describe(self, disk: Json) -> Disk:
        tags = tags_of(disk) if _is_volume(disk) else {}
        vms = [get_vm(self.arm, vm_id) for vm_id in _holders(disk)]
        return Disk(
            ref=names.ref_of(disk),
            size_gb=disk["properties"]["diskSizeGB"],
            type=disk["sku"]["name"],
            owner=tags.get(OWNER_TAG),
            name=tags.get(VOLUME_TAG),
            multi_attach=disk["properties"].get("maxShares", 1) > 1,
            retained=tags.get(RETAIN_TAG) == "true",
            attachments=tuple(_attachment(vm, disk["id"]) for vm in vms if vm),
        )


def list_disks(arm: Arm, scope: str) -> list[Json]:
    return arm.listing(f"{scope}/{names.DISKS}", DISK_API, "list disks")


def delete_disk(arm: Arm, disk_id: str) -> None:
    with suppress(Missing):
        arm.finish(f"delete {disk_id}", arm.compute.disks.begin_delete, *group_and_name(disk_id))


def _is_volume(disk: Json) -> bool:
    """By name as well as by tags, since a user's copy of a volume can carry its tags."""
    tags = tags_of(disk)
    if not {OWNER_TAG, VOLUME_TAG} <= tags.keys():
        return False
    return bool(
        disk["name"] == names.unique_name(tags[VOLUME_TAG], tags[OWNER_TAG], disk["location"].lower())
    )


def _disk_body(request: DiskRequest, account_tags: Mapping[str, str]) -> Json:
    kind = _disk_type(request)
    properties: Json = {"creationData": {"createOption": "Empty"}, "diskSizeGB": request.size_gb}
    if request.iops:
        properties["diskIOPSReadWrite"] = request.iops
    if request.multi_attach:
        by_size = 3 if request.size_gb <= 512 else 5 if request.size_gb <= 4096 else 10
        properties["maxShares"] = 15 if kind == TUNABLE_DISK else by_size
    tags = {**account_tags, **request.tags, OWNER_TAG: request.owner, VOLUME_TAG: request.name}
    redundant = kind.endswith("_ZRS")
    if redundant:
        tags[names.ZONE_TAG] = request.zone
    return {
        **names.placed(request.region, "" if redundant else request.zone),
        "sku": {"name": kind},
        "tags": names.checked_tags(tags),
        "properties": properties,
    }


def _disk_type(request: DiskRequest) -> str:
    known = {kind.lower(): kind for kind in PREMIUM_DISKS + STANDARD_DISKS}
    kind = known.get((request.type or (TUNABLE_DISK if request.iops else PREMIUM_DISKS[0])).lower())
    key = f"volumes.{request.name}"
    if kind is None:
        raise CloudError(
            f"{key}.type is {request.type!r}. On Azure write one of {', '.join(known.values())}."
        )
    if request.iops and kind != TUNABLE_DISK:
        raise CloudError(f"{key}.iops is {request.iops}, but {kind} has fixed IOPS. Use type {TUNABLE_DISK}.")
    if request.multi_attach and kind == "Standard_LRS":
        raise CloudError(f"{key}.type is {kind}, which cannot be shared. Use an SSD type.")
    return kind


def _holders(disk: Json) -> list[str]:
    holders = [disk.get("managedBy"), *(disk.get("managedByExtended") or [])]
    return sorted({canonical(holder) for holder in holders if holder})


def _data_disks(vm: Json) -> list[Json]:
    return list(vm["properties"]["storageProfile"].get("dataDisks", []))


def _entry(vm: Json, disk_id: str) -> Json | None:
    return next((e for e in _data_disks(vm) if linked(e, "managedDisk") == canonical(disk_id)), None)


def _require_idle(vm: Json) -> None:
    if (state := vm["properties"]["provisioningState"]) not in ("Succeeded", "Failed"):
        raise InUse(f"Azure's VM {vm['name']} is busy: {state}.")
    if "PowerState/starting" in status_codes(vm["properties"].get("instanceView", {})):
        raise InUse(f"Azure's VM {vm['name']} is still starting.")


def _attachment(vm: Json, disk_id: str) -> Attachment:
    entry = _entry(vm, disk_id)
    if entry is None:  # the VM has let go of it, but the disk doesn't say so yet
        return Attachment(names.ref_of(vm), "", "detaching", Device())
    if entry.get("toBeDetached") or vm["properties"]["provisioningState"] == "Deleting":
        return _at_lun(names.ref_of(vm), entry["lun"], "detaching")
    views = vm["properties"].get("instanceView", {}).get("disks", [])
    codes = status_codes(next((view for view in views if view["name"] == entry.get("name")), {}))
    ready = vm["properties"]["provisioningState"] == "Succeeded" or "ProvisioningState/succeeded" in codes
    return _at_lun(names.ref_of(vm), entry["lun"], "attached" if ready else "attaching")


def _at_lun(machine: Ref, lun: int, state: Literal["attaching", "attached", "detaching"]) -> Attachment:
    links = (f"/dev/disk/azure/scsi1/lun{lun}", f"/dev/disk/azure/data/by-lun/{lun}")
    return Attachment(machine, f"lun{lun}", state, Device(links=links))
