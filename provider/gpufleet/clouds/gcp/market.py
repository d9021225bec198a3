"""The `Market` protocol on GCP: where a type is sold, what quota allows, and what is reserved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from gpufleet.clouds.errors import AccessDenied
from gpufleet.clouds.gcp import families, reservations, tpus
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.names import basename
from gpufleet.model.offers import Offer, Reservation

_ZoneTypes = set[tuple[str, str]]  # zones, with the machine, accelerator or TPU types in them


class GcpMarket:
    api: Api

    def identity(self) -> str:
        return self.api.project

    def regions(self) -> list[str]:
        return sorted(region.name for region in self.api.items("regions.list") if region.status == "UP")

    def reservations(self, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
        return reservations.find_all(self.api, ids, regions)

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        if not offers:
            return []
        found = self.api.find("regions.get", region=region) if self._has_subnet(region) else None
        zones = sorted(basename(zone) for zone in found.zones) if found else []
        zone_types = self._zone_types(region, zones, offers) if found else set()
        quotas = {quota.metric: quota for quota in found.quotas} if found else {}
        if found and any(offer.shape.gpus for offer in offers):
            quotas |= self._global_gpu_quota()
        return [
            replace(
                offer,
                zones=tuple(zone for zone in zones if _sells(zone_types, zone, offer)),
                unavailable=offer.unavailable or _unavailable_reason(offer, quotas),
                clusterable=families.takes_compact_placement(offer.instance_type),
                disk_types=families.disk_types(offer.instance_type),
            )
            for offer in offers
        ]

    def _has_subnet(self, region: str) -> bool:
        networks = self.api.account.networks
        return networks is None or (region in networks and bool(networks[region].subnets))

    def _zone_types(self, region: str, zones: Sequence[str], offers: Sequence[Offer]) -> _ZoneTypes:
        """Returns the pairs of a zone and a type that it sells, for the types that the offers need."""
        vms = [offer for offer in offers if not families.is_tpu_offer(offer)]
        series = {f"{families.family(offer.instance_type)}-.*" for offer in vms}
        gpus = {name for offer in vms if (name := families.attached_gpu(offer))}
        tpu_zones = {
            zone for offer in offers if families.is_tpu_offer(offer) for zone in offer.zones or zones
        }
        return (
            self._types("machine_types.aggregated_list", region, series)
            | self._types("accelerator_types.aggregated_list", region, gpus)
            | tpus.types_by_zone(self.api, sorted(tpu_zones & set(zones)))
        )

    def _types(self, call: str, region: str, patterns: set[str]) -> _ZoneTypes:
        if not patterns:
            return set()
        wanted = f'(zone eq ".*{region}-.*") (name eq "{"|".join(sorted(patterns))}")'
        return {
            (basename(item.zone), item.name)
            for item in self.api.aggregated_items(call, [region], filter=wanted)
        }

    def _global_gpu_quota(self) -> dict[str, Any]:
        """Returns the quota of GPUs across all regions, by its metric, or {} if it may not be read."""
        try:
            quotas = self.api.call("projects.get").quotas
        except AccessDenied:
            return {}
        return {quota.metric: quota for quota in quotas if quota.metric == "GPUS_ALL_REGIONS"}


def _sells(zone_types: _ZoneTypes, zone: str, offer: Offer) -> bool:
    if offer.zones is not None and zone not in offer.zones:
        return False
    if offer.reservation and offer.reservation.zone != zone:
        return False
    if families.is_tpu_offer(offer) and tpus.mismatch(offer):
        return False
    gpu = families.attached_gpu(offer)
    return (zone, offer.instance_type) in zone_types and (gpu is None or (zone, gpu) in zone_types)


def _unavailable_reason(
    offer: Offer, quotas: Mapping[str, Any]
) -> Literal["no-quota", "reservation-full"] | None:
    """Returns why not even one machine of the offer can be provisioned, or None."""
    if offer.reservation:  # its quota was taken when it was made
        return None if offer.reservation.free else "reservation-full"
    if families.is_tpu_offer(offer):
        return None
    needs = []
    if cpus := families.cpu_quota(offer.instance_type):
        needs.append((cpus, "PREEMPTIBLE_CPUS", offer.shape.cpus))
    if count := len(offer.shape.gpus):
        gpus = families.gpu_quota(offer)
        needs += [(gpus, f"PREEMPTIBLE_{gpus}", count), ("GPUS_ALL_REGIONS", "GPUS_ALL_REGIONS", count)]
    for metric, spot_metric, amount in needs:
        # Spot machines draw on the ordinary quota until the project is granted a preemptible one.
        granted = offer.spot and spot_metric in quotas and quotas[spot_metric].limit > 0
        quota = quotas.get(spot_metric if granted else metric)
        if quota is not None and 0 <= quota.limit < quota.usage + amount:  # -1 is no limit
            return "no-quota"
    return None
