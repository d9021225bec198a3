"""Tests the adapter against moto, which shares no assumption with our own emulator."""

import boto3
import pytest

from gpufleet.clouds.aws.adapter import connect
from gpufleet.clouds.errors import CloudError
from tests.rigs.cloud_user import OWNER

pytestmark = pytest.mark.slow


def test_a_stack_lives_and_ends_on_plain_moto(rig, user, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", rig.moto().url)
    with pytest.raises(CloudError, match=r"Set backends\.aws\.image"):
        user.launch()
    ec2 = boto3.client("ec2", rig.region)
    images = ec2.describe_images(Owners=["amazon"])["Images"]
    image = next(each for each in images if each["Architecture"] == "x86_64")
    user.cloud = cloud = connect(rig.account(regions=(rig.region,)))
    [offer] = cloud.availability(rig.region, [rig.offer()])
    assert offer.unavailable is None and rig.region in cloud.regions()
    request = user.request(slots=(0, 4, 5), zone=offer.zones[0], image=image["ImageId"])
    launched = cloud.launch(request)
    machines = cloud.finish_boot(user.live())
    assert [(m.slot, m.state, bool(m.public_ip)) for m in machines] == [
        (n, "running", True) for n in (0, 4, 5)
    ]
    assert [m.ref for m in launched] == [m.ref for m in machines] == [m.ref for m in cloud.launch(request)]
    assert [(each["Size"], each["Encrypted"]) for each in ec2.describe_volumes()["Volumes"]] == [
        (100, True)
    ] * 3
    first = machines[0].ref
    cloud.retag([first], {"team": "a"}, ["old"])
    assert cloud.impaired([first]) == []

    disk = user.disk(zone=first.zone)
    cloud.attach(disk.ref, first, False)
    cloud.grow_disk(disk.ref, 20)
    [seen] = cloud.disks(rig.region, OWNER)
    assert (seen.size_gb, [each.machine for each in seen.attachments]) == (20, [first])
    cloud.detach(disk.ref, first, force=False)

    user.sweep()
    assert user.live() == cloud.aux_resources(rig.region, None) == ec2.describe_volumes()["Volumes"] == []


def test_the_emulator_passes_other_services_to_moto(rig):
    s3 = boto3.client("s3", rig.region)
    s3.create_bucket(Bucket="state")
    s3.put_object(Bucket="state", Key="a/b", Body=b"text")
    assert s3.head_object(Bucket="state", Key="a/b")["ContentLength"] == 4
    assert s3.get_object(Bucket="state", Key="a/b")["Body"].read() == b"text" and rig.calls == []
