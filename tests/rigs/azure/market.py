"""Emulates regions, sizes, quotas and capacity reservation groups."""

import re

from tests.rigs.azure.wire import SCOPE, USERS_GROUP, timestamp, with_upper_group
from tests.rigs.cloud import Reply
from tests.rigs.cloud_state import Refusal

AMPLE = 100_000


class Market:
    def list_locations(self, request):
        kinds = {**dict.fromkeys(self.regions, "Physical"), "europe": "Logical"}
        return self.page(
            request, [{"name": name, "metadata": {"regionType": kind}} for name, kind in kinds.items()]
        )

    def capabilities(self, size):
        letters = re.match(r"Standard_[A-Z]+\d+([a-z]*)", size)[1]
        return {
            "vCPUs": str(self.types[size].cpus),
            "PremiumIO": str("s" in letters),
            "RdmaEnabled": str("r" in letters),
            "HyperVGenerations": "V1,V2" if "s" in letters else "V1",
            "AcceleratedNetworkingEnabled": "True",
            "LowPriorityCapable": "True",
        }

    def list_skus(self, request):
        region = re.fullmatch(r"location eq '(\w+)'", request.query["$filter"])[1]
        disk = {"resourceType": "disks", "name": "Premium_LRS", "locations": [region]}
        sizes = [self._sku(region, size) for size in self.types] if region in self.regions else []
        return self.page(request, [disk, *sizes])

    def _sku(self, region, size):
        zones = self.zones_by_region[region]
        barred = [zone for zone in zones if (zone, size) in self.unsold]
        restriction = {"values": [region], "reasonCode": "NotAvailableForSubscription"}
        restrictions = []
        if len(barred) == len(zones):
            restrictions.append(
                {**restriction, "type": "Location", "restrictionInfo": {"locations": [region]}}
            )
        if any(barred):
            restrictions.append({**restriction, "type": "Zone", "restrictionInfo": {"zones": barred}})
        return {
            "resourceType": "virtualMachines",
            "name": size,
            "family": f"standard{size.removeprefix('Standard_')}Family",
            "locations": [region],
            "locationInfo": [{"location": region, "zones": [zone for zone in reversed(zones) if zone]}],
            "capabilities": [
                {"name": name, "value": value} for name, value in self.capabilities(size).items()
            ],
            "restrictions": restrictions,
        }

    def list_usages(self, request):
        region = request.id.split("/")[-2]
        usages = {"cores": (AMPLE, 0), "lowPriorityCores": (AMPLE, 0)}
        for size, kind in self.types.items():
            for spot in (False, True):
                name = "lowPriorityCores" if spot else f"Standard {size.removeprefix('Standard_')} Family"
                if (limit := self.quota.get((region, size, spot))) is not None:
                    usages[name] = limit * kind.cpus, self.quota_used(region, size, spot) * kind.cpus
                usages.setdefault(name, (AMPLE, 0))
        rows = [
            {"name": {"value": n}, "limit": limit, "currentValue": used}
            for n, (limit, used) in usages.items()
        ]
        return self.page(request, rows)

    def new_reservation_id(self, region, zone):
        return f"{USERS_GROUP}/providers/Microsoft.Compute/capacityReservationGroups/Held-{self.serial()}"

    def reservation_at(self, group_id):
        for reservation in self.reservation_by_id.values():
            if reservation.id.lower() == group_id:
                return reservation
        raise Refusal("not-found", f"The Resource '{group_id}' was not found.")

    def reservation_zone(self, reservation):
        return "" if reservation.extra.get("regional") else reservation.zone

    def _reservation_group(self, reservation):
        name = reservation.id.rsplit("/", 1)[-1]
        return {"id": reservation.id, "name": name, "location": reservation.region, "properties": {}}

    def list_reservation_groups(self, request):
        return self.page(request, [self._reservation_group(one) for one in self.reservation_by_id.values()])

    def get_reservation_group(self, request):
        reservation = self.reservation_at(request.id)
        group = self._reservation_group(reservation)
        if request.query.get("$expand") == "instanceView":
            others = f"{SCOPE}/resourceGroups/other/providers/Microsoft.Compute/virtualMachines/vm"
            vms = [f"{others}{number}" for number in range(reservation.used_by_others)]
            vms += [
                with_upper_group(vm.id) for vm in self.live_machines() if vm.reservation == reservation.id
            ]
            use = {
                "currentCapacity": reservation.count,
                "virtualMachinesAllocated": [{"id": vm} for vm in vms],
            }
            views = [{"name": "slots", "utilizationInfo": use}]
            group["properties"]["instanceView"] = {"capacityReservations": views}
        return Reply.json(group)

    def list_reservations(self, request):
        reservation = self.reservation_at(request.id.removesuffix("/capacityreservations"))
        times = {"start": reservation.starts_at, "end": reservation.ends_at}
        member = {
            "name": "slots",
            "location": reservation.region,
            "sku": {"name": reservation.instance_type, "capacity": reservation.count},
            "properties": {
                "provisioningState": "Failed" if reservation.state == "unusable" else "Succeeded",
                "scheduleProfile": {key: timestamp(value) for key, value in times.items() if value},
            },
        }
        zone = self.reservation_zone(reservation)
        return self.page(request, [member | ({"zones": [zone]} if zone else {})])
