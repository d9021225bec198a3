"""Verda's instances, with their OS disks."""

import re
import time

from tests.rigs.cloud import Reply
from tests.rigs.cloud_state import Refusal, RigMachine, RigThing
from tests.rigs.verda.wire import ERRORS, parse_tags, render_tags, require, timestamp

_STATUSES = {
    "pending": "provisioning",
    "running": "running",
    "stopping": "running",
    "stopped": "offline",
    "terminating": "deleting",
    "terminated": "discontinued",
}
_POLICIES = (None, "keep_detached", "move_to_trash", "delete_permanently")


class Instances:
    def create_instance(self, body):
        region, name, spot = body["location_code"], body["instance_type"], bool(body.get("is_spot"))
        os_disk, tags = body.get("os_volume") or {"name": "OS", "size": 50}, parse_tags(body.get("tags"))
        require(region in self.regions and name in self.types, "Invalid instance type or location")
        require(re.fullmatch(r"[A-Za-z0-9-]{1,60}", body["hostname"]), "Invalid hostname")
        require(body.get("description"), "description should not be empty")
        require(os_disk["size"] >= 50, "Specified storage size is too low")
        policy = os_disk.get("on_spot_discontinue")
        require(
            policy in _POLICIES and (spot or not policy), "on_spot_discontinue is only for spot instances"
        )
        require(
            any(body["image"] in (image["id"], image["image_type"]) for image in self.images_of(name)),
            "Operating system is not valid for this instance type",
        )
        keys = [self.helper("key", key_id) for key_id in body.get("ssh_key_ids") or ()]
        require(keys, "At least one SSH key is required")
        script = body.get("startup_script_id") and self.helper("script", body["startup_script_id"])
        volumes = [self.volume(volume_id) for volume_id in body.get("existing_volumes") or ()]
        for volume in volumes:
            require(volume.region == region, "Volume is in another location")
            require(not volume.attachments, "Volume is already attached")
        if self.balance <= 0:
            raise Refusal("no-funds")
        self.grant(region, "", name, 1, 1, spot)

        machine = RigMachine(
            self.new_id(), region, "", name, tags, keys[0].extra["key"], spot, os_disk["size"]
        )
        disk = RigThing(self.new_id(), region, kind="os-disk")
        disk.extra = {**os_disk, "machine": machine.id, "created_at": time.time()}
        self.helper_by_id[disk.id] = disk
        machine.user = "root"
        machine.extra = {"request": body, "os_disk": disk.id, "script": script and script.extra["script"]}
        self.start_machine(machine)
        for letter, volume in zip("bcdefghijk", volumes, strict=False):
            # Verda documents no link. This one stands for the size, by which paper hosts find it.
            self.attach_at_launch(volume, machine, f"vd{letter}", links=(f"by-size/{volume.size_gb}",))
        if self.outage_after_launch:
            raise Refusal("outage")
        return self.id_reply(machine.id, 202)

    def list_instances(self, query):
        listed = [self._render(machine) for machine in self.live_machines() if self.visible(machine)]
        return [row for row in listed if query.get("status") in (None, row["status"])]

    def get_instance(self, _, machine_id):
        return self._render(self.instance(machine_id))

    def act_on_instances(self, body):
        require(body["action"] == "delete", "Invalid action")
        results = []
        for machine_id in [body["id"]] if isinstance(body["id"], str) else body["id"]:
            result = {"action": "delete", "instanceId": machine_id, "status": "success"}
            try:
                self._delete(machine_id, body)
            except Refusal as refusal:
                if not self.reports_each_refusal:
                    raise
                result |= {"status": "error", "error": refusal.message, "statusCode": ERRORS[refusal.kind][0]}
            results.append(result)
        return Reply.json(results, 207 if any("error" in result for result in results) else 202)

    def instance(self, machine_id):
        if machine_id not in self.machine_by_id:
            raise Refusal("not-found", "Invalid instance id")
        return self.machine_by_id[machine_id]

    def machine_failed(self, machine):
        machine.extra["status"] = machine.failure.replace("-", "_")
        self._move(machine, "stopped")

    def machine_ended(self, machine):
        os_disk = self.helper_by_id.get(machine.extra["os_disk"])
        if os_disk:
            os_disk.extra["machine"] = None
        if machine.preempted:
            held = [
                os_disk,
                *map(self.disk_by_id.get, machine.extra["request"].get("existing_volumes") or ()),
            ]
            for volume in filter(None, held):
                if (policy := volume.extra.get("on_spot_discontinue")) not in (None, "keep_detached"):
                    self.discard(volume.id, policy == "delete_permanently")
        for volume_id, permanently in machine.extra.get("deletes", ()):
            self.discard(volume_id, permanently)

    def _delete(self, machine_id, body):
        machine = self.instance(machine_id)
        if (status := self._status(machine)) in ("provisioning", "discontinued"):
            raise Refusal("not-ready", f"Can't discontinue a {status} instance")
        named = body.get("volume_ids")
        volume_ids = [machine.extra["os_disk"]] if named is None else named
        permanently = named is not None and body.get("delete_permanently")
        machine.extra["deletes"] = [(volume_id, permanently) for volume_id in volume_ids]
        self.end_machine(machine)

    def _status(self, machine):
        is_ending = machine.state in ("terminating", "terminated")
        return (not is_ending and machine.extra.get("status")) or _STATUSES[machine.state]

    def _render(self, machine):
        kind, request, status = (
            self.types[machine.instance_type],
            machine.extra["request"],
            self._status(machine),
        )
        return {
            "id": machine.id,
            "status": status,
            "ip": None if machine.state == "pending" or machine.failure else machine.address,
            "private_ip": None,
            "created_at": timestamp(machine.launched_at),
            "location": machine.region,
            "instance_type": kind.name,
            "is_spot": machine.spot,
            "contract": "SPOT" if machine.spot else "PAY_AS_YOU_GO",
            "price_per_hour": self.price(kind, machine.region, machine.spot),
            "cpu": {"number_of_cores": kind.cpus},
            "gpu": {"number_of_gpus": kind.gpu_count},
            "memory": {"size_in_gigabytes": kind.memory_gib},
            "gpu_memory": {"size_in_gigabytes": kind.gpu_count * (kind.gpu_memory_gib or 0)},
            "storage": {"description": "dynamic"},
            "os_volume_id": None if status == "ordered" else machine.extra["os_disk"],
            "volume_ids": [disk.id for disk in self.disk_by_id.values() if machine.id in disk.attachments],
            "tags": render_tags(machine.tags),
            **{
                key: request.get(key)
                for key in ("hostname", "description", "image", "ssh_key_ids", "startup_script_id")
            },
        }
