"""The `Market` protocol on AWS: where a type is sold, what quota allows, and what is reserved."""

from collections.abc import Sequence
from dataclasses import replace

from gpufleet.clouds.aws import families, reservations
from gpufleet.clouds.aws.api import MAX_FILTER_VALUES, Api, where
from gpufleet.clouds.aws.network import subnets_by_zone
from gpufleet.clouds.errors import CloudError
from gpufleet.model.offers import Offer, Reservation

QUOTA_SECONDS = 60  # how long an answer about quota is reused


class AwsMarket:
    api: Api

    def identity(self) -> str:
        def fetch() -> str:
            try:
                return str(self.api.call(self.api.home_region, "GetCallerIdentity", "sts")["Account"])
            except CloudError:  # a private network may have no way to STS; bad credentials show in EC2 too
                return ""

        return self.api.cached("identity", fetch)

    def regions(self) -> list[str]:
        home = self.api.home_region
        found = self.api.cached("regions", lambda: self.api.items(home, "DescribeRegions", "Regions"))
        return sorted(region["RegionName"] for region in found)

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        if not offers:
            return []
        zones_by_type = self._zones_selling(region, {offer.instance_type for offer in offers})
        if self.api.account.managed_network and self.api.account.networks is None:
            usable_zones = set().union(
                *zones_by_type.values()
            )  # in preview: it will have a subnet in each zone
        else:
            usable_zones = set(subnets_by_zone(self.api, region))
        return [
            self._with_availability(offer, zones_by_type[offer.instance_type] & usable_zones)
            for offer in offers
        ]

    def reservations(self, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
        return reservations.find_all(self.api, ids, regions)

    def _with_availability(self, offer: Offer, zones: set[str]) -> Offer:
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
        """Returns the zones that sell each type, for at least these types."""
        known: dict[str, set[str]] = self.api.cached(("offerings", region), dict)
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
        """Returns the offer's quota in vCPUs, or None where it is unknown."""
        code, now = families.quota_code(offer.instance_type, offer.spot), self.api.clock.now()
        # Under the key None is the last failure, after which the region's other quotas aren't tried.
        readings: dict[str | None, tuple[float, float | None]] = self.api.cached(
            ("quotas", offer.region), dict
        )
        for key in (code, None):
            if key in readings and now < readings[key][0] + QUOTA_SECONDS:
                return readings[key][1]
        if not code:
            return None
        try:
            reply = self.api.call(
                offer.region, "GetServiceQuota", "service-quotas", ServiceCode="ec2", QuotaCode=code
            )
        except CloudError:
            readings[None] = (now, None)
            return None
        readings[code] = (now, reply.get("Quota", {}).get("Value"))
        return readings[code][1]
