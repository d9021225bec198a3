"""Drives an adapter as the layers above it do, for tests of adapters."""

import functools
import uuid
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import STACK_TAG, Container, DiskRequest, LaunchRequest

OWNER, STRANGER = "0123456789ab", "ba9876543210"
STACK = "demo-dev"


@functools.cache
def public_key():
    key = rsa.generate_private_key(65537, 2048).public_key()
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


class CloudUser:
    def __init__(self, rig, cloud):
        self.rig, self.cloud = rig, cloud
        self.capabilities = capabilities(rig.backend)

    def request(self, count=1, **changes):
        defaults = {
            "owner": OWNER,
            "fleet": "train",
            "slots": tuple(range(count)),
            "token": uuid.uuid4().hex,
            "offer": self.rig.offer(),
            "zone": self.rig.zones[0],
            "public_key": public_key(),
            "tags": {STACK_TAG: STACK},
        }
        if self.capabilities.containers:
            defaults["container"] = Container(self.rig.container_image)
        return LaunchRequest(**defaults | changes)

    def launch(self, count=1, **changes):
        return self.send(self.request(count, **changes))

    def send(self, request):
        """Launches the request. With no tokens, it sends one slot at a time, at the cloud's pace."""
        if self.capabilities.tokens:
            return self.cloud.launch(request)
        machines = []
        for slot in request.slots:
            self.rig.clock.sleep(self.capabilities.launch_seconds)
            machines += self.cloud.launch(replace(request, slots=(slot,)))
        return machines

    def live(self, owner=OWNER):
        self.rig.let_listings_catch_up()
        listed = self.cloud.machines(self.rig.region, owner)
        return sorted((each for each in listed if each.state != "terminated"), key=lambda each: each.slot)

    def boot(self, count=1, **changes):
        """Launches machines, and returns them as they are once running."""
        refs = {machine.ref for machine in self.launch(count, **changes)}
        return self.cloud.finish_boot([each for each in self.live(None) if each.ref in refs])

    def reserved_offer(self, held):
        [reservation] = self.cloud.reservations([held.id], self.rig.regions)
        kind = self.rig.types[held.instance_type]
        return self.rig.offer(kind, held.region, reservation=reservation, zones=(held.zone,))

    def cluster(self, kind=None, zone=None):
        """Returns the changes that make a request a cluster's, with a new group."""
        offer, zone = self.rig.offer(kind or self.rig.cluster_type), zone or self.rig.zones[0]
        group = self.cloud.create_group(OWNER, "train", offer, zone)
        return {"offer": offer, "zone": zone, "cluster": True, "group": group.ref}

    def disk(self, name="data", **changes):
        size = max(10, capabilities(self.rig.backend).volume_rule.min_gb)
        defaults = {"owner": OWNER, "region": self.rig.region, "zone": self.rig.zones[0], "size_gb": size}
        return self.cloud.create_disk(DiskRequest(name=name, **defaults | changes))

    def attachments(self, disk):
        return self.cloud.find_disk(disk.ref.region, disk.ref.id).attachments

    def sweep(self, owner=OWNER, regions=None):
        """Deletes all that the owner has, as deleting a stack's Claim does."""
        self.rig.let_listings_catch_up()
        for region in regions or self.rig.regions:
            self.cloud.terminate([machine.ref for machine in self.cloud.machines(region, owner)])
            for disk in self.cloud.disks(region, owner):
                self.cloud.delete_disk(disk.ref)
            for group in self.cloud.groups(region, owner):
                self.cloud.delete_group(group.ref)
            for aux_resource in self.cloud.aux_resources(region, owner):
                self.cloud.delete_aux_resource(aux_resource)
