"""The `Market` protocol on Azure: where a size is sold, what quota allows, and what is reserved."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpufleet.clouds.azure import reservations
from gpufleet.clouds.azure.api import COMPUTE_API, Api, Json
from gpufleet.clouds.azure.errors import NotFound
from gpufleet.clouds.errors import AccessDenied
from gpufleet.model.offers import Offer, Reservation

PREMIUM_DISKS = ("Premium_LRS", "PremiumV2_LRS", "Premium_ZRS")
STANDARD_DISKS = ("StandardSSD_LRS", "StandardSSD_ZRS", "Standard_LRS")


@dataclass(frozen=True)
class VmSize:
    """A VM size in one region."""

    family: str
    zones: tuple[str, ...]
    capabilities: dict[str, str]

    def has(self, capability: str) -> bool:
        return self.capabilities.get(capability) == "True"

    @property
    def disk_types(self) -> tuple[str, ...]:
        return PREMIUM_DISKS + STANDARD_DISKS if self.has("PremiumIO") else STANDARD_DISKS


class AzureMarket:
    api: Api

    def identity(self) -> str:
        return self.api.subscription_id.lower()

    def regions(self) -> list[str]:
        listed = self.api.items(f"{self.api.scope}/locations", "2022-12-01", "list regions")
        return sorted(r["name"] for r in listed if r.get("metadata", {}).get("regionType") == "Physical")

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        networks = self.api.account.networks
        if networks is not None and not (region in networks and networks[region].subnets):
            return [replace(offer, zones=()) for offer in offers]
        sizes, quota_left = _list_sizes(self.api, region), self._quota_left(region)
        return [
            _with_availability(offer, sizes.get(offer.instance_type.lower()), quota_left) for offer in offers
        ]

    def reservations(self, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
        return [
            usage.reservation
            for reservation_id in ids
            for usage in reservations.find(self.api, reservation_id, regions)
        ]

    def _quota_left(self, region: str) -> dict[str, int]:
        """Returns what is left of each quota, or {} if quotas may not be read."""
        path = f"{self.api.scope}/providers/Microsoft.Compute/locations/{region}/usages"
        try:
            usages = self.api.items(path, COMPUTE_API, f"read the quotas of {region}")
        except (AccessDenied, NotFound):
            return {}
        return {_quota_key(u["name"]["value"]): int(u["limit"]) - int(u["currentValue"]) for u in usages}


def find_size(api: Api, region: str, name: str) -> VmSize | None:
    """Returns the size, or None if the region doesn't sell it.

    It uses the last listing, which is megabytes long and seldom changes.
    """
    return (api.sizes_by_region.get(region) or _list_sizes(api, region)).get(name.lower())


def _list_sizes(api: Api, region: str) -> dict[str, VmSize]:
    path = f"{api.scope}/providers/Microsoft.Compute/skus"
    query = {"$filter": f"location eq '{region}'"}
    skus = api.items(path, "2021-07-01", f"list the VM sizes of {region}", **query)
    sizes = {sku["name"].lower(): _to_size(sku) for sku in skus if sku["resourceType"] == "virtualMachines"}
    api.sizes_by_region[region] = sizes
    return sizes


def _quota_key(name: str) -> str:
    """Returns a family's name without spaces and capitals, in which sizes and quotas differ."""
    return name.replace(" ", "").lower()


def _to_size(sku: Json) -> VmSize:
    capabilities = {entry["name"]: entry["value"] for entry in sku.get("capabilities") or []}
    return VmSize(_quota_key(sku.get("family", "")), _zones(sku), capabilities)


def _zones(sku: Json) -> tuple[str, ...]:
    """Returns the zones in which the subscription may use the size."""
    zones = {zone for location in sku.get("locationInfo") or [] for zone in location.get("zones") or []}
    for restriction in sku.get("restrictions") or []:
        if restriction["type"] == "Location":
            return ()
        zones -= set(restriction["restrictionInfo"].get("zones") or [])
    # A size that no zone offers us is still sold with no zone named.
    return tuple(sorted(zones)) or ("",)


def _with_availability(offer: Offer, size: VmSize | None, quota_left: dict[str, int]) -> Offer:
    if size is None or (offer.spot and size.capabilities.get("LowPriorityCapable") == "False"):
        return replace(offer, zones=())
    zones = tuple(zone for zone in size.zones if offer.zones is None or zone in offer.zones)
    if offer.reservation:
        # It took its quota when it was made. One with no zone takes only VMs with none.
        zones = ("",) if size.zones and offer.reservation.zone is None else zones
    else:
        cpus = int(size.capabilities.get("vCPUs", offer.shape.cpus))
        quotas = ("lowprioritycores",) if offer.spot else (size.family, "cores")
        if any(quota_left.get(quota, cpus) < cpus for quota in quotas):
            offer = replace(offer, unavailable="no-quota")
    return replace(offer, zones=zones, disk_types=size.disk_types)
