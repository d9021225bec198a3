"""The adapter for Verda."""

from collections.abc import Mapping, Sequence

from gpufleet.clock import Clock
from gpufleet.clouds.errors import CloudError, OfferRefused
from gpufleet.clouds.login_check import TRY_AGAIN, login_check
from gpufleet.clouds.protocol import Adapter, AuxResources, Identity, RegionChecks, Retagging, Storage
from gpufleet.clouds.verda import aux_resources, instances, storage
from gpufleet.clouds.verda.api import Api
from gpufleet.clouds.verda.launch import Launches
from gpufleet.clouds.verda.market import Market
from gpufleet.clouds.verda.tags import change_tags
from gpufleet.model.checks import Check
from gpufleet.model.cloud import Account, AuxResource, Disk, DiskRequest, LaunchRequest, Machine, Ref
from gpufleet.model.offers import Offer


class VerdaAdapter(Adapter, Identity, AuxResources, Retagging, Storage, RegionChecks):
    """One Verda project."""

    def __init__(self, api: Api) -> None:
        self._api, self._market = api, Market(api)
        self._launches = Launches(api, self._market)

    def identity(self) -> str:
        return self._api.project()

    def regions(self) -> list[str]:
        return self._market.regions()

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        return self._market.availability(region, offers)

    def launch(self, request: LaunchRequest) -> list[Machine]:
        return [self._launches.launch(request)]

    def machines(self, region: str, owner: str | None) -> list[Machine]:
        ours = filter(None, map(instances.machine_of, self._api.rows("/instances")))
        return [
            machine for machine in ours if machine.ref.region == region and owner in (None, machine.owner)
        ]

    def terminate(self, refs: Sequence[Ref]) -> None:
        instances.terminate(self._api, refs)

    def aux_resources(self, region: str, owner: str | None) -> list[AuxResource]:
        return aux_resources.aux_resources(self._api, region, owner)

    def delete_aux_resource(self, aux_resource: AuxResource) -> None:
        aux_resources.delete_aux_resource(self._api, aux_resource)

    def retag(self, refs: Sequence[Ref], tags: Mapping[str, str], remove: Sequence[str]) -> None:
        for ref in refs:
            change_tags(self._api, f"/instances/{ref.id}", tags, remove)

    def retag_shared(self, region: str, owner: str, tags: Mapping[str, str], remove: Sequence[str]) -> None:
        """Does nothing, since keys and scripts have no tags."""

    def create_disk(self, request: DiskRequest) -> Disk:
        return storage.create_disk(self._api, request)

    def disks(self, region: str, owner: str | None) -> list[Disk]:
        return storage.disks(self._api, region, owner)

    def find_disk(self, region: str, disk_id: str) -> Disk | None:
        return storage.find_disk(self._api, region, disk_id)

    def grow_disk(self, ref: Ref, size_gb: int) -> None:
        storage.grow_disk(self._api, ref, size_gb)

    def retag_disk(self, ref: Ref, tags: Mapping[str, str], remove: Sequence[str]) -> None:
        change_tags(self._api, f"/volumes/{ref.id}", tags, remove)

    def delete_disk(self, ref: Ref) -> None:
        storage.delete_disk(self._api, ref)

    def check_login(self) -> Check:
        def log_in() -> str:
            balance, project = self._api.find("/balance") or {}, self._api.project()
            amount = f"{balance.get('amount', 'unknown')} {balance.get('currency', '').upper()}".strip()
            return f"project {project or 'unknown'}, balance {amount}"

        return login_check(log_in, "Log in, and run this again.")

    def check_region(
        self, region: str, launches: Sequence[LaunchRequest], disks: Sequence[DiskRequest]
    ) -> list[Check]:
        """Checks the images. Verda has no permissions, networks or dry runs to ask about."""
        samples = dict.fromkeys((request.offer.instance_type, request.image) for request in launches)
        return [self._check_image(*sample) for sample in samples]

    def _check_image(self, instance_type: str, wanted: str) -> Check:
        try:
            return Check("image", instance_type, "passed", self._market.image(instance_type, wanted))
        except OfferRefused as error:
            return Check("image", instance_type, "failed", str(error), "Change `image` or `instance_types`.")
        except CloudError as error:
            return Check("image", instance_type, "unknown", str(error), TRY_AGAIN)


def connect(account: Account, clock: Clock) -> VerdaAdapter:
    """Returns the account's adapter, without making a call."""
    return VerdaAdapter(Api(account, clock))
