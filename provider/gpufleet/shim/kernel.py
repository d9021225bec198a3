"""What /proc and /sys say about the machine."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    device: str  # MAJOR:MINOR
    root: str
    path: str
    kind: str
    options: list[str]


def read(path: str | Path) -> str:
    """Returns a file's text, which is empty for one that is missing or has just gone."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id")


def memory_mib() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def disk_gb(path: Path) -> int:
    """Returns the size of the disk that has a path, or that would have it once it is made."""
    disk = os.statvfs(nearest_existing(path))
    return round(disk.f_blocks * disk.f_frsize / (1 << 30))


def mounts() -> list[Mount]:
    found = []
    for line in read("/proc/self/mountinfo").split("\n"):
        fields = line.split(" ")
        root, path = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), text) for text in fields[3:5])
        found.append(Mount(fields[2], root, path, fields[-3], f"{fields[5]},{fields[-1]}".split(",")))
    return found


def mount_at(path: Path) -> Mount | None:
    return next((mount for mount in reversed(mounts()) if mount.path == str(path)), None)


def is_within(path: str | Path, folder: str | Path) -> bool:
    return f"{path}/".startswith(str(folder).rstrip("/") + "/")


def pci_devices(vendor: str) -> list[Path]:
    devices = sorted(Path("/sys/bus/pci/devices").glob("*"))
    return [device for device in devices if read(device / "vendor") == vendor]
