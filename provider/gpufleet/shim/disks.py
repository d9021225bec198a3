"""Block devices: finding one, checking whether it is blank, formatting and growing it."""

from __future__ import annotations

import os
from pathlib import Path

from . import commands, kernel
from .commands import as_root
from .errors import Refusal
from .folder import Json

_NOTHING_FOUND = 2  # blkid's status, also when it could not read


def find(device: Json) -> str | None:
    """Returns a disk's path, found by link, serial or size. Kernel names change from one boot to the next."""
    if device.get("size_gb"):
        root = kernel.mount_at(Path("/"))
        name = only_disk_of_size(Path("/sys/block"), device["size_gb"], root.device if root else "")
        return f"/dev/{name}" if name and Path("/dev", name).is_block_device() else None
    for link in device["links"]:
        path = Path(os.path.normpath(os.path.join("/dev/disk", link)))
        if not kernel.is_within(path, "/dev/disk"):
            raise Refusal(f"{link} is not a link under /dev/disk/")
        if path.is_block_device():
            return str(path.resolve())
    serial = (device["serial"] or "").replace("-", "")
    for disk in sorted(Path("/sys/block").glob("*")) if serial else []:
        serials = (kernel.read(disk / name).replace("-", "") for name in ("serial", "device/serial"))
        if serial in serials and Path("/dev", disk.name).is_block_device():
            return f"/dev/{disk.name}"
    return None


def only_disk_of_size(block: Path, size_gb: int, root: str) -> str | None:
    """Returns the name of the one disk in /sys/block that has exactly this size, and is not the system's.

    `root` is the number of the device that is mounted at /. It refuses wherever it would have to guess.
    """

    def parts(disk: Path) -> list[Path]:
        return [disk, *(marker.parent for marker in disk.glob("*/partition"))]

    disks = sorted(block.glob("*"))
    others = [disk for disk in disks if root not in (kernel.read(part / "dev") for part in parts(disk))]
    if others == disks:
        raise Refusal(f"cannot tell which disk has the system, so none is taken for a volume of {size_gb} GB")
    names = [
        disk.name
        for disk in others
        if int(kernel.read(disk / "size") or 0) * 512 in (size_gb << 30, size_gb * 10**9)
        and (disk / "device").exists()  # a loop device or a logical volume has none
        and not any(any(part.glob("holders/*")) for part in parts(disk))  # LVM or RAID may have the system
    ]
    if len(names) > 1:
        raise Refusal(
            f"the disks {' and '.join(names)} have {size_gb} GB each, and this cloud's volumes can be told "
            "apart only by size. Detach the one that is not gpufleet's, or give it another size"
        )
    return names[0] if names else None


def number(device: str) -> str:
    """Returns a device's number, as MAJOR:MINOR."""
    identity = os.stat(device).st_rdev
    return f"{os.major(identity)}:{os.minor(identity)}"


def _in_sys(device: str) -> Path:
    return Path("/sys/dev/block", number(device))


def partitions(device: str) -> list[str]:
    return sorted(f"/dev/{marker.parent.name}" for marker in _in_sys(device).glob("*/partition"))


def size(device: str) -> int:
    """Returns a disk's size in sectors. It rescans first, since only then does a SCSI disk show growth."""
    rescan = _in_sys(device) / "device/rescan"
    if rescan.exists():
        commands.run(as_root(["tee", str(rescan)]), stdin=b"1")
    return int(kernel.read(_in_sys(device) / "size") or 0)


def signatures(device: str) -> dict[str, str]:
    """Returns what blkid finds, such as TYPE or PTTYPE."""
    probe = commands.run(as_root(["blkid", "-p", "-o", "export", device]))
    if not probe.ok and (probe.status != _NOTHING_FOUND or probe.errors.strip()):
        raise Refusal(f"cannot tell what {device} holds, so it was left alone: {probe.error_text}")
    return dict(line.split("=", 1) for line in probe.text.splitlines() if "=" in line)


def _head(device: str, count: int) -> bytes:
    return commands.run_or_refuse(as_root(["head", "-c", str(count), device]), f"read {device}").output


def _has_spare_superblock(device: str) -> bool:
    """Returns whether the disk has ext4's first backup superblock.

    An ext4 whose start was overwritten shows no signature, yet e2fsck can bring it back from this copy.
    """
    block_size, second_group = 4096, 32768
    read = ["dd", f"if={device}", f"bs={block_size}", f"skip={second_group}", "count=1"]
    if size(device) * 512 <= block_size * second_group:
        return False
    block = commands.run_or_refuse(as_root(read), f"read {device}").output
    magic, group_number = block[0x38:0x3A], block[0x5A:0x5C]
    return (magic, group_number) == (b"\x53\xef", b"\x01\x00")


def is_blank(device: str) -> bool:
    """Returns whether every check succeeds and finds nothing.

    Zeros are not required, since a new encrypted disk reads as noise.
    """
    if (
        signatures(device).keys() - {"DEVNAME"}
        or partitions(device)
        or any(_in_sys(device).glob("holders/*"))
        or _has_spare_superblock(device)
    ):
        return False
    second_opinion = commands.run_or_refuse(
        as_root(["wipefs", "--no-act", device]), f"tell what {device} holds"
    )
    return not second_opinion.text.strip() and len(_head(device, 1 << 20)) == 1 << 20


def make_filesystem(device: str) -> None:
    commands.run_or_refuse(
        as_root(["mkfs.ext4", "-q", "-m", "0", "-E", "nodiscard", device]), f"format {device}", 1800
    )


def has_open_journal(device: str) -> bool:
    """Returns whether an ext filesystem is mounted for writing elsewhere, or was not unmounted."""
    incompatible_features, needs_recovery = 1024 + 0x60, 4
    return bool(_head(device, 2048)[incompatible_features] & needs_recovery)


def grow(device: str, mount: kernel.Mount) -> None:
    tools = {"ext3": ["resize2fs", device], "ext4": ["resize2fs", device], "xfs": ["xfs_growfs", mount.path]}
    if mount.kind in tools:
        commands.run_or_refuse(as_root(tools[mount.kind]), f"grow the filesystem on {device}", 1800)
