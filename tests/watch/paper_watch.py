"""The watcher on a paper stack, where time passes only by waiting and nothing runs in the background."""

import hashlib
import json
import os
import shutil
import tempfile
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from threading import Event
from unittest.mock import patch

from pulumi.runtime import rpc

from gpufleet.errors import GpufleetError
from gpufleet.hosts.probe import probe_host
from gpufleet.model.codec import encode
from gpufleet.model.nodes import ProbeOk
from gpufleet.resources.support.session import Session
from pulumi_gpufleet.cli.support.archives import Archives
from pulumi_gpufleet.cli.support.detached_up import UpResult
from pulumi_gpufleet.cli.support.watched_stack import list_clouds, search_offers, watched_state
from pulumi_gpufleet.cli.support.watcher import Watcher
from pulumi_gpufleet.cli.wait import jobs_to_await
from pulumi_gpufleet.watch_request import MISMATCH_FILE, REQUEST_FILE, VARIABLE, WatchRequest


def export_of(stack):
    def exported(value):
        return {"plaintext": json.dumps(value["value"])} if rpc.is_rpc_secret(value) else value

    resources = [
        {"urn": r.urn, "type": r.type, "inputs": r.inputs, "outputs": r.outputs} for r in stack.records
    ]
    return {"resources": json.loads(json.dumps(resources), object_hook=exported)}


def watchers_up(stack, **request):
    """Runs an `up` as the watcher does. Returns its outcome, and the reason of any mismatch."""
    with tempfile.TemporaryDirectory() as name:
        export, mismatch = Path(name, "export.json"), Path(name, MISMATCH_FILE)
        export.write_text(json.dumps({"deployment": export_of(stack)}))
        command = shutil.which("cat"), str(export)
        Path(name, REQUEST_FILE).write_text(encode(WatchRequest(command, **request)))
        with patch.dict(stack.env, {VARIABLE: name}):
            outcome = stack.up(fails=None)
        return outcome, mismatch.read_text() if mismatch.exists() else ""


def at_once(work):
    future = Future()
    try:
        future.set_result(work())
    except GpufleetError as error:
        future.set_exception(error)
    return future


class PaperFeed:
    """Probes its host at each `look`, where a real one is sent the changes."""

    def __init__(self, stack, destination):
        self._stack, self.destination, self.closed = stack, destination, Event()
        self._latest = self.probe = None
        self.error, self.read_at = "", float("-inf")
        self.refresh()

    def refresh(self):
        answer = probe_host(self.destination.route, {}, 1, self._stack.hosts.connect)
        self.key_changed = not isinstance(answer, ProbeOk) and answer.key_changed
        if not isinstance(answer, ProbeOk):
            self.error = answer.reason
            return
        self._latest, self.error, self.read_at = answer, "", self._stack.clock.now()
        if not self.probe or self.probe.report.tasks != answer.report.tasks:
            self.probe = answer

    def probe_at(self, now):
        return self._latest


class PaperUp:
    log = "up.log"

    def __init__(self, result):
        self.result = lambda: result

    def delete_files(self):
        pass


class PaperWatch:
    """Stands for all that a watcher reaches, and keeps what it did and said. `is_locked` holds the lock."""

    def __init__(self, stack):
        self.stack, self.is_locked, self.state_error = stack, False, ""
        self.watcher, self._feeds = None, []
        self.ups = []  # when each one that got the lock began
        self.events, self.notes, self.listings = [], [], []

    @property
    def told(self):
        return [" ".join(filter(None, [event.name, event.job or event.node])) for event in self.events]

    def start(self, *, until_done=False):
        """Starts a new watcher, in the place of any other."""
        if self.watcher:
            self.watcher.close()
        self.stack.hosts.are_watched = True
        awaited = partial(jobs_to_await, names=None) if until_done else None
        self.watcher = Watcher(self, self.stack.clock, at_once, self, self.events.append, awaited)
        return self

    def run(self, seconds, tick=1):
        """Returns the watcher's exit status, if it ends within that time."""
        clock = self.stack.clock
        end = clock.now() + seconds
        while clock.now() < end:
            self._feeds = [feed for feed in self._feeds if not feed.closed.is_set()]
            for feed in self._feeds:
                feed.refresh()
            if (status := self.watcher.step()) is not None:
                return status
            self.stack.pass_time(tick)
        return None

    def show(self, snapshot, outputs):
        self.snapshot = snapshot

    def note(self, text):
        self.notes.append(text)

    def state_digest(self):
        if self.state_error:
            raise GpufleetError(self.state_error)
        return hashlib.sha256(repr(self.stack.records).encode()).hexdigest()

    def read_state(self):
        return watched_state(export_of(self.stack), self.stack.root)

    def follow(self, destination):
        self._feeds.append(PaperFeed(self.stack, destination))
        return self._feeds[-1]

    def list_clouds(self, *arguments):
        self.listings.append(self.stack.clock.now())
        return list_clouds(self._session(), *arguments)

    def search(self, *arguments):
        return search_offers(self._session(), *arguments, self.stack.root)

    def copy_runs(self, *arguments):
        with patch.dict(os.environ, self.stack.env):
            return Archives().copy(*arguments, self.stack.hosts.connect)

    def start_up(self, **request):
        if self.is_locked:
            return PaperUp(UpResult("locked"))
        self.ups.append(self.stack.clock.now())
        outcome, mismatch = watchers_up(self.stack, **request)
        status = "mismatch" if mismatch else "failed" if outcome.status else "succeeded"
        return PaperUp(UpResult(status, mismatch, tuple(outcome.text.splitlines())))

    def _session(self):
        return Session(self.stack.clock, lambda account, _: self.stack.clouds[account.backend])
