"""Verda's volumes. Its API shows OS disks among them, which the emulator keeps as helpers."""

import time

from tests.rigs.cloud import Reply
from tests.rigs.cloud_state import Refusal, RigDisk
from tests.rigs.verda.wire import parse_tags, render_tags, require, timestamp


class Volumes:
    def create_volume(self, body):
        require(body["type"] in ("NVMe", "HDD", "NVMe_Shared"), "Invalid volume type")
        require(body["location_code"] in self.regions and body["name"], "Invalid volume")
        require(body["size"] >= 50, "Specified storage size is too low")
        tags = parse_tags(body.get("tags"))
        if self.balance <= 0:
            raise Refusal("no-funds")
        disk = RigDisk(self.new_id(), body["location_code"], "", body["size"], body["type"], tags)
        disk.extra = {
            "name": body["name"],
            "on_spot_discontinue": body.get("on_spot_discontinue"),
            "created_at": time.time() + self.serial() / 1000,
            "listed_at": self.clock.now() + self.volume_listing_lag,
            "ready_at": self.clock.now() + self.volume_making_seconds,
        }
        self.disk_by_id[disk.id] = disk
        return self.id_reply(disk.id, 202)

    def list_volumes(self, _):
        listed = [
            disk for disk in self.disk_by_id.values() if disk.extra.get("listed_at", 0) <= self.clock.now()
        ]
        return [self._render_volume(disk) for disk in reversed([*listed, *self.os_disks()])]

    def get_volume(self, _, volume_id):
        if trashed := self.trash.get(volume_id):
            return self._render_volume(trashed) | {"status": "deleted"}
        return self._render_volume(self._any_volume(volume_id))

    def act_on_volumes(self, body):
        require(body["action"] == "resize", "Invalid action")
        disk = self.volume(body["id"])
        require(body["size"] > disk.size_gb, "New size must be larger than the current one")
        self._refuse_if_running(disk)
        self.resize_disk(disk, body["size"])
        return Reply(202)

    def delete_volume(self, body, volume_id):
        self._refuse_if_running(self._any_volume(volume_id))
        self.discard(volume_id, body.get("is_permanent"))
        return Reply(202)

    def os_disks(self):
        return [thing for thing in self.helper_by_id.values() if thing.kind == "os-disk"]

    def volume(self, volume_id):
        if volume_id not in self.disk_by_id:
            raise Refusal("not-found", "Volume not found")
        return self.disk_by_id[volume_id]

    def discard(self, volume_id, permanently):
        volume = self.disk_by_id.pop(volume_id, None) or self.helper_by_id.pop(volume_id, None)
        if volume and not permanently:
            self.trash[volume_id] = volume

    def _any_volume(self, volume_id):
        return next((disk for disk in self.os_disks() if disk.id == volume_id), None) or self.volume(
            volume_id
        )

    def _refuse_if_running(self, volume):
        holder = _holder(volume)
        if holder and self.machine_by_id[holder].state != "stopped":
            raise Refusal("in-use")

    def _render_volume(self, volume):
        is_os_disk, holder = not isinstance(volume, RigDisk), _holder(volume)
        is_ordered = volume.extra.get("ready_at", 0) > self.clock.now()
        return {
            "id": volume.id,
            "name": volume.extra.get("name", "the user's"),
            "status": "ordered" if is_ordered else "attached" if holder else "detached",
            "size": volume.extra["size"] if is_os_disk else volume.size_gb,
            "type": "NVMe" if is_os_disk else volume.type or "NVMe",
            "is_os_volume": is_os_disk,
            "location": volume.region,
            "created_at": timestamp(volume.extra.get("created_at", 0)),
            "instance_id": holder,
            "instances": [{"id": holder}] if holder else [],
            "target": holder and ("vda" if is_os_disk else volume.attachments[holder].name),
            "ssh_key_ids": [],
            "tags": render_tags(volume.tags),
        }


def _holder(volume):
    return next(iter(volume.attachments), None) if isinstance(volume, RigDisk) else volume.extra["machine"]
