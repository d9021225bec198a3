"""Pulumi's aws plugin is mocked, as it has to be downloaded. Our own resources really run."""

import asyncio
import contextlib

import pulumi
import pytest
from pulumi.runtime.rpc import unwrap_rpc_secret

from gpufleet.resources.claim import ClaimProvider
from gpufleet.resources.instance import InstanceProvider
from gpufleet.resources.launch import LaunchProvider
from gpufleet.resources.offers import OffersProvider
from gpufleet.resources.release import ReleaseProvider
from pulumi_gpufleet import Deployment
from tests.engine.buying import bare
from tests.rigs.cloud import write_catalog

PROVIDERS = {
    "Claim": ClaimProvider(),
    "Offers": OffersProvider(),
    "Launch": LaunchProvider(),
    "Instance": InstanceProvider(),
    "Release": ReleaseProvider(),
}


class Engine(pulumi.runtime.Mocks):
    def __init__(self, rig, preview):
        self.rig, self.preview, self.made = rig, preview, {}

    def new_resource(self, args):
        kind = args.typ.rpartition(":")[2]
        inputs = {key: unwrap_rpc_secret(value) for key, value in args.inputs.items()}
        if provider := PROVIDERS.get(kind):
            checked = provider.check({}, inputs)
            assert not checked.failures, checked.failures[0].reason
            return kind, checked.inputs if self.preview else provider.create(checked.inputs).outs
        if self.preview:
            return "", {}
        if kind == "Subnet":
            self.made[inputs["availabilityZone"]] = made = self.rig.add_subnet(inputs["availabilityZone"])
        elif kind == "SecurityGroup":
            self.made[kind] = made = self.rig.add_security_group(self.rig.region)
        else:
            made = kind
        return made, inputs

    def call(self, args):
        return {"names": list(self.rig.zones)}


@pytest.mark.parametrize("preview", [True, False])
def test_nodes_go_in_the_managed_network(aws, preview, tmp_path, monkeypatch):
    for name, value in aws.env().items():
        monkeypatch.setenv(name, value)
    aws.default_vpc = False
    config = {
        "backends": {"aws": {"regions": [aws.region], "network": "managed"}},
        "catalog": write_catalog(tmp_path, aws),
        "fleets": {"f": bare(2)},
    }
    engine, fleets = Engine(aws, preview), {}
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        pulumi.runtime.set_mocks(engine, preview=preview)
        pulumi.runtime.test(lambda: Deployment("mine", config).fleets.apply(fleets.update))()
    asyncio.set_event_loop(None)

    assert [node["zone"] for node in fleets["f"]["nodes"]] == [aws.zones[0]] * 2
    if preview:
        assert aws.changes() == []
    else:
        used = [(machine.extra["subnet"].id, machine.extra["groups"]) for machine in aws.machines()]
        assert used == [(engine.made[aws.zones[0]], [engine.made["SecurityGroup"]])] * 2
        assert aws.everything() == aws.machines()
