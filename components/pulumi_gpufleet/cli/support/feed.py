"""Follows one host's report over one connection."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from threading import Event, Lock, Thread

from gpufleet.clock import Clock
from gpufleet.hosts.connect import OpenTransport
from gpufleet.hosts.errors import HostError, HostKeyChanged
from gpufleet.hosts.following import follow_reports
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.hosts.streams import reconnecting
from gpufleet.hosts.transport import Transport
from gpufleet.model.nodes import ProbeOk
from gpufleet.model.tasks import HostReport
from pulumi_gpufleet.cli.support.destinations import Destination


class Feed:
    """One host's latest report. It stays while the connection is down, since what has ended has ended.

    The host sends the changes in its tasks and its drain. The rest is as of `read_at`, until `refresh` reads
    it again.
    """

    def __init__(
        self, destination: Destination, connect: OpenTransport, clock: Clock, *, is_watcher: bool = False
    ) -> None:
        self.destination, self.closed, self._is_watcher = destination, Event(), is_watcher
        self.probe: ProbeOk | None = None
        self.error = ""
        self.key_changed = False  # at the last attempt to connect
        self.read_at = self._idle_counted_at = float("-inf")
        self._clock, self._lock, self._refreshing = clock, Lock(), Lock()
        self._transport: Transport | None = None
        Thread(target=self._follow, args=(connect,), daemon=True).start()

    def probe_at(self, now: float) -> ProbeOk | None:
        """Returns the report with the host's clock and its idle time moved on to now."""
        with self._lock:
            if self.probe is None:
                return None
            report = self.probe.report
            is_busy = any(task.active for task in report.tasks)
            idle = 0.0 if is_busy else report.idle_seconds + now - self._idle_counted_at
            report = replace(report, now=report.now + now - self.read_at, idle_seconds=idle)
            return replace(self.probe, report=report)

    def refresh(self) -> None:
        """Starts to read the whole report again, unless the connection is down or that has begun."""
        if (transport := self._transport) and self._refreshing.acquire(blocking=False):
            Thread(target=self._read_again, args=(transport,), daemon=True).start()

    def _read_again(self, transport: Transport) -> None:
        try:
            with suppress(HostError):  # the call that follows the tasks then fails too
                began, report = self._clock.now(), ShimClient(transport).observe()
                with self._lock:
                    assert self.probe
                    # It may be older than a change that has come meanwhile.
                    self.probe = replace(self.probe, report=_with_changes(report, self.probe.report))
                    self.read_at, self._idle_counted_at = began, self._clock.now()
        finally:
            self._refreshing.release()

    def _follow(self, connect: OpenTransport) -> None:
        errors = reconnecting(lambda: self.destination.connect(connect), self._take, self._clock, self.closed)
        for error in errors:
            self.key_changed = isinstance(error, HostKeyChanged)
            if error:
                self._transport, self.error = None, self.error or str(error)

    def _take(self, transport: Transport) -> Iterator[None]:
        """Takes in the reports of one connection, and yields after each."""
        last = None
        for probe in follow_reports(transport, self._is_watcher):
            with self._lock:
                now = self._clock.now()
                if last is None or self.probe is None:
                    self.probe, self.read_at, self._idle_counted_at = probe, now, now
                    self._transport, self.error = transport, ""
                elif probe is not last:
                    report = replace(_with_changes(self.probe.report, probe.report), idle_seconds=0.0)
                    self.probe, self._idle_counted_at = replace(probe, report=report), now
            last = probe
            yield None


def _with_changes(report: HostReport, followed: HostReport) -> HostReport:
    return replace(report, tasks=followed.tasks, drain=followed.drain)
