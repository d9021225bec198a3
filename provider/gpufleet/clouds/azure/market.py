"""What the subscription may buy: regions, sizes, their zones and quotas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpufleet.clouds.azure import reservations
from gpufleet.clouds.azure.api import COMPUTE_API, Arm, Json, Part
from gpufleet.clouds.azure.errors import Missing
from gpufleet.clouds.errors import AccessDenied
from gpufleet.model.offers import Offer, Reservation

PREMIUM_DISKS = ("Premium_LRS", "PremiumV2_LRS", "Premium_ZRS")
STANDARD_DISKS = ("StandardSSD_LRS", "StandardSSD_ZRS", "Standard_LRS")


@dataclass(frozen=True)
class Size:
    """A VM size in one region."""

    family: str
    zones: tuple[str, ...]
    capabilities: dict[str, str]

    def has(self, capability: str) -> bool:
        return self.capabilities.get(capability) == "True"

    @property
    def disk_types(self) -> tuple[str, ...]:
        return PREMIUM_DISKS + STANDARD_DISKS if self.has("PremiumIO") else STANDARD_DISKS


class Market(Part):
    def __init__(self, arm: Arm) -> None:
        super().__init__(arm)
        self._sizes: dict[str, dict[str, Size]] = {}

    def identity(self) -> str:
        return self.arm.subscription_id.lower()

    def regions(self) -> list[str]:
        listed = self.arm.listing(f"{self.arm.scope}/locations", "2022-12-01", "list regions")
        return sorted(r["name"] for r in listed if r.get("metadata", {}).get("regionType") == "Physical")

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        networks = self.arm.account.networks
        if networks is not None and not (region in networks and networks[region].subnets):
            return [replace(offer, zones=()) for offer in offers]
        sizes, room = self._read_sizes(region), self._quota_left(region)
        return [_assess(offer, sizes.get(offer.instance_type.lower()), room) for offer in offers]

    def reservations(self, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
        return [held.reservation for one in ids for held in reservations.find(self.arm, one, regions)]

    def size(self, region: str, name: str) -> Size | None:
        """From the last reading, which is megabytes long and seldom changes."""
        return (self._sizes.get(region) or self._read_sizes(region)).get(name.lower())

    def _read_sizes(self, region: str) -> dict[str, Size]:
        path = f"{self.arm.scope}/providers/Microsoft.Compute/skus"
        query = {"$filter": f"location eq '{region}'"}
        skus = self.arm.listing(path, "2021-07-01", f"list the VM sizes of {region}", **query)
        sizes = {sku["name"].lower(): _size(sku) for sku in skus if sku["resourceType"] == "virtualMachines"}
        self._sizes[region] = sizes
        return sizes

    def _quota_left(self, region: str) -> dict[str, int]:
        path = f"{self.arm.scope}/providers/Microsoft.Compute/locations/{region}/usages"
        try:
            usages = self.arm.listing(path, COMPUTE_API, f"read the quotas of {region}")
        except (AccessDenied, Missing):
            return {}
        return {_quota_key(u["name"]["value"]): int(u["limit"]) - int(u["currentValue"]) for u in usages}


def _quota_key(name: str) -> str:
    """Sizes and quotas differ in the spaces and capitals of a family's name."""
    return name.replace(" ", "").lower()


def _size(sku: Json) -> Size:
    capabilities = {entry["name"]: entry["value"] for entry in sku.get("capabilities") or []}
    return Size(_quota_key(sku.get("family", "")), _zones(sku), capabilities)


def _zones(sku: Json) -> tuple[str, ...]:
    zones = {zone for place in sku.get("locationInfo") or [] for zone in place.get("zones") or []}
    for restriction in sku.get("restrictions") or []:
        if restriction["type"] == "Location":
            return ()
        zones -= set(restriction["restrictionInfo"].get("zones") or [])
    # A size that no zone offers us is still sold with no zone named.
    return tuple(sorted(zones)) or ("",)


def _assess(offer: Offer, size: Size | None, room: dict[str, int]) -> Offer:
    if size is None or (offer.spot and size.capabilities.get("LowPriorityCapable") == "False"):
        return replace(offer, zones=())
    zones = tuple(zone for zone in size.zones if offer.zones is None or zone in offer.zones)
    if offer.reservation:
        # It took its quota when it was made. One with no zone takes only VMs with none.
        zones = ("",) if size.zones and offer.reservation.zone is None else zones
    else:
        cpus = int(size.capabilities.get("vCPUs", offer.shape.cpus))
        quotas = ("lowprioritycores",) if offer.spot else (size.family, "cores")
        if any(room.get(quota, cpus) < cpus for quota in quotas):
            offer = replace(offer, unavailable="no-quota")
    return replace(offer, zones=zones, disk_types=size.disk_types)
