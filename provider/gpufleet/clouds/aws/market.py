"""Where a type is sold, what quota allows, and what is reserved."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from gpufleet.clouds.aws import families
from gpufleet.clouds.aws.api import MAX_FILTER_VALUES, Api, Json, where
from gpufleet.clouds.aws.network import subnets_by_zone
from gpufleet.clouds.errors import CloudError
from gpufleet.model.offers import Offer, Reservation

QUOTA_SECONDS = 60  # how long an answer about quota is reused
BLOCK_NOTICE_SECONDS = 1800  # AWS starts to terminate a Capacity Block's instances this long before its end

_STATES: dict[str, Literal["active", "not-started", "expired"]] = {
    "active": "active",
    "expired": "expired",
    "pending": "not-started",
    "scheduled": "not-started",
    "payment-pending": "not-started",
    "assessing": "not-started",
    "delayed": "not-started",
}


class AwsMarket:
    def __init__(self, api: Api) -> None:
        self.api = api

    def identity(self) -> str:
        def ask() -> str:
            try:
                return str(self.api.call(self.api.home_region, "GetCallerIdentity", "sts")["Account"])
            except CloudError:  # a private network may have no way to STS; bad credentials show in EC2 too
                return ""

        return self.api.once("identity", ask)

    def regions(self) -> list[str]:
        home = self.api.home_region
        found = self.api.once("regions", lambda: self.api.items(home, "DescribeRegions", "Regions"))
        return sorted(region["RegionName"] for region in found)

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        if not offers:
            return []
        sold = self._zones_selling(region, {offer.instance_type for offer in offers})
        if self.api.account.managed_network and self.api.account.networks is None:
            ours = set().union(*sold.values())  # in preview: it will have a subnet in each zone
        else:
            ours = set(subnets_by_zone(self.api, region))
        return [self._checked(offer, sold[offer.instance_type] & ours) for offer in offers]

    def reservations(self, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
        missing = {name.lower(): name for name in ids if name.lower().startswith("cr-")}
        found = []
        for region in regions:
            if not missing:
                break
            for held in capacity_reservations(self.api, region):
                if name := missing.pop(held["CapacityReservationId"], None):
                    found.append(self._reservation(name, region, held))
        return found

    def _checked(self, offer: Offer, zones: set[str]) -> Offer:
        if offer.zones is not None:
            zones = zones & set(offer.zones)
        # Reserved capacity was counted against the quota when it was reserved.
        quota = self._quota(offer) if zones and not offer.reservation else None
        return replace(
            offer,
            zones=tuple(sorted(zones)),
            unavailable="no-quota" if quota is not None and quota < offer.shape.cpus else offer.unavailable,
            clusterable=families.clusterable(offer.instance_type),
            disk_types=None if families.shows_volume_serials(offer.instance_type) else (),
        )

    def _zones_selling(self, region: str, types: set[str]) -> dict[str, set[str]]:
        known: dict[str, set[str]] = self.api.once(("offerings", region), dict)
        if new := sorted(types - known.keys()):
            offerings = self.api.items(
                region,
                "DescribeInstanceTypeOfferings",
                "InstanceTypeOfferings",
                LocationType="availability-zone",
                Filters=[where("instance-type", *new)] if len(new) <= MAX_FILTER_VALUES else [],
                MaxResults=1000,
            )
            zones: dict[str, set[str]] = {name: set() for name in new}
            for offering in offerings:
                zones.setdefault(offering["InstanceType"], set()).add(offering["Location"])
            known.update(zones)
        return known

    def _quota(self, offer: Offer) -> float | None:
        """In vCPUs, or None where unknown."""
        code, now = families.quota_code(offer.instance_type, offer.spot), self.api.clock()
        # Under the key None is the last failure, after which the region's other quotas aren't tried.
        read: dict[str | None, tuple[float, float | None]] = self.api.once(("quotas", offer.region), dict)
        for key in (code, None):
            if key in read and now < read[key][0] + QUOTA_SECONDS:
                return read[key][1]
        if not code:
            return None
        try:
            reply = self.api.call(
                offer.region, "GetServiceQuota", "service-quotas", ServiceCode="ec2", QuotaCode=code
            )
        except CloudError:
            read[None] = (now, None)
            return None
        read[code] = (now, reply.get("Quota", {}).get("Value"))
        return read[code][1]

    def _reservation(self, name: str, region: str, held: Json) -> Reservation:
        state, platform = held["State"], held.get("InstancePlatform", "Linux/UNIX")
        detail = "" if state in _STATES else f"its state is {state}"
        if platform.startswith("Windows") or (platform != "Linux/UNIX" and not self.api.account.images):
            detail = f"it is for {platform}, and the image is Linux/UNIX"
        notice = BLOCK_NOTICE_SECONDS if is_capacity_block(held) else 0
        return Reservation(
            id=name,
            backend="aws",
            region=region,
            zone=held["AvailabilityZone"],
            instance_type=held["InstanceType"],
            state="unusable" if detail else _STATES[state],
            total=held.get("TotalInstanceCount", 0),
            free=held.get("AvailableInstanceCount", 0),
            starts_at=held["StartDate"].timestamp() if "StartDate" in held else None,
            ends_at=held["EndDate"].timestamp() - notice if "EndDate" in held else None,
            own_placement=has_own_placement(held),
            detail=detail,
        )


def capacity_reservations(api: Api, region: str) -> list[Json]:
    """All of them: there is no filter by id, and naming one that is elsewhere fails the call."""
    return api.items(region, "DescribeCapacityReservations", "CapacityReservations", MaxResults=1000)


def is_capacity_block(held: Json) -> bool:
    return held.get("ReservationType") == "capacity-block"


def has_own_placement(held: Json) -> bool:
    return is_capacity_block(held) or bool(held.get("PlacementGroupArn"))
