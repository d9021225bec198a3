"""Volumes, as zonal Persistent Disks and Hyperdisks."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.gcp import attachments, names
from gpufleet.clouds.gcp.api import Api, together
from gpufleet.clouds.gcp.errors import AlreadyExists, NotFound
from gpufleet.model.cloud import OWNER_TAG, RETAIN_TAG, VOLUME_TAG, Attachment, Disk, DiskRequest, Ref

_DEFAULT_TYPE = "pd-balanced"  # the one that most GPU families take
_MANY_WRITERS = ("hyperdisk-balanced", "hyperdisk-extreme")
_DISK_ID = re.compile(
    rf"(?:(?:projects/(?P<project>[^/]+)/)?zones/(?P<zone>[^/]+)/disks/)?(?P<name>{names.NAME})"
)

# A TPU's disks are replaced as a whole list, with no fingerprint, so two changes at once would lose one.
_tpu_locks: dict[Ref, threading.Lock] = {}


def _alone(machine: Ref) -> AbstractContextManager[Any]:
    return _tpu_locks.setdefault(machine, threading.Lock()) if names.is_tpu(machine) else nullcontext()


class GcpStorage:
    def __init__(self, api: Api) -> None:
        self._api = api

    def create_disk(self, request: DiskRequest) -> Disk:
        name = f"gf-{request.owner}-{names.slug(request.name)}-{names.digest(request.name)}"
        body = _disk_body(name, request)
        present = self._named(request.region, name)
        ref = names.zonal_ref(names.last(present[0].zone) if present else request.zone, name)
        if not present:
            with suppress(AlreadyExists):
                self._api.change("disks.insert", zone=request.zone, disk_resource=body)
        for _ in self._api.patiently("disks.insert"):
            disk = self._get(ref)
            if disk.status != "CREATING":
                break
        if disk.status != "READY":
            raise CloudError(
                f"GCP disk {name} of volume {request.name} is {disk.status}, and cannot be used."
            )
        return self._read(disk)

    def disks(self, region: str, owner: str | None) -> list[Disk]:
        listed = self._api.in_regions("disks.aggregated_list", [region], filter=names.owner_filter(owner))
        return together(self._read, [disk for disk in listed if _volume_name(disk)])

    def find_disk(self, region: str, disk_id: str) -> Disk | None:
        match = _DISK_ID.fullmatch(names.relative(disk_id))
        if match is None:
            return None
        if match["project"] not in (None, self._api.project):
            raise CloudError(f"volume_id: {disk_id} is not in backends.gcp.project, {self._api.project}.")
        found = self._named(region, match["name"])
        chosen = [disk for disk in found if match["zone"] in (None, names.last(disk.zone))]
        if len(chosen) > 1:
            choices = " or ".join(sorted(names.relative(disk.self_link) for disk in chosen))
            raise CloudError(f"volume_id: {disk_id} names disks in several zones. Write {choices}.")
        # The Ref's id must find this disk again.
        return self._read(chosen[0], by_path=len(found) > 1) if chosen else None

    def grow_disk(self, ref: Ref, size_gb: int) -> None:
        if self._get(ref).size_gb < size_gb:
            self._api.change("disks.resize", **_at(ref), disks_resize_request_resource={"size_gb": size_gb})

    def retag_disk(self, ref: Ref, tags: Mapping[str, str], remove: Sequence[str]) -> None:
        disk = self._get(ref)
        labels = names.relabelled(disk.labels, tags, remove)
        if labels != dict(disk.labels):
            body = {"labels": labels, "label_fingerprint": disk.label_fingerprint}
            self._api.change(
                "disks.set_labels", zone=ref.zone, resource=disk.name, zone_set_labels_request_resource=body
            )

    def delete_disk(self, ref: Ref) -> None:
        with suppress(NotFound):
            self._api.change("disks.delete", **_at(ref))

    def attach(self, disk: Ref, machine: Ref, read_only: bool) -> Attachment:
        with _alone(machine):
            found = self._get(disk)
            return attachments.attach(self._api, found, machine, _mode(found, read_only))

    def detach(self, disk: Ref, machine: Ref, force: bool) -> None:
        """GCP never waits for the guest, so there is nothing to force."""
        with _alone(machine):
            attachments.detach(self._api, disk, machine)

    def _get(self, ref: Ref) -> Any:
        return self._api.call("disks.get", **_at(ref))

    def _named(self, region: str, name: str) -> list[Any]:
        return self._api.in_regions("disks.aggregated_list", [region], filter=f'name = "{name}"')

    def _read(self, disk: Any, by_path: bool = False) -> Disk:
        name = _volume_name(disk)
        return Disk(
            ref=names.zonal_ref(
                names.last(disk.zone), names.relative(disk.self_link) if by_path else disk.name
            ),
            size_gb=disk.size_gb,
            type=names.last(disk.type_),
            owner=disk.labels[OWNER_TAG] if name else None,
            name=name,
            multi_attach=_shared(disk),
            retained=disk.labels.get(RETAIN_TAG) == "true",
            attachments=attachments.of_disk(self._api, disk),
        )


def _at(ref: Ref) -> dict[str, Any]:
    return {"zone": ref.zone, "disk": names.last(ref.id)}


def _volume_name(disk: Any) -> str | None:
    """None for a boot disk, and for a user's clone that only inherited our labels."""
    owner = disk.labels.get(OWNER_TAG)
    if VOLUME_TAG not in disk.labels or not disk.name.startswith(f"gf-{owner}-"):
        return None
    return str(names.described(disk.description).get("volume", disk.labels[VOLUME_TAG]))


def _shared(disk: Any) -> bool:
    return disk.access_mode.endswith("_MANY") or "shared" in names.described(disk.description)


def _mode(disk: Any, read_only: bool) -> str:
    """Read-only just where sharing needs it. Otherwise the mount decides, and can change with no detach."""
    shared_by_readers = names.last(disk.type_).startswith("pd-") and (_shared(disk) or not _volume_name(disk))
    return (
        "READ_ONLY"
        if read_only and (shared_by_readers or disk.access_mode == "READ_ONLY_MANY")
        else "READ_WRITE"
    )


def _disk_body(name: str, request: DiskRequest) -> dict[str, Any]:
    kind = request.type or _DEFAULT_TYPE
    body = {
        "name": name,
        "size_gb": request.size_gb,
        "type_": f"zones/{request.zone}/diskTypes/{kind}",
        "labels": names.to_labels({**request.tags, OWNER_TAG: request.owner, VOLUME_TAG: request.name}),
        "description": names.describe(volume=request.name, shared=request.multi_attach),
    }
    if request.iops:
        body["provisioned_iops"] = request.iops
    if request.multi_attach and kind in _MANY_WRITERS:
        body["access_mode"] = "READ_WRITE_MANY"
    elif request.multi_attach and not kind.startswith("pd-"):
        raise CloudError(
            f"volumes.{request.name}.type: a new {kind} disk cannot be multi-attached. "
            f"Use {_DEFAULT_TYPE} or {_MANY_WRITERS[0]}."
        )
    return body
