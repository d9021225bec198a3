"""Mounts the owners' volumes under the shim's folder, and remembers them for the next boot."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from . import active, commands, disks, kernel, processes
from .commands import as_root
from .errors import Refusal
from .folder import Folder, Json, entry_name, load, locked, save

DEVICE_SECONDS = 30
_BUSY_SECONDS = 10


class _Volume:
    def __init__(self, folder: Folder, owner: str, name: str) -> None:
        self.folder, self.owner, self.name = folder, owner, name
        self.path = folder.volumes / entry_name(owner, name)
        self.record = self.path / "volume.json"
        self.point = self.path / "data"

    def given_folder(self) -> str | None:
        """Returns where the cloud itself has mounted it, as it does in a pod."""
        folder: str | None = (load(self.record) or {"device": {}})["device"].get("folder")
        return folder

    def mounted(self) -> kernel.Mount | None:
        return kernel.mount_at(Path(self.given_folder() or self.point))

    def refuse_if_used(self, action: str, only_writers: bool = False) -> None:
        for task in active.tasks(self.folder, is_locked=False):
            for bind in task.volumes(self.owner):
                if bind["volume"] == self.name and not (only_writers and bind["read_only"]):
                    job = (task.definition() or {}).get("job")
                    raise Refusal(f"cannot {action} volume {self.name}: job {job} is using it")


def reports(folder: Folder) -> list[Json]:
    found = []
    for record in filter(None, map(load, sorted(folder.volumes.glob("*/volume.json")))):
        mounted = _Volume(folder, record["owner"], record["volume"]).mounted()
        read_only = "ro" in mounted.options if mounted else record["read_only"]
        found.append(
            {
                "owner": record["owner"],
                "volume": record["volume"],
                "mounted": bool(mounted),
                "read_only": read_only,
            }
        )
    return found


def is_mounted(folder: Folder, owner: str, name: str) -> bool:
    return bool(_Volume(folder, owner, name).mounted())


def mount(folder: Folder, wanted: Json) -> None:
    """Mounts a volume as asked. It first formats a blank disk, if it may."""
    folder.require_settings()
    volume = _Volume(folder, wanted["owner"], wanted["volume"])
    if not commands.can_be_root():
        raise Refusal(f"mounting volume {volume.name} needs root or passwordless sudo")
    if wanted["device"].get("folder"):
        return _adopt(volume, wanted)
    device = _await_device(wanted)
    volume.path.mkdir(parents=True, exist_ok=True)
    with locked(volume.path):
        if wanted["may_format"] and not volume.mounted() and disks.is_blank(device):
            disks.make_filesystem(device)
        return _apply(volume, wanted, device)


def _adopt(volume: _Volume, wanted: Json) -> None:
    """Records a volume that the cloud has mounted, and opens it to every user while it is unused."""
    path = Path(wanted["device"]["folder"])
    if not kernel.mount_at(path):  # what a job wrote there would go with the pod
        raise Refusal(f"the cloud has not mounted volume {volume.name} at {path}")
    if wanted["read_only"]:
        raise Refusal(f"volume {volume.name} can't be made read-only on a node that is a container")
    with suppress(PermissionError):  # a network filesystem may have no modes
        if not os.listdir(path):
            path.chmod(0o777)
    volume.path.mkdir(parents=True, exist_ok=True)
    with locked(volume.path):
        save(volume.record, wanted)


def restore(folder: Folder, owner: str, name: str) -> str | None:
    """Mounts and grows a known volume as last asked, and returns its path. It never formats."""
    volume = _Volume(folder, owner, name)
    if given := volume.given_folder():
        return given if volume.mounted() else None
    wanted = load(volume.record)
    if wanted and not volume.mounted():
        _await_device(wanted)  # without the lock, which an unmount may want meanwhile
    with locked(volume.path) as held:
        wanted = load(volume.record)
        if not held or not wanted:
            return None
        try:
            _apply(volume, wanted, _await_device(wanted, 0))
        except Refusal:
            if not volume.mounted():  # or else a job can use it as it is
                raise
        return str(volume.point)


def unmount(folder: Folder, owner: str, name: str) -> None:
    folder.read_settings()
    volume = _Volume(folder, owner, name)
    with locked(volume.path) as held:
        if held:
            volume.refuse_if_used("unmount")
            _unmount(volume)
            volume.record.unlink(missing_ok=True)
            (volume.path / "lock").unlink()
            with suppress(OSError):
                volume.path.rmdir()


def unmount_until_boot(folder: Folder, owner: str, name: str) -> None:
    """Unmounts a volume and keeps its record, so that outputs on it can be read after the next start."""
    volume = _Volume(folder, owner, name)
    with locked(volume.path):
        _unmount(volume)


def _await_device(wanted: Json, seconds: float = DEVICE_SECONDS) -> str:
    processes.wait_until(lambda: disks.find(wanted["device"]), seconds)
    device = disks.find(wanted["device"])
    if device is None:
        names = " or ".join(filter(None, [wanted["device"]["serial"], *wanted["device"]["links"]]))
        names = names or f"one of exactly {wanted['device'].get('size_gb')} GB"
        raise Refusal(f"the disk of volume {wanted['volume']} ({names}) did not appear within {seconds:g} s")
    return device


def _apply(volume: _Volume, wanted: Json, disk: str) -> None:
    """Brings a volume's mount and record in line with `wanted`."""
    earlier = load(volume.record) or {}
    partitions = disks.partitions(disk)
    device = partitions[0] if len(partitions) == 1 else disk
    if wanted["device"].get("size_gb"):
        wanted = _with_filesystem(volume, wanted, device)
    mounted = volume.mounted()
    moved = mounted and not mounted.device.startswith("0:") and mounted.device != disks.number(device)
    if mounted and (moved or ("norecovery" in mounted.options and not wanted["read_only"])):
        volume.refuse_if_used("remount")
        _unmount(volume)
        mounted = None
    # Recorded first, so that no mount exists that an uninstall would not know of.
    record = {**wanted, "sectors": earlier.get("sectors")}
    if not mounted:
        options = _options(volume, device, wanted["read_only"])
        save(volume.record, record)
        _mount(volume, options, device)
    elif ("ro" in mounted.options) != wanted["read_only"]:
        if wanted["read_only"]:
            volume.refuse_if_used("write-protect", only_writers=True)
        _mount(volume, "remount,ro" if wanted["read_only"] else "remount,rw", device)
    if not wanted["read_only"]:
        record["sectors"] = _make_usable(volume, record, device)
    if record != load(volume.record):
        save(volume.record, record)


def _with_filesystem(volume: _Volume, wanted: Json, device: str) -> Json:
    """Adds the filesystem's UUID to a request, and checks it in a record.

    Disks can be resized while the host is off, so a recorded size may have become another volume's.
    """
    found = disks.signatures(device).get("UUID")
    if wanted.get("filesystem", found) != found:
        raise Refusal(
            f"{device} has the size that volume {volume.name} had, but another filesystem, so it was not "
            "mounted. If you resized the volume, set its `size` and run `pulumi up`"
        )
    return {**wanted, "filesystem": found}


def _options(volume: _Volume, device: str, read_only: bool) -> str:
    found = disks.signatures(device)
    if "TYPE" not in found:
        holds = "a partition table" if "PTTYPE" in found else "no filesystem"
        raise Refusal(
            f"volume {volume.name} ({device}) holds {holds}, and was left untouched: only a blank disk that "
            "gpufleet created is formatted. Put one filesystem on it yourself"
        )
    # Even a read-only mount replays the journal, which would wreck a filesystem that another host is writing.
    if read_only and found["TYPE"] in ("ext3", "ext4") and disks.has_open_journal(device):
        return "ro,norecovery"
    return "ro" if read_only else "rw"


def _mount(volume: _Volume, options: str, device: str) -> None:
    volume.point.mkdir(exist_ok=True)
    commands.run_or_refuse(
        as_root(["mount", "-o", options, device, str(volume.point)]), f"mount volume {volume.name}", 600
    )


def _make_usable(volume: _Volume, record: Json, device: str) -> int:
    """Opens an unused filesystem to every user, and fills the disk with it. Returns the disk's size."""
    sectors, mounted = disks.size(device), volume.mounted()
    if sectors != record["sectors"] and mounted:
        with suppress(PermissionError):
            if set(os.listdir(volume.point)) <= {"lost+found"}:
                commands.run_or_refuse(
                    as_root(["chmod", "777", str(volume.point)]), f"open volume {volume.name} to jobs"
                )
        if record["may_format"] or record["sectors"]:
            _grow(volume, device, mounted)
    return sectors


def _grow(volume: _Volume, device: str, mounted: kernel.Mount) -> None:
    try:
        disks.grow(device, mounted)
    except Refusal as refusal:
        # Some kernels and ext filesystems can grow only while unmounted.
        if not mounted.kind.startswith("ext"):
            raise
        try:
            volume.refuse_if_used("unmount")
        except Refusal as in_use:
            raise Refusal(f"{refusal}; and {in_use}") from refusal
        _unmount(volume)
        try:
            commands.run(as_root(["e2fsck", "-f", "-p", device]), 1800)
            disks.grow(device, mounted)
        finally:
            _mount(volume, "rw", device)


def _unmount(volume: _Volume) -> None:
    if volume.given_folder():
        return
    argv = as_root(["umount", str(volume.point)])
    if not processes.wait_until(lambda: not volume.mounted() or commands.run(argv, 600).ok, _BUSY_SECONDS):
        commands.run_or_refuse(argv, f"unmount volume {volume.name}", 600)
    # Removing the mount point frees the copies of the mount in other jobs' namespaces.
    with suppress(FileNotFoundError):
        volume.point.rmdir()
