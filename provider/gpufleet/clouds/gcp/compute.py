"""Machines of both kinds, their placement policies and their firewall rules."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import ModuleType

from gpufleet.clouds.errors import InUse, NoCapacity, OutcomeUnknown, TokenSpent
from gpufleet.clouds.gcp import families, instances, launch, names, network, tpus
from gpufleet.clouds.gcp.api import Api, together
from gpufleet.clouds.gcp.errors import AlreadyExists, NotFound
from gpufleet.model.cloud import Account, AuxResource, Group, LaunchRequest, Machine, Ref
from gpufleet.model.offers import Offer


def _kind(ref: Ref) -> ModuleType:
    return tpus if names.is_tpu(ref) else instances


class GcpCompute:
    def __init__(self, account: Account, api: Api) -> None:
        self._account = account
        self._api = api

    def launch(self, request: LaunchRequest) -> list[Machine]:
        tpu = families.is_tpu_offer(request.offer)
        shortage = None
        try:
            (tpus.create if tpu else launch.insert)(self._api, self._account, request)
        except NoCapacity as error:
            shortage = error  # some may exist all the same, from this call or an earlier one
        api = self._api
        made = (
            tpus.launched(api, request)
            if tpu
            else instances.launched(api, request, expected=shortage is None)
        )
        live = sorted((m for m in made if m.state not in ("terminating", "terminated")), key=lambda m: m.slot)
        if not live:
            raise shortage or TokenSpent(f"GCP: the machines of this launch of {request.fleet} have ended.")
        if request.cluster and len(live) < len(request.slots):
            if shortage and tpu:  # a bulk insert rolls itself back
                self.terminate([machine.ref for machine in live])
                raise shortage
            raise OutcomeUnknown(
                f"GCP has only {len(live)} of the {len(request.slots)} nodes of {request.fleet}."
            )
        return live

    def machines(self, region: str, owner: str | None) -> list[Machine]:
        return instances.machines(self._api, region, owner) + tpus.machines(self._api, region, owner)

    def finish_boot(self, machines: Sequence[Machine]) -> list[Machine]:
        return list(machines)

    def impaired(self, refs: Sequence[Ref]) -> list[Ref]:
        broken = together(lambda ref: _kind(ref).impaired(self._api, ref), refs)
        return [ref for ref, is_broken in zip(refs, broken, strict=True) if is_broken]

    def retag(self, refs: Sequence[Ref], tags: Mapping[str, str], remove: Sequence[str]) -> None:
        together(lambda ref: _kind(ref).retag(self._api, ref, tags, remove), refs)

    def terminate(self, refs: Sequence[Ref]) -> None:
        together(lambda ref: _kind(ref).terminate(self._api, ref), refs)

    def create_group(self, owner: str, fleet: str, offer: Offer, zone: str) -> Group:
        name = f"gf-{owner}-{names.slug(fleet)}-{names.digest(fleet, offer.key, zone)}"
        policy = {
            "name": name,
            "description": names.describe(owner=owner, fleet=fleet),
            # With no `vm_count`, the cluster can grow and its nodes can be replaced.
            "group_placement_policy": {"collocation": "COLLOCATED"},
        }
        with suppress(AlreadyExists):
            self._api.change("resource_policies.insert", region=offer.region, resource_policy_resource=policy)
        return Group(Ref(names.BACKEND, offer.region, "", name), owner, fleet)

    def groups(self, region: str, owner: str | None) -> list[Group]:
        policies = self._api.items("resource_policies.list", region=region, filter=names.name_filter(owner))
        return [
            Group(Ref(names.BACKEND, region, "", policy.name), facts["owner"], facts["fleet"])
            for policy in policies
            if (facts := names.described(policy.description))
        ]

    def delete_group(self, ref: Ref) -> None:
        with suppress(NotFound):
            self._api.change("resource_policies.delete", region=ref.region, resource_policy=ref.id)

    def aux_resources(self, region: str, owner: str | None) -> list[AuxResource]:
        launches = launch.under_way(self._api, region, owner) if owner else []
        rules = network.firewalls(self._api, region, owner)
        busy = self._owners(region, owner) if rules else set()
        return launches + [replace(rule, in_use=bool(launches) or rule.owner in busy) for rule in rules]

    def delete_aux_resource(self, aux_resource: AuxResource) -> None:
        if aux_resource.kind == launch.UNDER_WAY:
            launch.wait_out(self._api, aux_resource.ref)
            return
        # GCP itself would delete a rule from under running machines.
        if self._owners(aux_resource.ref.region, aux_resource.owner):
            raise InUse(f"GCP firewall rule {aux_resource.ref.id} still guards machines.")
        with suppress(NotFound):
            self._api.change("firewalls.delete", firewall=aux_resource.ref.id)

    def _owners(self, region: str, owner: str | None) -> set[str]:
        return {machine.owner for machine in self.machines(region, owner) if machine.state != "terminated"}
