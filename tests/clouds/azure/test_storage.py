import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpufleet.clouds.azure.adapter import connect
from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.retry import with_retries
from gpufleet.clouds.teardown import sweep
from gpufleet.model.cloud import RETAIN_TAG, AuxResource, Ref
from gpufleet.model.desired import Timeouts


def test_attachments_from_separate_connections_get_separate_luns(scene, rig):
    (machine,) = scene.launch()
    disks = [scene.disk(name) for name in "abc"]
    with ThreadPoolExecutor() as pool:
        made = pool.map(lambda disk: connect(rig.account()).attach(disk.ref, machine.ref, False), disks)
    assert sorted(attachment.name for attachment in made) == ["lun0", "lun1", "lun2"]


def test_a_shared_disk_has_its_own_lun_on_each_vm_and_a_limit(scene, rig):
    machines = scene.launch(4)
    shared = scene.disk("shared", multi_attach=True)
    scene.cloud.attach(scene.disk().ref, machines[0].ref, False)
    for machine in machines[:3]:
        scene.cloud.attach(shared.ref, machine.ref, False)
    attachments = scene.cloud.find_disk(rig.region, shared.ref.id).attachments
    assert [attachment.name for attachment in attachments] == ["lun1", "lun0", "lun0"]
    assert "/dev/disk/azure/scsi1/lun1" in attachments[0].device.links
    with pytest.raises(InUse):
        scene.cloud.attach(shared.ref, machines[3].ref, False)


def test_a_disk_marked_to_go_with_its_vm_is_spared(scene, rig):
    (machine,), disk = scene.launch(), scene.disk()
    scene.cloud.attach(disk.ref, machine.ref, False)
    rig.machines()[0].extra["data_disks"][disk.ref.id]["deleteOption"] = "Delete"
    scene.cloud.terminate([machine.ref])
    assert (rig.machines(), [d.id for d in rig.disks()]) == ([], [disk.ref.id])


def test_types(scene, rig):
    assert scene.disk("fast", iops=8000).type == "PremiumV2_LRS"
    redundant = scene.disk("wide", type="premium_zrs")
    assert (redundant.type, redundant.ref.zone) == ("Premium_ZRS", rig.zones[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "gp3"}, "volumes.data.type is 'gp3'"),
        ({"type": "Premium_LRS", "iops": 5000}, "Use type PremiumV2_LRS"),
        ({"type": "Standard_LRS", "multi_attach": True}, "cannot be shared"),
    ],
)
def test_bad_volumes_change_nothing(scene, rig, settings, message):
    with pytest.raises(CloudError, match=message):
        scene.disk(**settings)
    assert rig.changes() == []


def test_a_users_disk_is_found_by_name_or_by_id_in_any_case(scene, rig):
    disk = rig.add_disk()
    for written in (disk.id.upper(), disk.id.rsplit("/", 1)[-1]):
        assert scene.cloud.find_disk(rig.region, written).ref.id == disk.id
    assert scene.cloud.find_disk(rig.regions[1], disk.id) is None
    twin = replace(disk, id=disk.id.replace("/research/", "/other/"))
    rig.disk_by_id[twin.id] = twin
    with pytest.raises(CloudError, match="names several Azure disks"):
        scene.cloud.find_disk(rig.region, disk.id.rsplit("/", 1)[-1])


def test_copies_that_carry_our_tags_are_not_ours(scene, rig):
    scene.launch()
    volume = scene.disk()
    rig.add_disk(tags=rig.disks()[0].tags)
    copy = rig.add_disk(tags=rig.helpers_of("os-disk")[0].tags)
    assert scene.cloud.disks(rig.region, scene.owner) == [volume]
    assert copy.id not in [
        aux_resource.ref.id for aux_resource in scene.cloud.aux_resources(rig.region, scene.owner)
    ]


@pytest.mark.parametrize("index_lags", [False, True])
def test_a_sweep_spares_a_retained_volume_and_its_group(scene, rig, index_lags):
    rig.index_lags = index_lags
    scene.cloud.terminate([scene.launch()[0].ref])
    disk = scene.disk(tags={RETAIN_TAG: "true"})
    scene.reconnect(networks=None)
    scene.sweep()
    (group,) = rig.helpers()
    with pytest.raises(InUse):
        scene.cloud.delete_aux_resource(
            AuxResource(Ref("azure", rig.region, "", group.id), scene.owner, group.kind)
        )
    scene.cloud.delete_disk(disk.ref)
    scene.sweep()
    assert rig.everything() == []


def test_what_outlives_its_vm_is_an_auxiliary_resource(scene, rig):
    rig.strand_parts_seconds = 180
    scene.cloud.terminate([scene.launch()[0].ref])
    assert rig.machines() == []
    with pytest.raises(InUse, match="NicReservedForAnotherVm"):
        scene.sweep()
    rig.helpers_of("interface")[0].extra["reserved_until"] = 0
    scene.sweep()
    assert rig.everything() == []


def test_a_snapshot_that_the_role_cannot_see_outlives_a_sweep(scene, rig):
    rig.role.remove("microsoft.compute/snapshots/read")
    scene.cloud.terminate([scene.launch()[0].ref])
    scene.cloud.delete_disk(scene.disk().ref)
    for group in rig.helpers_of("resource-group"):
        rig.add_helper("snapshot", f"{group.id}/providers/Microsoft.Compute/snapshots/s", rig.region, "", {})
    scene.sweep()
    assert scene.kinds() == ["resource-group"] * 2 + ["snapshot"] * 2


def test_the_group_of_volumes_stays_even_when_it_looks_empty(scene, rig):
    scene.cloud.terminate([scene.launch()[0].ref])
    scene.cloud.delete_disk(scene.disk().ref)
    scene.sweep()
    assert [group.id.rsplit("-", 1)[-1] for group in rig.helpers()] == ["volumes"]


def test_a_group_in_which_the_user_put_something_stays(scene, rig):
    rig.role = None
    scene.cloud.terminate([scene.launch()[0].ref])
    (group,) = rig.helpers_of("resource-group")
    rig.add_helper(
        "bucket", f"{group.id}/providers/Microsoft.Storage/storageAccounts/logs", rig.region, "", {}
    )
    scene.sweep()
    assert scene.kinds() == ["bucket", "resource-group"]


@pytest.mark.slow
def test_destroy_with_no_network_leaves_only_the_retained_volume(scene, rig):
    machine, _ = scene.cloud.launch(scene.cluster())
    kept = scene.disk("kept", tags={RETAIN_TAG: "true"})
    for disk in (kept, scene.disk()):
        scene.cloud.attach(disk.ref, machine.ref, False)
    rig.terminate_polls = 2
    clock = SimpleNamespace(now=time.time, sleep=lambda _: None)
    sweep(with_retries(scene.reconnect(networks=None), clock), rig.region, scene.owner, Timeouts())
    assert [thing.id for thing in rig.everything()] == [kept.ref.id, kept.ref.id.split("/providers/")[0]]
