"""The limits on all that a host runs, where that host is a container."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator

from . import kernel


def memory_mib() -> int | None:
    """Returns the lowest memory limit. Version 1 writes a huge number for none."""
    limits = (
        kernel.read(group / name)
        for group in _groups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(limit) >> 20 for limit in limits if limit.isdecimal()), default=None)


def cpus() -> int | None:
    """Returns the lowest quota of CPU time, in whole CPUs and at least one."""
    counts = []
    for group in _groups("cpu"):
        quota, _, period = kernel.read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = kernel.read(group / "cpu.cfs_quota_us"), kernel.read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            counts.append(max(1, int(quota) // int(period)))
    return min(counts, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """Yields the cgroups that hold every job.

    The top one does. The others that hold this login do so only without systemd, which puts jobs elsewhere.
    """
    has_systemd = os.path.isdir("/run/systemd/system")
    for mount in kernel.mounts():
        if mount.kind == "cgroup2" or (mount.kind == "cgroup" and controller in mount.options):
            group = Path(mount.path)
            yield group
            own = _own_group("" if mount.kind == "cgroup2" else controller)
            if not has_systemd and kernel.is_within(own, mount.root):
                for name in Path(own).relative_to(mount.root).parts:
                    group /= name
                    yield group


def _own_group(controller: str) -> str:
    """Returns the path of this process's cgroup. Version 2 has the controller ""."""
    rows = (line.split(":", 2) for line in kernel.read("/proc/self/cgroup").splitlines())
    return next((path for _, controllers, path in rows if controller in controllers.split(",")), "/")
