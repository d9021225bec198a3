"""The adapter for Runpod."""

from collections.abc import Sequence

from gpufleet.clock import SYSTEM_CLOCK, Clock
from gpufleet.clouds.errors import AccessDenied, CloudError, OutcomeUnknown, Throttled, before_purchase
from gpufleet.clouds.login_check import login_check
from gpufleet.clouds.protocol import Adapter, AuxResources
from gpufleet.clouds.runpod.api import Api, Row, path_of
from gpufleet.clouds.runpod.bad_images import BadImages
from gpufleet.clouds.runpod.logins import Logins
from gpufleet.clouds.runpod.pods import REFUSALS, cuda_filter, machine_of, pod_body, refusal_of
from gpufleet.clouds.runpod.storage import DRAFT_KIND, RunpodStorage
from gpufleet.model.checks import Check
from gpufleet.model.cloud import Account, AuxResource, LaunchRequest, Machine, Ref
from gpufleet.model.offers import Offer


class RunpodAdapter(RunpodStorage, Adapter, AuxResources):
    """One account's pods, with its volumes and registry logins."""

    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self._logins, self._bad_images = Logins(api), BadImages(api)

    def regions(self) -> list[str]:
        return sorted(row["id"] for row in self.api.catalog("datacenters", "dataCenters", {}))

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        return [self._with_stock(region, offer) for offer in offers]

    def launch(self, request: LaunchRequest) -> list[Machine]:
        if not (container := request.container):
            raise CloudError(f"A pod of fleet {request.fleet} needs an image. Give its job an `image`.")
        registry = None
        if container.password:
            with before_purchase():
                registry = self._logins.ensure(request.owner, request.offer.region, container)
        body = pod_body(request, container, registry, self.api.clock.now())
        reply = self.api.change("POST", "/pods", body, allow=REFUSALS)
        if reply.status in REFUSALS:
            raise refusal_of(reply, container) or self.api.error_of("POST /pods", reply)
        if not (isinstance(reply.body, dict) and "id" in reply.body):
            raise OutcomeUnknown("runpod accepted POST /pods, and answered with no pod.")
        machine = machine_of({"status": "PROVISIONING", **reply.body, "env": body["env"]})
        assert machine
        return [machine]

    def machines(self, region: str, owner: str | None) -> list[Machine]:
        found: list[tuple[Row, Machine]] = [
            (pod, machine)
            for pod in self.api.pods(region)
            if (machine := machine_of(pod))
            and machine.ref.region == region
            and owner in (None, machine.owner)
        ]
        return self._bad_images.marked(found) if owner else [machine for _, machine in found]

    def terminate(self, refs: Sequence[Ref]) -> None:
        errors = []
        for ref in refs:
            try:
                self.api.change("DELETE", path_of("pods", ref.id), allow=(404,))
            except (Throttled, AccessDenied):
                raise
            except CloudError as error:  # one pod, such as a locked one, must not keep the others billing
                errors.append(error)
        if errors:
            raise errors[0]

    def check_login(self) -> Check:
        def log_in() -> str:
            self.api.pods()
            return f"the API key in {self.api.login[1]}"

        return login_check(log_in, "Make an API key with read and write access in Runpod's console.")

    def aux_resources(self, region: str, owner: str | None) -> list[AuxResource]:
        return self._logins.listed(region, owner) + self._drafts(region, owner)

    def delete_aux_resource(self, aux_resource: AuxResource) -> None:
        delete = self._delete_draft if aux_resource.kind == DRAFT_KIND else self._logins.delete
        delete(aux_resource.ref)

    def _with_stock(self, region: str, offer: Offer) -> Offer:
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": "SECURE", **cuda_filter(offer)}
        gpus = self.api.catalog("gpus", "gpus", {**query, "count": len(offer.shape.gpus)})
        gpu = next((row for row in gpus if row["id"] == offer.instance_type and row["secure"]), None)
        # A data centre can drop out of the list while it has none free, so it may still sell the GPU.
        levels = {place["id"]: place["availability"] for place in (gpu or {}).get("dataCenters") or []}
        return offer.changed(zones=("",) if gpu else (), in_stock=levels.get(region, "NONE") != "NONE")


def connect(account: Account, clock: Clock = SYSTEM_CLOCK) -> Adapter:
    """Returns the account's adapter, without making a call."""
    return RunpodAdapter(Api(clock))
