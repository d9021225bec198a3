"""The edits and drops of volumes that are refused, and those that pass."""

from dataclasses import replace

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Disk, Ref
from gpufleet.model.desired import Volume
from gpufleet.planning.volumes.discovery import tagged_disk
from gpufleet.planning.volumes.protection import lost_disks, missing_retain_tag, volume_errors
from gpufleet.spec.unknown import UNKNOWN

DATA = Volume("data", "aws", "east", size_gb=20)
DISK = Disk(Ref("aws", "east", "east-a", "vol-1"), 20, "gp3", "owner", "data")
THEIRS = Disk(Ref("aws", "east", "east-a", "vol-2"), 20, "gp3")
REGISTERED = Volume("data", "aws", "east", volume_id="vol-2")


def errors(wanted, before=DATA, disk=DISK, known=None):
    """Returns the key that each error names."""
    disks, seen = ({"data": item} if item else {} for item in (disk, known))
    return [error.split(":")[0] for error in volume_errors(wanted, [before], disks, seen)]


@pytest.mark.parametrize(
    ("key", "edit"),
    [
        ("size", {"size_gb": 19}),
        ("backend", {"backend": "gcp"}),
        ("region", {"region": "west"}),
        ("availability_zone", {"zone": "east-b"}),
        ("type", {"type": "io2"}),
        ("iops", {"iops": 9000}),
        ("multi_attach", {"multi_attach": True}),
        ("encrypted", {"encrypted": False}),
        ("volume_id", {"volume_id": "vol-2"}),
    ],
)
def test_an_edit_that_would_cost_the_disk_is_refused_once_there_is_one(key, edit):
    assert errors([replace(DATA, **edit)]) == [f"volumes.data.{key}"]
    assert errors([replace(DATA, **edit)], disk=THEIRS if key == "volume_id" else None) == []


@pytest.mark.parametrize(
    "edit",
    [
        {"size_gb": 21},
        {"zone": "east-a"},
        {"type": "GP3"},
        {"retain": True, "force_detach": True, "tags": {"a": "b"}},
        {"backend": UNKNOWN, "region": UNKNOWN, "volume_id": UNKNOWN, "size_gb": None},
    ],
)
def test_other_edits_pass(edit):
    assert errors([replace(DATA, **edit)], known=DISK) == []


def test_dropping_takes_a_retain_that_is_in_force():
    assert errors([]) == errors([replace(DATA, name="new")]) == ["volumes.data"]
    assert errors([], replace(DATA, retain=True)) == ["volumes.data"]
    assert errors([], replace(DATA, retain=True), replace(DISK, retained=True)) == []
    assert errors([], replace(DATA, retain=False)) == []
    assert errors([], disk=None) == errors([], REGISTERED, THEIRS) == []


def test_a_registered_disk_must_exist_and_stay_the_same():
    assert errors([REGISTERED], REGISTERED, None) == ["volumes.data.volume_id"]
    other = replace(REGISTERED, volume_id="vol-3")
    assert errors([other], REGISTERED, THEIRS, THEIRS) == ["volumes.data.volume_id"]
    assert errors([replace(REGISTERED, region=UNKNOWN)], REGISTERED, None) == []


def test_a_lost_disk_can_give_way_only_to_a_registered_one():
    assert lost_disks([DATA], [DATA], {}, {"data": DISK}) == {"data": DISK}
    assert lost_disks([REGISTERED], [DATA], {"data": THEIRS}, {"data": DISK}) == {}
    assert errors([REGISTERED], disk=None, known=DISK) == ["volumes.data.volume_id"]
    assert errors([REGISTERED], disk=THEIRS, known=DISK) == []


def test_one_disk_cannot_have_two_names():
    twin = replace(REGISTERED, name="twin", volume_id="vol-1")
    (error,) = volume_errors([twin], [replace(DATA, retain=False)], {"data": DISK, "twin": DISK}, {})
    assert "volumes.twin and volumes.data are both vol-1" in error


def test_two_disks_with_one_volumes_tags_are_not_chosen_between():
    assert tagged_disk("data", [THEIRS, DISK]) == DISK
    with pytest.raises(GpufleetError, match="vol-1 and vol-2 each carry its tags"):
        tagged_disk("data", [DISK, replace(THEIRS, name="data")])


def test_only_a_disk_of_ours_is_tagged_to_be_retained():
    assert missing_retain_tag([replace(DATA, retain=True)], {"data": DISK}) == [DISK]
    assert missing_retain_tag([DATA], {"data": DISK}) == []
    assert missing_retain_tag([replace(REGISTERED, retain=True)], {"data": THEIRS}) == []
