"""Buying VMs. Azure has no batch call, so they are asked for side by side and watched in one listing."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from azure.core import MatchConditions

from gpufleet.clouds.azure import names, reservations, vm_spec
from gpufleet.clouds.azure.api import NETWORK_API, Arm, Json, each
from gpufleet.clouds.azure.errors import Exists, SubnetFull, classify, translated
from gpufleet.clouds.azure.instances import Machines, failure, get_vm, list_vms, start_deleting, status_codes
from gpufleet.clouds.azure.market import Market, Size
from gpufleet.clouds.azure.names import canonical, group_and_name
from gpufleet.clouds.azure.placement import Placement, delete_scale_set, make_scale_set
from gpufleet.clouds.azure.resource_groups import helper_tags, resource_group
from gpufleet.clouds.errors import (
    CloudError,
    InUse,
    NoCapacity,
    NoQuota,
    OutcomeUnknown,
    Throttled,
    TokenSpent,
)
from gpufleet.model.cloud import LaunchRequest, Machine, Network


class Launches(Market, Machines, Placement):
    def launch(self, request: LaunchRequest) -> list[Machine]:
        account, offer = self.arm.account, request.offer
        network = vm_spec.network_for(account, offer.region)
        size = self.size(offer.region, offer.instance_type)
        if size is None:
            raise NoCapacity(f"Azure doesn't sell {offer.instance_type} in {offer.region}.")
        # These raise on bad settings, before anything is made.
        vm_spec.image_for(account, request, size)
        vm_spec.vm_tags(account, request, 0)
        return self.describe(_Purchase(self.arm, request, size, network).run())


class _Purchase:
    """One launch. All that it knows comes from Azure, so a repeat takes up where the last try stopped."""

    def __init__(self, arm: Arm, request: LaunchRequest, size: Size, network: Network) -> None:
        self.arm, self.request, self.size, self.network = arm, request, size, network
        self.home = resource_group(arm, request.owner, request.offer.region, "machines")
        self.ids = {
            slot: f"{self.home}/{names.VMS}/{vm_spec.vm_name(request, slot)}" for slot in request.slots
        }
        self.scale_set: str | None = None
        self.faults: dict[int, CloudError] = {}  # why each slot has no machine

    def run(self) -> list[Json]:
        present = self._listed()
        if present and all(_provisioning(vm) == "Deleting" for vm in present.values()):
            raise TokenSpent("The Azure VMs of this launch are being deleted.")
        missing = [slot for slot in self.ids if slot not in present]
        asked = self._order(missing, list(present)) if missing else []
        vms = self._settle([*present, *asked])
        if self.request.offer.reservation and not self._doomed:
            self._refuse_overflow([slot for slot in vms if slot not in self.faults])
        kept = [] if self._doomed else [slot for slot in vms if slot not in self.faults]
        self._roll_back([slot for slot in vms if slot not in kept])
        if kept:
            return [vms[slot] for slot in kept]
        if self.scale_set:
            with suppress(InUse):  # by the cluster's earlier nodes
                delete_scale_set(self.arm, self.scale_set)
        raise min(self.faults.values(), key=_urgency)

    @property
    def _doomed(self) -> bool:
        return self.request.cluster and bool(self.faults)

    def _listed(self) -> dict[int, Json]:
        listed = {canonical(vm["id"]): vm for vm in list_vms(self.arm, self.home)}
        return {slot: listed[canonical(one)] for slot, one in self.ids.items() if canonical(one) in listed}

    def _order(self, slots: list[int], present: list[int]) -> list[int]:
        """Ask for VMs, and return the slots for which Azure took the order."""
        held = self._reservation()
        if self.request.offer.reservation:
            free = self._free_slots(held, present)
            self._blame(slots[free:], self._reservation_full(held))
            slots = slots[:free]
        if self._doomed or not slots:
            return []
        if self.request.cluster and self.size.has("RdmaEnabled"):
            self.scale_set = make_scale_set(self.arm, self.home, self.request)
        guard, reservation_group = self._security_group(), held.group_id if held else None
        waiting = slots
        # Subnets span zones, so a later one is needed only when those before it are full.
        for subnet in self.network.subnets:
            site = vm_spec.Site(subnet, guard, self.scale_set, reservation_group)
            each(partial(self._create, site), waiting)
            waiting = [slot for slot in waiting if isinstance(self.faults.get(slot), SubnetFull)]
        return [slot for slot in slots if slot not in self.faults]

    def _create(self, site: vm_spec.Site, slot: int) -> None:
        self.faults.pop(slot, None)
        group, name = group_and_name(self.ids[slot])
        body = vm_spec.vm_body(self.arm.account, self.request, slot, self.size, site)
        try:
            with suppress(Exists), translated(self._doing):
                self.arm.compute.virtual_machines.begin_create_or_update(
                    group, name, body, match_condition=MatchConditions.IfMissing, polling=False
                )
        except (Throttled, OutcomeUnknown, InUse):
            raise  # the caller's repeat finds the others
        except CloudError as error:
            self.faults[slot] = error

    def _security_group(self) -> str:
        if self.network.security_groups:
            return self.network.security_groups[0]
        owner, region = self.request.owner, self.request.offer.region
        group_id = f"{self.home}/{names.SECURITY_GROUPS}/gpufleet-{owner}-{region}-ssh"
        doing = "make a network security group"
        found = self.arm.get(group_id, NETWORK_API, doing)
        if found is None or _provisioning(found) != "Succeeded":
            rules = {"securityRules": [{"name": "ssh", "properties": vm_spec.SSH_RULE}]}
            body = {"location": region, "tags": helper_tags(self.arm, owner), "properties": rules}
            create = self.arm.generic.resources.begin_create_or_update_by_id
            self.arm.finish(doing, create, group_id.lstrip("/"), body, api_version=NETWORK_API)
        return group_id

    def _settle(self, slots: list[int]) -> dict[int, Json]:
        """Wait until each VM is made or has failed; a cluster's first failure ends the wait."""
        vms: dict[int, Json] = {}
        for _ in self.arm.rounds(self._doing):
            listed = self._listed() if slots else {}
            # A listing can lag, but a VM read by name cannot.
            seen = {slot: listed.get(slot) or get_vm(self.arm, self.ids[slot]) for slot in slots}
            vms = {slot: vm for slot, vm in seen.items() if vm}
            ended = [s for s in slots if s not in vms or _provisioning(vms[s]) in ("Failed", "Deleting")]
            each(self._diagnose, [slot for slot in ended if slot not in self.faults])
            if self._doomed or all(_provisioning(vm) != "Creating" for vm in vms.values()):
                break
        return vms

    def _diagnose(self, slot: int) -> None:
        vm = get_vm(self.arm, self.ids[slot])
        if vm is None or _provisioning(vm) == "Deleting":
            self.faults[slot] = TokenSpent(f"Azure's VM {self.ids[slot]} was deleted during its launch.")
            return
        view = vm["properties"].get("instanceView", {})
        cause = failure(view) or ("Failed", "Azure gave no reason.")
        if "PowerState/running" in status_codes(view) and not cause[0].startswith("OSProvisioning"):
            return  # it was made, and what failed is a later change, such as attaching a disk
        error = classify([cause], self._doing)
        # The VM is about to be deleted, so after a fault on Azure's side nothing is in doubt.
        passing = isinstance(error, OutcomeUnknown | Throttled | InUse)
        self.faults[slot] = NoCapacity(str(error)) if passing else error

    def _roll_back(self, slots: list[int]) -> None:
        """A failed VM holds quota, an interface and an address until it is gone."""
        each(lambda slot: start_deleting(self.arm, self.ids[slot], force=True), slots)
        for _ in self.arm.rounds("delete the VMs of a failed launch"):
            listed = self._listed() if slots else {}
            slots = [slot for slot in slots if slot in listed or get_vm(self.arm, self.ids[slot])]
            if not slots:
                return

    def _reservation(self) -> reservations.Held | None:
        offer = self.request.offer
        if offer.reservation is None:
            return None
        wanted = offer.instance_type.lower(), vm_spec.zone_for(self.request), "active"
        for held in reservations.find(self.arm, offer.reservation.id, [offer.region]):
            found = held.reservation
            if (found.instance_type.lower(), found.zone or "", found.state) == wanted:
                return held
        return None

    def _free_slots(self, held: reservations.Held | None, ours: Iterable[int]) -> int:
        return max(self._balance(held, ours), 0) if held else 0

    def _balance(self, held: reservations.Held, ours: Iterable[int]) -> int:
        """Slots less VMs, counting ours even where Azure doesn't show them yet."""
        return held.reservation.total - len(held.allocated | {canonical(self.ids[slot]) for slot in ours})

    def _refuse_overflow(self, slots: list[int]) -> None:
        """Azure sells VMs past a reservation's size at the usual price. Others may have bought meanwhile."""
        if slots:
            held = self._reservation()
            excess = max(-self._balance(held, slots), 0) if held else len(slots)
            self._blame(sorted(slots, reverse=True)[:excess], self._reservation_full(held))

    def _reservation_full(self, held: reservations.Held | None) -> NoCapacity:
        offer = self.request.offer
        problem = "has too few free slots" if held else "is gone, or has nothing active"
        name = offer.reservation.id if offer.reservation else ""
        return NoCapacity(f"Azure's reservation {name} {problem} for {offer.instance_type}.")

    def _blame(self, slots: list[int], error: CloudError) -> None:
        self.faults.update(dict.fromkeys(slots, error))

    @property
    def _doing(self) -> str:
        offer = self.request.offer
        zone = f" zone {self.request.zone}" if self.request.zone else ""
        return f"launch {offer.instance_type} in {offer.region}{zone}"


def _provisioning(resource: Json) -> str:
    return str(resource["properties"]["provisioningState"])


def _urgency(error: CloudError) -> int:
    """Errors that stop a launch come before those that send it elsewhere."""
    return {NoQuota: 1, NoCapacity: 2, SubnetFull: 2, TokenSpent: 3}.get(type(error), 0)
