from dataclasses import replace

import pytest

from gpufleet.clouds.errors import CloudError, InUse
from tests.rigs.cloud_user import OWNER
from tests.rigs.gcp.launch_rules import takes_disk
from tests.rigs.gcp.wire import PROJECT, ROOT


def test_every_disk_type_offered_suits_its_family(rig, cloud):
    offers = cloud.availability(rig.region, [rig.offer(kind) for kind in rig.vm_types.values()])
    assert all(takes_disk(offer.instance_type, kind) for offer in offers for kind in offer.disk_types)
    best = {offer.instance_type: offer.disk_types[0] for offer in offers}
    assert (best["g2-standard-4"], best["a4-highgpu-8g"]) == ("pd-balanced", "hyperdisk-balanced")


def test_a_shared_persistent_disk_has_readers_or_one_writer(cloud, user):
    (one, other), disk = user.launch(2), user.disk(multi_attach=True)
    cloud.attach(disk.ref, one.ref, read_only=True)
    for machine in (one, other):
        with pytest.raises(InUse):
            cloud.attach(disk.ref, machine.ref, read_only=False)
    cloud.detach(disk.ref, one.ref, force=False)
    cloud.attach(disk.ref, one.ref, read_only=False)
    with pytest.raises(InUse):
        cloud.attach(disk.ref, other.ref, read_only=True)


def test_a_shared_hyperdisk_attaches_to_readers_and_writers(rig, cloud, user):
    machines = user.launch(2, offer=rig.offer(rig.cluster_type))
    disk = user.disk(multi_attach=True, type="hyperdisk-balanced", iops=5000)
    for machine, read_only in zip(machines, (True, False), strict=True):
        cloud.attach(disk.ref, machine.ref, read_only)
    assert len(user.attachments(disk)) == 2 and rig.disks()[0].extra["provisionedIops"] == "5000"


def test_a_type_that_cannot_be_shared_is_refused(rig, user):
    with pytest.raises(CloudError, match=r"volumes\.data\.type"):
        user.disk(multi_attach=True, type="hyperdisk-throughput")
    assert rig.changes() == []


def test_a_volume_keeps_its_exact_name_and_a_clone_is_not_ours(rig, cloud, user):
    made = [user.disk(name) for name in ("My_Data", "my-data")]
    rig.add_disk(tags=dict(rig.disks()[0].tags))
    assert cloud.disks(rig.region, OWNER) == made and [disk.name for disk in made] == ["My_Data", "my-data"]


def test_a_name_in_two_zones_must_be_written_as_a_path(rig, cloud):
    disk = rig.add_disk()
    rig.disk_by_id["twin"] = replace(disk, zone=rig.zones[1], size_gb=20)
    path = f"projects/{PROJECT}/zones/{rig.zones[1]}/disks/{disk.id}"
    with pytest.raises(CloudError, match=path):
        cloud.find_disk(rig.region, disk.id)
    found = cloud.find_disk(rig.region, ROOT + path)
    assert found.size_gb == 20 and cloud.find_disk(rig.region, found.ref.id) == found
    assert cloud.find_disk(rig.region, 'not "a" name') is None
    with pytest.raises(CloudError, match=r"not in backends\.gcp\.project"):
        cloud.find_disk(rig.region, path.replace(PROJECT, "other"))
