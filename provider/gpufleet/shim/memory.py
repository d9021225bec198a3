"""A process job's memory limit: a systemd scope, or else a cgroup of our own."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from . import commands, kernel


def scope_command(service: str, name: str, mib: int) -> list[str]:
    """Returns what to put before a command to run it in a scope. It is empty where systemd gives none."""
    if service == "detached":
        return []
    scope = ["systemd-run", *(["--user"] if service == "user" else []), "--scope", "--quiet", "--collect"]
    scope += [f"--property=MemoryMax={mib}M", "--property=MemorySwapMax=0", "--property=TasksMax=infinity"]
    trial = [*scope, "true"]
    works = commands.run(commands.as_root(trial) if service == "sudo" else trial).ok
    return [*scope, f"--unit={name}-{os.urandom(3).hex()}", "--"] if works else []


def make_cgroup(name: str, mib: int) -> str | None:
    """Makes a cgroup with this limit and returns its path, or None where this user may not."""
    for parent, limit, swap in _parents():
        group = parent / name
        with suppress(OSError):
            group.mkdir(0o755, exist_ok=True)
            if not (group / limit).exists():
                group.rmdir()
                continue
            (group / limit).write_text(str(mib << 20))
            with suppress(OSError):
                (group / swap).write_text("0")
            return str(group)
    return None


def _parents() -> list[tuple[Path, str, str]]:
    found = []
    for mount in kernel.mounts():
        if mount.kind == "cgroup" and "memory" in mount.options:
            # Under our own, so that any limit on the shim still holds.
            own = re.search(r"^\d+:[^:]*memory[^:]*:(.*)", kernel.read("/proc/self/cgroup"), re.MULTILINE)
            parent = Path(mount.path, os.path.relpath(own[1], mount.root) if own else "")
            found.append((parent, "memory.limit_in_bytes", "memory.swappiness"))
        elif mount.kind == "cgroup2" and "memory" in kernel.read(f"{mount.path}/cgroup.subtree_control"):
            # At the top, since a version 2 cgroup that holds processes cannot limit its children.
            found.append((Path(mount.path), "memory.max", "memory.swap.max"))
    return found


def was_exceeded(group: str) -> bool:
    events = kernel.read(f"{group}/memory.events") or kernel.read(f"{group}/memory.oom_control")
    return bool(re.search(r"^oom_kill [1-9]", events, re.MULTILINE))
