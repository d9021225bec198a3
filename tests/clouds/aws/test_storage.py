from types import SimpleNamespace

import pytest

from gpufleet.clouds.aws.adapter import AwsCloud
from gpufleet.clouds.aws.api import WAIT_SECONDS, Api
from gpufleet.clouds.errors import OutcomeUnknown


@pytest.fixture
def sleeps():
    return []


@pytest.fixture
def cloud(rig, sleeps):
    """Returns an adapter each of whose sleeps takes a third of the time that it will wait."""
    clock = SimpleNamespace(now=lambda: len(sleeps) * WAIT_SECONDS / 3, sleep=sleeps.append)
    return AwsCloud(Api(rig.account(), clock))


def test_waiting_for_a_new_volume_is_bounded_and_can_be_resumed(rig, user, sleeps):
    rig.operation_seconds = 3600
    with pytest.raises(OutcomeUnknown, match="to be made"):
        user.disk()
    rig.operation_seconds = 0
    assert len(sleeps) == 3 and [user.disk().ref.id] == [made.id for made in rig.disks()]


def test_growing_again_waits_for_the_change_under_way(rig, cloud, user):
    disk = user.disk()
    rig.operation_seconds = 3600
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match="to grow"):
            cloud.grow_disk(disk.ref, 20)
    assert len(rig.calls_to("grow_disk")) == 1


def test_multi_attach_defaults_to_a_type_that_allows_it(rig, user):
    assert user.disk(multi_attach=True).type == "io2" and rig.calls_to("create_disk")[0].params["Iops"] == 500


def test_a_wildcard_is_no_volume_id(rig, cloud):
    rig.add_disk()
    assert cloud.find_disk(rig.region, "vol-*") is None


def test_force_ends_a_detach_that_the_guest_refuses(rig, cloud, user):
    [machine], disk = user.boot(), user.disk()
    assert cloud.attach(disk.ref, machine.ref, False).name == "/dev/sdf"
    rig.on_detach = lambda disk_id, machine_id: False
    cloud.detach(disk.ref, machine.ref, force=False)
    assert [each.state for each in user.attachments(disk)] == ["detaching"]
    cloud.detach(disk.ref, machine.ref, force=True)
    assert user.attachments(disk) == ()
