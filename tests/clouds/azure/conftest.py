import uuid

import pytest

from gpufleet.clouds.azure.adapter import connect
from gpufleet.model.cloud import DiskRequest, LaunchRequest

OWNER = "0123456789ab"


class Scene:
    """A rig, a connection to it, and short ways to make things there."""

    owner = OWNER

    def __init__(self, rig):
        self.rig, self.cloud = rig, connect(rig.account())

    def reconnect(self, **changes):
        self.cloud = connect(self.rig.account(**changes))
        return self.cloud

    def request(self, count=1, offer=None, **changes):
        fields = {"fleet": "train", "token": uuid.uuid4().hex, "zone": self.rig.zones[0], **changes}
        offer = offer or self.rig.offer()
        return LaunchRequest(
            OWNER, slots=tuple(range(count)), offer=offer, public_key="ssh-rsa AAAA", **fields
        )

    def launch(self, count=1, offer=None, **changes):
        return self.cloud.launch(self.request(count, offer, **changes))

    def cluster(self, count=2):
        offer = self.rig.offer(self.rig.cluster_type)
        group = self.cloud.create_group(OWNER, "train", offer, self.rig.zones[0])
        return self.request(count, offer, cluster=True, group=group.ref)

    def reserved(self, reservation):
        (found,) = self.cloud.reservations([reservation.id], self.rig.regions)
        return self.rig.offer(reservation=found)

    def disk(self, name="data", size_gb=100, **changes):
        return self.cloud.create_disk(
            DiskRequest(OWNER, name, self.rig.region, self.rig.zones[0], size_gb, **changes)
        )

    def sweep(self):
        for aux_resource in self.cloud.aux_resources(self.rig.region, OWNER):
            self.cloud.delete_aux_resource(aux_resource)

    def kinds(self):
        return sorted(resource.kind for resource in self.rig.helpers())

    def sent(self, op="launch"):
        return self.rig.calls_to(op)[-1].params["body"]


@pytest.fixture
def backend():
    return "azure"


@pytest.fixture
def scene(rig, shared_login):
    return Scene(rig)
