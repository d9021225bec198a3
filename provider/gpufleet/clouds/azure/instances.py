"""VMs that exist: listing, tagging and deleting them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Literal

from gpufleet.clouds.azure import names
from gpufleet.clouds.azure.api import COMPUTE_API, NETWORK_API, Arm, Json, Part, each
from gpufleet.clouds.azure.errors import Missing, translated
from gpufleet.clouds.azure.names import canonical, group_and_name, linked, ref_of, tags_of
from gpufleet.clouds.azure.resource_groups import change_tags
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, STACK_TAG, Machine, Ref

State = Literal["pending", "running", "stopped", "terminating"]
Addresses = tuple[str | None, str | None]  # public and private


class Machines(Part):
    def machines(self, region: str, owner: str | None) -> list[Machine]:
        vms = names.owned(list_vms(self.arm, self.arm.scope), region, owner)
        return self.describe([vm for vm in vms if tags_of(vm).get(names.SLOT_TAG, "").isdecimal()])

    def describe(self, vms: list[Json]) -> list[Machine]:
        if not vms:
            return []
        # No listing has both tags and power states, so it takes two.
        states = list_vms(self.arm, self.arm.scope, statusOnly="true")
        views = {canonical(vm["id"]): vm["properties"].get("instanceView", {}) for vm in states}
        addresses = self._addresses([vm["id"] for vm in vms])
        ids = [canonical(vm["id"]) for vm in vms]
        found = [
            _machine(vm, views.get(vm_id) or self._view(vm_id), addresses.get(vm_id, (None, None)))
            for vm, vm_id in zip(vms, ids, strict=True)
        ]
        return sorted(found, key=lambda machine: (machine.fleet, machine.slot))

    def _view(self, vm_id: str) -> Json:
        """For a VM that came or went between the two listings."""
        vm = get_vm(self.arm, vm_id)
        gone = {"statuses": [{"code": "ProvisioningState/deleting"}]}
        return vm["properties"].get("instanceView", {}) if vm else gone

    def _addresses(self, vm_ids: list[str]) -> dict[str, Addresses]:
        found = {}
        for group in {names.group_id(vm_id) for vm_id in vm_ids}:
            listed = self.arm.listing(f"{group}/{names.ADDRESSES}", NETWORK_API, "list public addresses")
            public = {canonical(address["id"]): address["properties"].get("ipAddress") for address in listed}
            for nic in self.arm.listing(f"{group}/{names.INTERFACES}", NETWORK_API, "list interfaces"):
                ip = nic["properties"]["ipConfigurations"][0]["properties"]
                if nic["properties"].get("primary", True):
                    pair = public.get(linked(ip, "publicIPAddress")), ip.get("privateIPAddress")
                    found[linked(nic["properties"], "virtualMachine")] = pair
        return found

    def finish_boot(self, machines: Sequence[Machine]) -> list[Machine]:
        """A VM has its addresses from the start, but a listing can show them late."""
        wants_public = self.arm.account.public_ips
        late = [m.ref.id for m in machines if not (m.public_ip if wants_public else m.private_ip)]
        found = self._addresses(late)
        return [
            replace(m, public_ip=found[m.ref.id][0], private_ip=found[m.ref.id][1])
            if m.ref.id in found
            else m
            for m in machines
        ]

    def impaired(self, refs: Sequence[Ref]) -> list[Ref]:
        return [ref for ref, broken in zip(refs, each(self._unavailable, refs), strict=True) if broken]

    def _unavailable(self, ref: Ref) -> bool:
        path = f"{ref.id}/providers/Microsoft.ResourceHealth/availabilityStatuses/current"
        health = self.arm.get(path, "2022-10-01", f"read the health of {ref.id}")
        return health is not None and health["properties"].get("availabilityState") == "Unavailable"

    def retag(self, refs: Sequence[Ref], tags: Mapping[str, str], remove: Sequence[str]) -> None:
        each(lambda ref: change_tags(self.arm, ref.id, tags, remove), refs)

    def terminate(self, refs: Sequence[Ref]) -> None:
        each(self._terminate, refs)

    def _terminate(self, ref: Ref) -> None:
        vm = get_vm(self.arm, ref.id)
        if vm is None or vm["properties"]["provisioningState"] == "Deleting":
            return
        disks = vm["properties"]["storageProfile"].get("dataDisks", [])
        # Ours never say Delete, but a disk attached in the portal can.
        if any(disk.get("deleteOption") == "Delete" for disk in disks):
            spared = [{**disk, "deleteOption": "Detach"} for disk in disks]
            change = {"properties": {"storageProfile": {"dataDisks": spared}}}
            update = self.arm.compute.virtual_machines.begin_update
            self.arm.finish(f"spare the disks of {ref.id}", update, *group_and_name(ref.id), change)
        start_deleting(self.arm, ref.id, force=False)


def list_vms(arm: Arm, scope: str, **query: str) -> list[Json]:
    return arm.listing(f"{scope}/{names.VMS}", COMPUTE_API, "list VMs", **query)


def get_vm(arm: Arm, vm_id: str) -> Json | None:
    return arm.get(vm_id, COMPUTE_API, f"read {vm_id}", **{"$expand": "instanceView"})


def start_deleting(arm: Arm, vm_id: str, force: bool) -> None:
    with suppress(Missing), translated(f"delete {vm_id}"):
        arm.compute.virtual_machines.begin_delete(*group_and_name(vm_id), force_deletion=force, polling=False)


def status_codes(view: Json) -> set[str]:
    return {status["code"] for status in view.get("statuses", [])}


def failure(view: Json) -> tuple[str, str] | None:
    """The code and message of the last operation, if it failed."""
    for status in view.get("statuses", []):
        if status["code"].startswith("ProvisioningState/failed"):
            return status["code"].split("/")[-1], status.get("message", "")
    return None


def _state(provisioning: str, codes: set[str]) -> State:
    if provisioning == "Deleting" or "ProvisioningState/deleting" in codes:
        return "terminating"
    if codes & {f"PowerState/{word}" for word in ("stopping", "stopped", "deallocating", "deallocated")}:
        return "pending" if provisioning == "Creating" else "stopped"
    # A failed update, such as attaching a disk, leaves a VM running.
    if "PowerState/running" in codes and provisioning != "Creating":
        return "running"
    return "stopped" if provisioning == "Failed" else "pending"


def _machine(vm: Json, view: Json, addresses: Addresses) -> Machine:
    properties, tags, ref = vm["properties"], vm["tags"], ref_of(vm)
    codes = status_codes(view)
    state = _state(properties["provisioningState"], codes)
    spot = properties.get("priority") == "Spot"
    failed = failure(view)
    deallocated = bool(codes & {"PowerState/deallocating", "PowerState/deallocated"})
    evicted = spot and deallocated and not failed and state == "stopped"
    reason = "evicted" if evicted else ": ".join(failed) if failed else "deallocated" if deallocated else ""
    group = linked(properties, "proximityPlacementGroup")
    return Machine(
        ref=ref,
        owner=tags[OWNER_TAG],
        fleet=tags.get(FLEET_TAG, ""),
        slot=int(tags[names.SLOT_TAG]),
        token=tags.get(names.TOKEN_TAG, ""),
        instance_type=properties["hardwareProfile"]["vmSize"],
        offer_key=tags.get(names.OFFER_TAG, ""),
        state=state,
        user=properties.get("osProfile", {}).get("adminUsername", ""),
        launched_at=datetime.fromisoformat(properties["timeCreated"][:19] + "+00:00").timestamp(),
        spot=spot,
        public_ip=addresses[0],
        private_ip=addresses[1],
        disk_gb=properties["storageProfile"]["osDisk"].get("diskSizeGB"),
        reservation=tags.get(names.RESERVATION_TAG),
        group=replace(ref, id=group) if group else None,
        reason=reason if state == "stopped" else "",
        preempted=evicted,
        stack=tags.get(STACK_TAG, ""),
    )
