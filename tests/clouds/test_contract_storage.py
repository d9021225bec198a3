"""What every adapter promises about volumes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.retry import with_retries
from gpufleet.clouds.teardown import sweep
from gpufleet.model.cloud import RETAIN_TAG
from gpufleet.model.desired import Timeouts
from tests.rigs.cloud_user import OWNER, STRANGER

pytestmark = pytest.mark.needs("Storage")


def test_a_disk_is_made_once_for_each_owner_and_name(rig, cloud, user):
    rule = user.capabilities.volume_rule
    tags = {"team": "ml"} if rule.tags else {}
    disk = user.disk(size_gb=60, tags={**tags, RETAIN_TAG: "true"})
    assert (disk.owner, disk.name, disk.size_gb, disk.ref.zone) == (OWNER, "data", 60, rig.zones[0])
    assert disk.retained and disk.type
    assert (disk.encrypted and not disk.multi_attach) or not (rule.encryption or rule.multi_attach)
    assert rig.disks()[0].tags.items() >= tags.items()
    assert user.disk(size_gb=60, zone=rig.zones[-1]) == disk == cloud.find_disk(rig.region, disk.ref.id)
    theirs = user.disk(owner=STRANGER)
    assert cloud.disks(rig.region, OWNER) == [disk]
    assert set(cloud.disks(rig.region, None)) == {disk, theirs} and cloud.disks(rig.regions[1], None) == []


def test_root_disks_and_the_users_own_are_not_our_volumes(rig, cloud, user):
    user.boot()
    planted = rig.add_disk(30)
    found = cloud.find_disk(rig.region, planted.id)
    assert (found.owner, found.name, found.size_gb, found.ref.zone) == (None, None, 30, planted.zone)
    assert cloud.disks(rig.region, OWNER) == cloud.disks(rig.region, None) == []


def test_a_deleted_disk_is_gone_and_its_name_is_free(rig, cloud, user):
    disk = user.disk()
    cloud.delete_disk(disk.ref)
    cloud.delete_disk(disk.ref)
    assert cloud.find_disk(rig.region, disk.ref.id) is None and rig.disks() == []
    assert [user.disk().ref.id] == [made.id for made in rig.disks()]


def test_a_disk_grows_in_place_and_never_shrinks(rig, cloud, user):
    disk, resized = user.disk(), []
    rig.on_resize = lambda disk_id, size: resized.append((disk_id, size))
    for size in (70, 70, 60):
        cloud.grow_disk(disk.ref, size)
    assert resized == [(disk.ref.id, 70)] and cloud.find_disk(rig.region, disk.ref.id).size_gb == 70


def test_retagging_a_disk_leaves_other_tags_alone(rig, cloud, user):
    has_tags = user.capabilities.volume_rule.tags
    disk = user.disk(tags={"keep": "1", "drop": "1"} if has_tags else {})
    cloud.retag_disk(disk.ref, {RETAIN_TAG: "true"}, ["drop"])
    assert cloud.disks(rig.region, OWNER)[0].retained
    assert [rig.disks()[0].tags.get(key) for key in ("keep", "drop")] == ["1" if has_tags else None, None]
    cloud.retag_disk(disk.ref, {}, [RETAIN_TAG])
    assert cloud.disks(rig.region, OWNER) == [disk]


@pytest.mark.needs(volumes="at-launch")
def test_a_disk_in_a_launch_is_attached_where_the_guest_sees_it_and_outlives_its_machine(rig, cloud, user):
    disk = user.disk()
    [machine] = user.boot(disks=(disk.ref,), workload="ab12")
    [seen], made = user.attachments(disk), rig.disks()[0].attachments[machine.ref.id]
    assert (seen.machine, seen.state, machine.workload) == (machine.ref, "attached", "ab12")
    by_link, by_size = set(seen.device.links) & set(made.links), seen.device.size_gb == disk.size_gb
    assert seen.device.folder == made.folder and (made.folder or by_link or by_size)
    assert cloud.disks(rig.region, OWNER)[0].attachments == (seen,)
    with pytest.raises(InUse):
        cloud.delete_disk(disk.ref)
    cloud.terminate([machine.ref])
    assert cloud.disks(rig.region, OWNER) == [disk]
    [successor] = user.boot(disks=(disk.ref,))
    assert [each.machine for each in user.attachments(disk)] == [successor.ref]


@pytest.mark.needs("spot", volumes="at-launch")
def test_a_disk_in_a_launch_outlives_an_eviction_and_the_sweep_of_what_that_leaves(rig, cloud, user):
    disk = user.disk(tags={RETAIN_TAG: "true"})
    [machine] = user.boot(offer=rig.offer(spot=True), disks=(disk.ref,))
    rig.preempt(machine.ref.id)
    sweep(with_retries(cloud, rig.clock), rig.region, OWNER, Timeouts())
    assert [thing.id for thing in rig.everything()] == [disk.ref.id]


@pytest.mark.needs("Attaching")
def test_an_attachment_names_the_device_that_the_guest_sees(rig, cloud, user):
    [machine], disk, plugged = user.boot(), user.disk(), []
    rig.on_attach = lambda disk_id, machine_id, links: plugged.append((disk_id, machine_id, links))
    first, again = (cloud.attach(disk.ref, machine.ref, read_only=False) for _ in range(2))
    [seen] = user.attachments(disk)
    assert (seen.machine, seen.state) == (machine.ref, "attached")
    assert (first.name, first.device) == (again.name, again.device) == (seen.name, seen.device)
    [(disk_id, machine_id, links)] = plugged
    assert (disk_id, machine_id) == (disk.ref.id, machine.ref.id) and set(links) & set(seen.device.links)


@pytest.mark.needs("Attaching")
def test_disks_attached_at_once_get_their_own_devices(cloud, user):
    [machine], disks = user.boot(), [user.disk(name) for name in "abc"]
    with ThreadPoolExecutor(3) as pool:
        made = list(pool.map(lambda disk: cloud.attach(disk.ref, machine.ref, False), disks))
    assert len({each.name for each in made}) == len({each.device for each in made}) == 3
    assert [user.attachments(disk)[0].name for disk in disks] == [each.name for each in made]


@pytest.mark.needs("Attaching")
def test_a_machine_that_is_booting_takes_no_disk_yet(rig, cloud, user):
    rig.boot_seconds = 3600
    [machine], disk = user.launch(), user.disk()
    with pytest.raises(InUse):
        cloud.attach(disk.ref, machine.ref, False)
    rig.boot_seconds = 0
    cloud.attach(disk.ref, machine.ref, False)
    assert len(user.attachments(disk)) == 1


@pytest.mark.needs("Attaching")
def test_a_disk_in_another_zone_is_an_error_that_waiting_cannot_mend(rig, cloud, user):
    [machine], disk = user.boot(), user.disk(zone=rig.zones[1])
    with pytest.raises(CloudError) as raised:
        cloud.attach(disk.ref, machine.ref, False)
    assert type(raised.value) is CloudError


@pytest.mark.needs("Attaching")
def test_a_single_attach_disk_moves_only_once_detached(cloud, user):
    (old, new), disk = user.boot(2), user.disk()
    cloud.attach(disk.ref, old.ref, False)
    with pytest.raises(InUse):
        cloud.attach(disk.ref, new.ref, False)
    with pytest.raises(InUse):
        cloud.delete_disk(disk.ref)
    cloud.detach(disk.ref, new.ref, force=False)
    assert [each.machine for each in user.attachments(disk)] == [old.ref]
    cloud.detach(disk.ref, old.ref, force=False)
    cloud.attach(disk.ref, new.ref, False)
    assert [each.machine for each in user.attachments(disk)] == [new.ref]


@pytest.mark.needs("Attaching")
def test_a_multi_attach_disk_has_an_attachment_for_each_machine(rig, cloud, user):
    machines = user.boot(2, offer=rig.offer(rig.cluster_type))
    disk = user.disk(multi_attach=True, type=rig.multi_attach_disk_type)
    for machine in machines:
        cloud.attach(disk.ref, machine.ref, read_only=True)
    assert disk.multi_attach and {each.machine for each in user.attachments(disk)} == {
        m.ref for m in machines
    }
    cloud.detach(disk.ref, machines[0].ref, force=False)
    assert [each.machine for each in user.attachments(disk)] == [machines[1].ref]


@pytest.mark.needs("Attaching")
def test_a_stuck_detach_shows_until_it_ends(rig, cloud, user):
    [machine], disk = user.boot(), user.disk()
    cloud.attach(disk.ref, machine.ref, False)
    rig.stuck_detach = True
    for _ in range(2):
        cloud.detach(disk.ref, machine.ref, force=False)
        assert len(user.attachments(disk)) == 1
    rig.stuck_detach = False
    assert user.attachments(disk) == ()


@pytest.mark.needs("Attaching")
def test_a_volume_outlives_its_machine_and_detaching_what_is_gone_succeeds(rig, cloud, user):
    [machine], disk = user.boot(), user.disk()
    cloud.attach(disk.ref, machine.ref, False)
    cloud.terminate([machine.ref])
    assert cloud.disks(rig.region, OWNER) == [disk]
    cloud.detach(disk.ref, machine.ref, force=False)
    cloud.delete_disk(disk.ref)
    cloud.detach(disk.ref, machine.ref, force=True)
    assert rig.disks() == []
