"""Verda's volumes."""

import pytest

from gpufleet.clouds.errors import CloudError, InUse, OutcomeUnknown, Throttled
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Device
from gpufleet.planning.volumes.discovery import tagged_disk
from tests.rigs.cloud_user import OWNER


@pytest.mark.parametrize("listing_fails", [False, True])
def test_a_lost_reply_and_a_late_listing_give_one_volume_that_is_ready(rig, cloud, user, listing_fails):
    rig.volume_listing_lag, rig.volume_making_seconds = 20, 40
    rig.inject("lose", "create_disk")
    if listing_fails:
        rig.inject("fail", "disks", skip=1)
    user.cloud, began = with_retries(cloud, rig.clock), rig.clock.now()
    assert [user.disk().ref.id] == [made.id for made in rig.disks()]
    assert len(rig.calls_to("create_disk")) == 1 and rig.clock.now() >= began + 40


def interrupted_create(rig, user):
    """Makes a volume that is not listed yet, and returns its id."""
    rig.volume_listing_lag = 100
    rig.inject("lose", "create_disk")
    with pytest.raises(OutcomeUnknown):
        user.disk()
    rig.volume_listing_lag = 50
    return rig.disks()[0].id


def test_the_volume_of_an_interrupted_create_is_kept_and_the_second_is_deleted(rig, user):
    first = interrupted_create(rig, user)
    assert user.disk().ref.id == first and [made.id for made in rig.everything()] == [first]


def test_neither_of_two_volumes_with_one_name_is_taken_for_the_stacks(rig, cloud, user):
    interrupted_create(rig, user)
    rig.inject("fail", "delete_disk")
    with pytest.raises(OutcomeUnknown):
        user.disk()
    with pytest.raises(GpufleetError, match="each carry its tags"):
        tagged_disk("data", cloud.disks(rig.region, OWNER))


def test_an_os_disk_can_be_a_users_volume_only_under_a_name_that_no_sweep_takes(rig, cloud, user):
    [machine] = user.boot()
    rig.vanish(machine.ref.id)
    [kept] = rig.os_disks()
    with pytest.raises(CloudError, match="Rename it"):
        cloud.find_disk(rig.region, kept.id)
    kept.extra["name"] = "rescued"
    assert cloud.find_disk(rig.region, kept.id).owner is None


def test_a_clone_with_a_volumes_tags_is_not_the_stacks(rig, cloud, user):
    disk = user.disk()
    rig.add_disk(tags=rig.disks()[0].tags)
    assert cloud.disks(rig.region, OWNER) == [disk]


def test_what_is_in_the_trash_or_elsewhere_or_no_id_is_not_found(rig, cloud, user):
    trashed, far = user.disk().ref.id, rig.add_disk(region=rig.regions[1]).id
    rig.discard(trashed, permanently=False)
    assert [cloud.find_disk(rig.region, each) for each in (trashed, far, "trash", "../balance")] == [None] * 4


def test_a_launch_attaches_volumes_that_the_guest_knows_by_size(user):
    disks = user.disk("a", size_gb=100), user.disk("b", size_gb=101)
    [machine] = user.boot(disks=tuple(disk.ref for disk in disks))
    seen = [(each.machine, each.state, each.device) for disk in disks for each in user.attachments(disk)]
    assert seen == [(machine.ref, "attached", Device(size_gb=size)) for size in (100, 101)]


def test_no_machine_is_bought_for_volumes_that_its_guest_could_not_use(rig, cloud, user):
    with pytest.raises(CloudError, match=r"a and b both have 50GB.*Make one 51GB"):
        user.launch(disks=(user.disk("a").ref, user.disk("b").ref))
    shared = cloud.find_disk(rig.region, rig.add_disk(type="NVMe_Shared").id)
    with pytest.raises(CloudError, match="of type NVMe_Shared"):
        user.launch(disks=(shared.ref,))
    assert rig.calls_to("launch") == rig.helpers() == []


def test_a_launch_waits_for_a_volume_only_if_its_machine_is_going(rig, cloud, user):
    disks = (user.disk().ref,)
    [old] = user.boot(disks=disks)
    with pytest.raises(InUse, match=old.ref.id):
        user.launch(disks=disks)
    rig.terminate_polls = 1
    cloud.terminate([old.ref])
    with pytest.raises(Throttled):
        user.launch(disks=disks)
    rig.terminate_polls = 0
    assert user.launch(disks=disks)


def test_a_volume_is_neither_grown_nor_deleted_while_even_a_stopped_machine_has_it(rig, cloud, user):
    disk = user.disk()
    [machine] = user.boot(disks=(disk.ref,))
    rig.stop(machine.ref.id)
    with pytest.raises(InUse, match="only while no machine has it"):
        cloud.grow_disk(disk.ref, 60)
    with pytest.raises(InUse):
        cloud.delete_disk(disk.ref)
    cloud.terminate([machine.ref])
    cloud.grow_disk(disk.ref, 60)
    assert [made.size_gb for made in rig.disks()] == [60]
