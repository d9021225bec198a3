"""Switches an idle cloud node off, where that loses nothing. The daemon starts this when it may be due."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from . import (
    archive_format,
    commands,
    drain,
    holds,
    identity,
    idle,
    logins,
    logs,
    outbox,
    outside,
    processes,
    queues,
    rules,
    sender,
    startup,
    volumes,
)
from .errors import Refusal
from .folder import Folder, Json, load, save
from .tasks import ACTIVE, Task

_SHUTDOWN_SECONDS = 600
_RETRY_SECONDS = 60


def switch_off(folder: Folder) -> None:
    """Switches the node off if it is due. If that fails, it notes why, and takes work again."""
    try:
        _forget_last_time(folder)
        if not _is_due(folder):
            return
        sender.send_pending(folder)
        with holds.exclude(folder):
            if _is_due(folder):  # a deploy may have sent it work, or taken its permission away
                _go(folder, load(folder.node_settings))
    except Refusal as refusal:
        logs.note(folder.log, f"cannot switch off: {refusal}")
        save(folder.power_off, {"error": str(refusal), "failed_at": time.time()})
        time.sleep(_RETRY_SECONDS)  # the daemon starts no other meanwhile


def _forget_last_time(folder: Folder) -> None:
    """Removes the marks that the node made when it last went off."""
    last = load(folder.power_off) or {}
    if last.get("process"):
        settings = load(folder.node_settings)
        if settings["machine"]["backend"] == "azure":
            identity.remove_switched_off_tag(settings)
        save(folder.power_off, {"at": last["at"]})


def _is_due(folder: Folder) -> bool:
    """Returns whether the node has been idle for long enough, and notes since when for the daemon."""
    arrays = queues.read_all(folder)
    reports = [report for report in map(Task.report, Task.all(folder)) if report]
    # With no task active, an entry that is blocked stays so until a deploy, as all do on a drained host.
    is_ready = any(array["entries"] and not array["blocked"] for array in queues.reports(arrays, reports))
    is_active = any(report["state"] in ACTIVE for report in reports)
    if is_active or (is_ready and not drain.find(folder)) or outside.exist(folder):
        folder.last_busy.touch()
        return False
    since, permission = idle.since(folder, reports), idle.permission_of(folder)
    os.utime(folder.last_busy, (since, since))
    if not permission or logins.exist() or startup.is_running(folder):
        return False
    return time.time() >= rules.power_off_time(
        permission, since, processes.boot_time(), holds.is_watched(folder), holds.last_end(folder)
    )


def _go(folder: Folder, settings: Json) -> None:
    obstacle = _note_if_archived(folder, settings) if settings["bucket"] else "it has no bucket"
    if not rules.may_power_off(settings["power_off"], is_archived=not obstacle):
        raise Refusal(f"its runs could not be read afterwards, and are not all in the archive: {obstacle}")
    if obstacle and settings["bucket"]:
        _write_note(folder, settings, {})  # in place of any from an earlier time
    save(folder.power_off, {"process": processes.own_identity(), "at": time.time()})
    logs.note(folder.log, "idle, and switching off")
    for mount in volumes.reports(folder):
        with suppress(Refusal):  # the shutdown unmounts what is still in use
            volumes.unmount_until_boot(folder, mount["owner"], mount["volume"])
    try:
        if settings["power_off"]["method"] == "deallocate":
            identity.deallocate(settings)
        else:
            commands.run_or_refuse(commands.as_root(["poweroff"]), "power off")
        time.sleep(_SHUTDOWN_SECONDS)
        raise Refusal(f"it was still on {_SHUTDOWN_SECONDS} s after it had asked to go off")
    except Refusal:
        if not obstacle:  # it may get more runs now
            _write_note(folder, settings, {})
        raise


def _note_if_archived(folder: Folder, settings: Json) -> str:
    """Notes in the bucket that the node goes off with all of its runs there, or returns why it can't."""
    if not outbox.all_sent(folder):
        return outbox.error_of(folder) or "one was lost in a reboot"
    return _write_note(folder, settings, {"at": time.time()})


def _write_note(folder: Folder, settings: Json, note: Json) -> str:
    """Writes the node's note in the bucket, or returns why it can't."""
    path = f"{settings['owner']}/{archive_format.power_off_note(archive_format.node_uid(settings))}"
    try:
        sender.send_document(folder, path, note)
    except Refusal as refusal:
        return str(refusal)
    return ""
