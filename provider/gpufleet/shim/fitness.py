"""Tells which GPUs may get no new job, just before one starts."""

from __future__ import annotations

from contextlib import suppress

from . import health, inventory, outside, startup
from .folder import Folder


def closed_gpus(folder: Folder, spare_ended: bool = False) -> set[int]:
    """Returns the GPUs that have failed or that outside processes hold, or all if the host has failed.

    It asks the vendor's tool afresh. If that is slow to answer, the last health check stands. A GPU that a
    task holds is not judged for outside processes. `spare_ended` is as for `outside.find`.
    """
    if startup.is_running(folder):  # a vendor tool would keep a script from replacing the driver
        return set()
    taken = taken_gpus(folder, spare_ended)
    if taken is not None:
        with suppress(OSError):  # a full disk must not hold up a start
            health.check(folder)
    if health.has_failed(folder):
        return {gpu["index"] for gpu in inventory.last_seen(folder).gpus}
    return health.failed_gpus(folder) | (taken or set())


def taken_gpus(folder: Folder, spare_ended: bool = False) -> set[int] | None:
    """Returns the GPUs that outside processes hold, or None if the vendor's tool doesn't answer."""
    found = outside.find(folder, inventory.last_seen(folder).gpus, spare_ended)
    return None if found is None else {each["gpu"] for each in found}
