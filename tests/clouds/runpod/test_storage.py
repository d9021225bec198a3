"""Network volumes."""

import contextlib

import pytest

from gpufleet.clouds.errors import InUse, OutcomeUnknown
from gpufleet.clouds.retry import with_retries
from gpufleet.clouds.teardown import sweep
from gpufleet.model.cloud import RETAIN_TAG
from gpufleet.model.desired import Timeouts
from tests.rigs.cloud_user import OWNER


def test_a_volumes_name_keeps_all_that_is_known_of_it(rig, cloud, user):
    name = "a-" * 20 + "z"
    disk = user.disk(name, multi_attach=True, type="high_performance", tags={RETAIN_TAG: "true"})
    assert rig.connect().disks(rig.region, OWNER) == [disk] and len(rig.disks()[0].extra["name"]) <= 60
    assert (disk.name, disk.type, disk.multi_attach, disk.retained) == (name, "HIGH_PERFORMANCE", True, True)
    for tags, retained in (
        ({"team": "ml"}, True),
        ({RETAIN_TAG: "false"}, False),
        ({RETAIN_TAG: "true"}, True),
    ):
        cloud.retag_disk(disk.ref, tags, [])
        found = cloud.find_disk(rig.region, disk.ref.id)
        assert (found.name, found.multi_attach, found.retained) == (name, True, retained)


def test_a_sweep_spares_retained_volumes_and_the_users_own(rig, cloud, user):
    kept, theirs = user.disk("kept", tags={RETAIN_TAG: "true"}), rig.add_disk()
    user.launch(disks=(user.disk().ref,))
    cloud.retag_disk(cloud.find_disk(rig.region, theirs.id).ref, {RETAIN_TAG: "true"}, [])
    sweep(with_retries(cloud, rig.clock), rig.region, OWNER, Timeouts())
    assert [disk.id for disk in rig.disks()] == [kept.ref.id, theirs.id] and "name" not in theirs.extra


@pytest.mark.parametrize("change", [1, 2])
@pytest.mark.parametrize("fault", ["lose", "fail"])
def test_whichever_change_goes_wrong_a_new_process_ends_with_one_volume(rig, user, fault, change):
    rig.inject(fault, nth_change=change)
    with pytest.raises(OutcomeUnknown):
        user.disk()
    user.cloud = rig.connect()
    assert [user.disk().ref.id] == [disk.id for disk in rig.disks()]


def test_a_create_that_takes_effect_late_never_becomes_the_volume(rig, cloud, user):
    rig.inject("lose", "create_disk")
    with contextlib.suppress(OutcomeUnknown):
        user.disk()
    rig.hidden_volumes = set(rig.disk_by_id)
    disk = user.disk()
    rig.hidden_volumes = set()
    assert len(rig.disks()) == 2 and cloud.disks(rig.region, OWNER) == [disk] == [user.disk()]
    [draft] = cloud.aux_resources(rig.region, OWNER)
    cloud.delete_aux_resource(draft)
    assert [made.id for made in rig.disks()] == [disk.ref.id]


def test_a_draft_that_has_become_a_volume_is_not_deleted(rig, cloud, user):
    rig.inject("fail", "retag_disk")
    with contextlib.suppress(OutcomeUnknown):
        user.disk()
    [draft] = cloud.aux_resources(rig.region, OWNER)
    disk = user.disk()
    cloud.delete_aux_resource(draft)
    assert draft.ref == disk.ref and cloud.disks(rig.region, OWNER) == [disk]


def test_pods_share_a_volume_and_even_a_stopped_one_holds_it(rig, cloud, user):
    disk = user.disk()
    first, second = user.boot(2, disks=(disk.ref,))
    assert [(each.machine, each.device.folder) for each in user.attachments(disk)] == [
        (machine.ref, pod.extra["mounts"][disk.ref.id])
        for machine, pod in zip((first, second), rig.machines(), strict=True)
    ]
    cloud.terminate([first.ref])
    rig.stop(second.ref.id)
    with pytest.raises(InUse, match="from all pods"):
        cloud.delete_disk(disk.ref)
    cloud.terminate([second.ref])
    assert cloud.disks(rig.region, OWNER) == [disk]


def test_a_volume_id_is_text_and_is_found_only_in_its_region(rig, cloud):
    theirs = rig.add_disk()
    assert cloud.find_disk(rig.region, theirs.id).multi_attach
    assert cloud.find_disk(rig.regions[1], theirs.id) is None
    assert cloud.find_disk(rig.region, f"{theirs.id}?x=/1") is None
