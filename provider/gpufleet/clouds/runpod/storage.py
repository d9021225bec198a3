"""Network volumes. They have no tags and no tokens, so a volume's name holds all that we know of it.

A create whose reply was lost may take effect late, and names need not be unique. So a volume is made as a
draft, and renamed once its id is known. No pod gets a draft, so one that is left over is empty. It is
deleted as an auxiliary resource.
"""

import re
import threading
from collections.abc import Mapping, Sequence

from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.protocol import Storage
from gpufleet.clouds.runpod.api import BACKEND, Api, Row, detail_of, path_of
from gpufleet.clouds.runpod.pods import pod_ref
from gpufleet.model.cloud import RETAIN_TAG, Attachment, AuxResource, Device, Disk, DiskRequest, Ref

DRAFT_KIND = "draft volume"
_VOLUMES = "network-volumes"
# The flags say retained or deleted with the stack, and multi-attach or single. With the longest volume name,
# it has the 60 characters that Runpod is known to take.
_NAME = re.compile(r"gf-(?P<owner>[0-9a-f]{12})-(?P<flags>[rd][ms])-(?P<name>.+)")
_DRAFT = re.compile(r"gf-(?P<owner>[0-9a-f]{12})-draft")
# So that no draft is deleted or taken twice as it is renamed. A process may have several adapters.
_DRAFTING = threading.Lock()


class RunpodStorage(Storage):
    """The `Storage` protocol for one account."""

    def __init__(self, api: Api) -> None:
        self.api = api

    def create_disk(self, request: DiskRequest) -> Disk:
        owner, kind = request.owner, request.type and request.type.upper()
        with _DRAFTING:
            rows = [row for row in self._list() if row["dataCenter"] == request.region]
            for row in rows:
                if (disk := _disk(row, [])).owner == owner and disk.name == request.name:
                    return _disk(row, self.api.pods())
            body = {"name": f"gf-{owner}-draft", "size": request.size_gb, "dataCenter": request.region}
            body |= {"type": kind} if kind else {}
            # A listing may lag behind a rename, so a draft is read again before it is taken.
            drafts = (row for row in rows if body.items() <= row.items() and self._is_draft(row["id"]))
            draft = next(drafts, None) or self.api.change("POST", f"/{_VOLUMES}", body).body
            retained = request.tags.get(RETAIN_TAG) == "true"
            name = _name(owner, request.name, retained, request.multi_attach)
            return _disk(self.api.change("PATCH", path_of(_VOLUMES, draft["id"]), {"name": name}).body, [])

    def disks(self, region: str, owner: str | None) -> list[Disk]:
        rows = self._named(_NAME, region, owner)
        pods = self.api.pods(region) if rows else []
        return [_disk(row, pods) for row, _ in rows]

    def find_disk(self, region: str, disk_id: str) -> Disk | None:
        row = self.api.find(_VOLUMES, disk_id)
        return _disk(row, self.api.pods()) if row and row["dataCenter"] == region else None

    def grow_disk(self, ref: Ref, size_gb: int) -> None:
        if self._existing(ref).size_gb < size_gb:
            self.api.change("PATCH", path_of(_VOLUMES, ref.id), {"size": size_gb})

    def retag_disk(self, ref: Ref, tags: Mapping[str, str], remove: Sequence[str]) -> None:
        disk = self._existing(ref)
        kept = disk.retained and RETAIN_TAG not in remove
        retained = tags[RETAIN_TAG] == "true" if RETAIN_TAG in tags else kept
        if disk.owner and disk.name and retained != disk.retained:
            name = _name(disk.owner, disk.name, retained, disk.multi_attach)
            self.api.change("PATCH", path_of(_VOLUMES, ref.id), {"name": name})

    def delete_disk(self, ref: Ref) -> None:
        reply = self.api.change("DELETE", path_of(_VOLUMES, ref.id), allow=(400, 404))
        if reply.status == 400 and self.api.find(_VOLUMES, ref.id):
            raise InUse(f"runpod would not delete {ref.id}: {detail_of(reply)}.")

    def _drafts(self, region: str, owner: str | None) -> list[AuxResource]:
        rows = self._named(_DRAFT, region, owner)
        return [AuxResource(Ref(BACKEND, region, "", row["id"]), whose, DRAFT_KIND) for row, whose in rows]

    def _delete_draft(self, ref: Ref) -> None:
        with _DRAFTING:
            if self._is_draft(ref.id):
                self.delete_disk(ref)

    def _is_draft(self, disk_id: str) -> bool:
        row = self.api.find(_VOLUMES, disk_id)
        return bool(row and _DRAFT.fullmatch(row["name"]))

    def _existing(self, ref: Ref) -> Disk:
        if not (row := self.api.find(_VOLUMES, ref.id)):
            raise CloudError(f"runpod has no network volume {ref.id}.")
        return _disk(row, [])

    def _named(self, form: re.Pattern[str], region: str, owner: str | None) -> list[tuple[Row, str]]:
        """Returns the region's volumes whose names have this form and owner, each with its owner."""
        return [
            (row, name["owner"])
            for row in self._list(region)
            if row["dataCenter"] == region
            and (name := form.fullmatch(row["name"]))
            and owner in (None, name["owner"])
        ]

    def _list(self, region: str | None = None) -> list[Row]:
        return self.api.listing(_VOLUMES, "networkVolumes", region)


def _name(owner: str, name: str, retained: bool, multi_attach: bool) -> str:
    return f"gf-{owner}-{'r' if retained else 'd'}{'m' if multi_attach else 's'}-{name}"


def _disk(row: Row, pods: Sequence[Row]) -> Disk:
    # Any network volume can be shared. One of ours says whether it was declared so.
    owner, flags, name = found.groups() if (found := _NAME.fullmatch(row["name"])) else (None, "m", None)
    attachments = tuple(
        Attachment(pod_ref(pod), mount["path"], "attached", Device(folder=mount["path"]))
        for pod in pods
        if pod["status"] != "TERMINATED"
        for mount in (pod.get("mounts") or {}).get("network") or []
        if mount["volumeId"] == row["id"]
    )
    return Disk(
        Ref(BACKEND, row["dataCenter"], "", row["id"]),
        row["size"],
        row["type"],
        owner,
        name,
        multi_attach="m" in flags,
        retained="r" in flags,
        attachments=attachments,
    )
