"""The host's report. Making it changes nothing."""

from __future__ import annotations

import time

from . import (
    archives,
    claim_notes,
    claims,
    drain,
    facts,
    health,
    idle,
    inventory,
    logins,
    outbox,
    outside,
    processes,
    queues,
    service,
    startup,
    usage,
    volumes,
)
from .folder import Folder, Json, load
from .tasks import ACTIVE, Task


def observe(folder: Folder, found: inventory.Inventory | None = None) -> Json:
    """Returns the host's report. `found` saves listing the GPUs again."""
    settings = folder.read_settings() or {}
    starting_up = startup.report(folder)
    is_starting_up = bool(starting_up and starting_up["state"] == "running")
    if is_starting_up:  # a vendor tool would keep a script from replacing the driver
        found, history = inventory.last_seen(folder), load(folder.health) or []
    else:
        found = found or inventory.take(folder)
        history = health.history_with_check(folder, found, settings.get("service") == "sudo")
    can_ask = not is_starting_up and not found.error
    outsiders = (can_ask and outside.find(folder, found.gpus, spare_ended=True)) or []
    owners = [holder.partition("/")[0] for holder in settings.get("holders", [])]
    # Read before and after the tasks, or one that starts or ends meanwhile would pass for another shim's.
    claimed = claims.claimed(found.gpus, owners)
    starting = processes.open_files(load(folder.dispatcher))  # it claims GPUs before it makes their task
    arrays = queues.read_all(folder)
    reports = [report for report in map(Task.report, Task.all(folder)) if report]
    claimed &= claims.claimed(found.gpus, owners)
    own = {gpu for report in reports if report["state"] in ACTIVE for gpu in report["share"]["gpus"]}
    own |= {gpu["index"] for gpu in found.gpus if gpu.get("slice_of") in own}
    foreign = {claim for claim in claimed if claim.socket not in starting and claim.gpu not in own}
    power_off, idle_since = load(folder.power_off) or {}, idle.since(folder, reports)
    is_busy = any(report["state"] in ACTIVE for report in reports)
    return {
        "facts": facts.gather(folder, found.gpus),
        "now": time.time(),
        "shim_version": folder.installed_version() if settings else None,
        "shim_running": service.is_running(folder),
        "service_outdated": service.is_outdated(settings),
        "holders": settings.get("holders", []),
        "shim_id": facts.shim_id(folder),
        "tasks": reports,
        "queued": list(queues.reports(arrays, reports)),
        "uploads": archives.stored(folder),
        "foreign_gpus": sorted({claim.gpu for claim in foreign}),
        "foreign_jobs": claim_notes.foreign_jobs(foreign),
        "outside_processes": outsiders,
        "usage": usage.reports(folder, reports),
        "mounts": volumes.reports(folder),
        "idle_seconds": 0.0 if is_busy or (is_starting_up and not reports) else time.time() - idle_since,
        "has_login": not is_busy and (bool(outsiders) or logins.exist()),
        "powered_off_at": power_off.get("at"),
        "booted_at": processes.boot_time(),
        "power_off_error": power_off.get("error", "") if power_off.get("failed_at", 0) > idle_since else "",
        "settings": load(folder.node_settings),
        "archive_error": outbox.error_of(folder),
        "health": history[-1] if history else {},
        "health_history": history,
        "startup": starting_up,
        "drain": drain.find(folder),
    }
