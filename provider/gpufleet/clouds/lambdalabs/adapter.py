"""Lambda's adapter: the six calls of every cloud, and the optional protocols that Lambda has."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpufleet.clock import Clock
from gpufleet.clouds.cloud_config import cloud_config, run_at_each_boot
from gpufleet.clouds.errors import CloudError, OfferRefused, OutcomeUnknown, before_purchase
from gpufleet.clouds.lambdalabs import keys
from gpufleet.clouds.lambdalabs.api import LOGIN_FIX, Api, Json, NotFound
from gpufleet.clouds.login_check import TRY_AGAIN, login_check
from gpufleet.clouds.marks import marked_machine, marks_of
from gpufleet.clouds.protocol import Adapter, AuxResources, Health, RegionChecks, Retagging
from gpufleet.model.checks import Check
from gpufleet.model.cloud import Account, AuxResource, DiskRequest, LaunchRequest, Machine, Ref
from gpufleet.model.offers import Offer

DEFAULT_USER = "ubuntu"
_STATES = {
    "booting": "pending",
    "active": "running",
    "unhealthy": "running",
    "preempted": "stopped",  # it is still in the account, so it is terminated like any other
    "terminating": "terminating",
    "terminated": "terminated",
}
_ARCHITECTURES = {"x86": "x86_64", "arm": "arm64"}


def connect(account: Account, clock: Clock) -> Adapter:
    """Returns the account's adapter, and makes no call."""
    return LambdaAdapter(account, clock)


class LambdaAdapter(Adapter, AuxResources, Health, Retagging, RegionChecks):
    """One Lambda account. The protocols say what each call promises."""

    def __init__(self, account: Account, clock: Clock) -> None:
        self._account, self._clock, self._api = account, clock, Api(clock)

    def regions(self) -> list[str]:
        return sorted(region["name"] for region in self._api.recent("/regions"))

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        in_stock = {
            name: any(each["name"] == region for each in sold["regions_with_capacity_available"])
            for name, sold in self._api.recent("/instance-types").items()
        }
        return [
            offer.changed(zones=("",), in_stock=in_stock[offer.instance_type])
            if offer.instance_type in in_stock
            else offer.changed(zones=())
            for offer in offers
        ]

    def launch(self, request: LaunchRequest) -> list[Machine]:
        offer, marks = request.offer, marks_of(request, self._account.user or DEFAULT_USER, self._clock.now())
        body: Json = {
            "region_name": offer.region,
            "instance_type_name": offer.instance_type,
            "name": f"{request.fleet}-{request.slots[0]}"[:64],
            "tags": _tag_list(self._account.tags | request.tags | marks),
        }
        if request.startup_script:
            body["user_data"] = cloud_config(run_at_each_boot(request.startup_script)).decode()
        with keys.LOCK:
            with before_purchase():
                if request.image:
                    body["image"] = self._image(request)
                body["ssh_key_names"] = [keys.ensure_key(self._api, request)]
            made = self._api.call("POST", "/instance-operations/launch", body)
        if not (isinstance(made, dict) and made.get("instance_ids")):
            raise OutcomeUnknown("lambda accepted a launch, and answered with no instance.")
        ref = Ref("lambda", offer.region, "", made["instance_ids"][0])
        machine = marked_machine(ref, marks, instance_type=offer.instance_type, state="pending")
        assert machine
        return [machine]

    def machines(self, region: str, owner: str | None) -> list[Machine]:
        found = (_machine(each) for each in self._api.instances() if each["region"]["name"] == region)
        return [machine for machine in found if machine and owner in (None, machine.owner)]

    def terminate(self, refs: Sequence[Ref]) -> None:
        if not refs:
            return
        try:
            self._api.call("POST", "/instance-operations/terminate", {"instance_ids": [r.id for r in refs]})
        except NotFound:
            if len(refs) > 1:  # one id that is gone may have kept the others running
                for ref in refs:
                    self.terminate([ref])

    def check_login(self) -> Check:
        def log_in() -> str:
            self._api.instances()
            return "Lambda accepts the API key"

        return login_check(log_in, LOGIN_FIX)

    def aux_resources(self, region: str, owner: str | None) -> list[AuxResource]:
        return keys.list_keys(self._api, region, owner)

    def delete_aux_resource(self, aux_resource: AuxResource) -> None:
        keys.delete_key(self._api, aux_resource)

    def impaired(self, refs: Sequence[Ref]) -> list[Ref]:
        unhealthy = {each["id"] for each in self._api.instances() if each["status"] == "unhealthy"}
        return [ref for ref in refs if ref.id in unhealthy]

    def retag(self, refs: Sequence[Ref], tags: Mapping[str, str], remove: Sequence[str]) -> None:
        for ref in refs:
            with suppress(NotFound):
                # The call replaces all tags, so it must send the marks again.
                old = _tags_of(self._api.call("GET", f"/instances/{ref.id}"))
                new = {key: value for key, value in old.items() if key not in remove} | dict(tags)
                if new != old:
                    self._api.call("POST", f"/instances/{ref.id}", {"tags": _tag_list(new)})

    def retag_shared(self, region: str, owner: str, tags: Mapping[str, str], remove: Sequence[str]) -> None:
        """Does nothing, since SSH keys have no tags."""

    def check_region(
        self, region: str, launches: Sequence[LaunchRequest], disks: Sequence[DiskRequest]
    ) -> list[Check]:
        return list(dict.fromkeys(self._check_image(request) for request in launches if request.image))

    def _check_image(self, request: LaunchRequest) -> Check:
        try:
            self._image(request)
        except (NotFound, OfferRefused) as error:
            return Check("image", request.image, "failed", str(error), "Change `image`, or remove it.")
        except CloudError as error:
            return Check("image", request.image, "unknown", str(error), TRY_AGAIN)
        return Check("image", request.image, "passed")

    def _image(self, request: LaunchRequest) -> Json:
        """Returns the request's image as a launch names it: by its id, or by its family."""
        name, region, images = request.image, request.offer.region, self._api.recent("/images")
        named = [image for image in images if name in (image["id"], image["family"])]
        if not named:
            families = ", ".join(sorted({image["family"] for image in images}))
            raise NotFound(f"lambda has no image {name!r}. `image` takes an id, or one of {families}.")
        architecture = _ARCHITECTURES[request.offer.shape.arch]
        if not any(
            (each["region"]["name"], each["architecture"]) == (region, architecture) for each in named
        ):
            raise OfferRefused(f"lambda has no image {name!r} for {architecture} in {region}")
        return {"id": name} if named[0]["id"] == name else {"family": name}


def _machine(instance: Json) -> Machine | None:
    """Returns the instance as a machine, or None if gpufleet didn't launch it."""
    return marked_machine(
        Ref("lambda", instance["region"]["name"], "", instance["id"]),
        _tags_of(instance),
        instance_type=instance["instance_type"]["name"],
        state=_STATES.get(instance["status"], "running"),  # in a state that we don't know, it may be billed
        preempted=instance["status"] == "preempted",
        public_ip=instance.get("ip"),
        private_ip=instance.get("private_ip"),
    )


def _tags_of(instance: Json) -> dict[str, str]:
    return {tag["key"]: tag["value"] for tag in instance.get("tags") or ()}


def _tag_list(tags: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in tags.items()]
