"""Finding a volume's disk by its size, in a made-up /sys/block."""

from types import SimpleNamespace

import pytest

from gpufleet.shim import disks, volumes
from gpufleet.shim.disks import only_disk_of_size
from gpufleet.shim.errors import Refusal

ROOT = "252:1"


def add(block, name, number, size=100 << 30, partition=None, virtual=False, held=False):
    disk = part = block / name
    (disk / "holders" if virtual else disk / "device").mkdir(parents=True)
    (disk / "dev").write_text(f"{number}\n")
    (disk / "size").write_text(f"{size // 512}\n")
    if partition:
        (part := disk / f"{name}1").mkdir()
        (part / "partition").write_text("1\n")
        (part / "dev").write_text(f"{partition}\n")
    if held:
        (part / "holders/dm-0").mkdir(parents=True)


@pytest.mark.parametrize(("system", "volume"), [("vda", "vdb"), ("vdb", "vda")])
@pytest.mark.parametrize("size", [100 << 30, 100 * 10**9])
def test_the_system_disk_is_never_taken_even_if_it_has_that_size(tmp_path, system, volume, size):
    add(tmp_path, system, "252:0", partition=ROOT)
    add(tmp_path, "vdc", "252:32", size=101 << 30)
    add(tmp_path, "loop0", "7:0", virtual=True)
    assert only_disk_of_size(tmp_path, 100, ROOT) is None
    add(tmp_path, volume, "252:16", size=size, partition="252:17")
    assert only_disk_of_size(tmp_path, 100, ROOT) == volume


def test_the_disk_under_a_systems_logical_volume_is_never_taken(tmp_path):
    add(tmp_path, "vda", "252:0", partition="252:1", held=True)
    add(tmp_path, "dm-0", "253:0", virtual=True)
    assert only_disk_of_size(tmp_path, 100, "253:0") is None


def test_no_disk_is_taken_where_the_systems_is_unknown(tmp_path):
    add(tmp_path, "vda", "252:0", partition=ROOT)
    with pytest.raises(Refusal, match="which disk has the system"):
        only_disk_of_size(tmp_path, 100, "0:31")


def test_neither_of_two_disks_of_one_size_is_taken(tmp_path):
    add(tmp_path, "vda", "252:0", partition=ROOT)
    add(tmp_path, "vdb", "252:16")
    add(tmp_path, "vdc", "252:32")
    with pytest.raises(Refusal, match="vdb and vdc have 100 GB each"):
        only_disk_of_size(tmp_path, 100, ROOT)


def test_after_a_boot_a_disk_that_has_grown_to_a_volumes_size_is_not_mounted_in_its_place(
    tmp_path, monkeypatch
):
    found, mounts = {"TYPE": "ext4", "UUID": "first"}, []
    monkeypatch.setattr(volumes.commands, "can_be_root", lambda: True)
    monkeypatch.setattr(volumes, "_mount", lambda *what: mounts.append(what))
    for name, answer in {"find": "a disk", "partitions": [], "signatures": found, "size": 1}.items():
        monkeypatch.setattr(disks, name, lambda _, answer=answer: answer)
    folder = SimpleNamespace(volumes=tmp_path, require_settings=dict)
    wanted = {"owner": "o", "volume": "v", "device": {"size_gb": 50}, "may_format": False, "read_only": False}
    volumes.mount(folder, wanted)
    assert volumes.restore(folder, "o", "v") and len(mounts) == 2
    found["UUID"] = "second"
    with pytest.raises(Refusal, match="another filesystem"):
        volumes.restore(folder, "o", "v")
    assert len(mounts) == 2


def test_a_disk_that_never_appears_is_named_by_its_size(monkeypatch):
    monkeypatch.setattr(disks, "only_disk_of_size", lambda *_: None)
    wanted = {"volume": "data", "device": {"serial": None, "links": [], "size_gb": 100}}
    with pytest.raises(Refusal, match=r"volume data \(one of exactly 100 GB\) did not appear"):
        volumes._await_device(wanted, 0)
