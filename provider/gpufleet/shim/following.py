"""Follows many tasks in one call: their logs, or their reports."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import BinaryIO

from . import drain, frames, logs, queue_file, queues
from .folder import Folder, Json, entry_name
from .tasks import ACTIVE, Task

_QUIET_SECONDS = 10  # each frame costs a reader of many hosts time, but it should not have to ping


def _task_names(folder: Folder) -> set[str]:
    with suppress(FileNotFoundError):
        return set(os.listdir(folder.tasks))
    return set()


def send_logs(folder: Folder, request: Json, out: BinaryIO) -> None:
    """Writes the logs of the tasks `ids` in order, and with `follow` goes on until all of them have ended.

    A frame has a task's `id`, some of its log, and the `position` after that. A log goes on from its entry in
    `positions`; if that is gone, the frame has `gap`. A task's last frame has `ended`, and one that has not
    started has none. A frame with no id ends each pass over the tasks.
    """
    follow, positions, tail = request["follow"], request["positions"], request["tail"]
    unstarted = {entry_name(request["owner"], task_id): task_id for task_id in request["ids"]}
    readers: dict[str, tuple[Task, logs.Reader]] = {}

    def send(task_id: str) -> None:
        task, reader = readers[task_id]
        # Asked first, so that the last lines are not missed.
        goes_on = follow and (task.report() or {}).get("state") in ACTIVE
        for chunk in reader.chunks():
            frames.write(out, {"id": task_id, "position": reader.position()}, chunk)
        if not goes_on:
            frames.write(out, {"id": task_id, "ended": True})
            reader.close()
            del readers[task_id]

    began = time.monotonic()
    while True:
        for task_id in list(readers):
            send(task_id)
        names = _task_names(folder) if unstarted else set()
        for task in (Task(folder, name) for name in list(unstarted) if name in names):
            if task.spec_file.exists():
                task_id = unstarted.pop(task.path.name)
                reader = logs.Reader(task.log, None if task_id in positions else tail)
                gap = not reader.seek(positions.get(task_id, []))
                frames.write(out, {"id": task_id, "position": reader.position(), "gap": gap})
                readers[task_id] = task, reader
                send(task_id)
        frames.write(out, {})
        tail = None  # all that a later task prints is new
        longest = 0.2 if len(names) < 1000 else 1.0
        if not (follow and (readers or unstarted) and frames.pause(out, time.monotonic() - began, longest)):
            return


def send_reports(folder: Folder, out: BinaryIO) -> None:
    """Writes the host's report, and then what changes in its tasks, until the reader has gone.

    After the first, a frame has the changed `tasks`, the owners and ids of those that are `gone`, and the
    host's `drain`. It has `queued` only if more has happened to the queues than starts. While nothing
    changes, a frame with no data comes now and then. A task that has ended is not read again.
    """
    from .observe import observe

    report = observe(folder)
    frames.write(out, {}, json.dumps(report).encode())
    known = {entry_name(task["owner"], task["id"]): task for task in report["tasks"]}
    queued, drained = _Queued(folder), report.get("drain")
    began = sent_at = time.monotonic()
    while frames.pause(out, time.monotonic() - began, 1.0):
        is_new = queued.refresh()  # before the tasks, as `queues.reports` needs
        current = _current_reports(folder, known)
        changed = [task for name, task in current.items() if _is_news(task, known.get(name))]
        gone = [(task["owner"], task["id"]) for name, task in known.items() if name not in current]
        was_drained, drained = drained, drain.find(folder)
        changes: Json = {}
        if changed or gone or is_new or drained != was_drained:
            changes = {"tasks": changed, "gone": gone, "drain": drained}
            changes.update(queued.changes(list(current.values()), is_new))
        if changes or time.monotonic() - sent_at >= _QUIET_SECONDS:
            frames.write(out, {}, json.dumps(changes).encode() if changes else b"")
            sent_at = time.monotonic()
        known = current


def _is_news(report: Json, before: Json | None) -> bool:
    """Returns whether a task has changed in more than its mean utilisation, which each sample moves."""
    return before is None or report != {**before, "mean_utilization": report["mean_utilization"]}


class _Queued:
    """The host's queues, which are read again only after a call has changed them."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._stamps: list[str] | None = None
        self._arrays: list[Json] = []
        self._blocked: list[bool] = []

    def refresh(self) -> bool:
        """Reads the queues if they have changed, and returns whether they had."""
        stamps = [queue.stamp for queue in queue_file.read_each(queue_file.paths(self._folder))]
        if stamps == self._stamps:
            return False
        self._stamps, self._arrays = stamps, queues.read_all(self._folder)
        return True

    def changes(self, tasks: list[Json], is_new: bool) -> Json:
        """Returns a frame's `queued`, if the reader needs it."""
        reports = list(queues.reports(self._arrays, tasks))
        for array, report in zip(self._arrays, reports):
            array["entries"] = report["entries"]  # or one that is removed later would seem to be queued
        before, self._blocked = self._blocked, [report["blocked"] for report in reports]
        return {"queued": reports} if is_new or before != self._blocked else {}


def _current_reports(folder: Folder, known: dict[str, Json]) -> dict[str, Json]:
    current = {}
    for name in _task_names(folder):
        report = known.get(name)
        if report is None or report["state"] in ACTIVE:
            report = Task(folder, name).report()
        if report:
            current[name] = report
    return current
