"""Prints the logs of jobs: one as it is, or several with a prefix on each line."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, Full, Queue
from threading import Event, Thread

from gpufleet.hosts.errors import HostError
from gpufleet.hosts.following import HostLogs, LogPiece
from gpufleet.hosts.streams import reconnecting
from gpufleet.views.status import Deployed
from pulumi_gpufleet.cli.support.destinations import HostTasks, latest_runs, tasks_by_host
from pulumi_gpufleet.cli.support.monitor import TICK_SECONDS, Monitor, Snapshot
from pulumi_gpufleet.cli.support.terminal import warn
from pulumi_gpufleet.tables import printable

_LONGEST_LINE = 1 << 16


class LogPrinter:
    """Writes pieces of logs to standard output. With prefixes, it writes only whole lines."""

    def __init__(self, *, prefixed: bool) -> None:
        self._prefixed = prefixed
        self._partial: dict[str, bytes] = {}  # by label

    def write(self, label: str, piece: LogPiece) -> None:
        if piece.gap:
            warn(f"a part of the log of {label} was rotated away while its host did not answer.")
        data = self._whole_lines(label, piece) if self._prefixed else piece.data
        if data:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def finish(self) -> None:
        """Writes the lines that have no end yet."""
        for label in list(self._partial):
            self.write(label, LogPiece("", ended=True))

    def _whole_lines(self, label: str, piece: LogPiece) -> bytes:
        *lines, rest = (self._partial.pop(label, b"") + piece.data).split(b"\n")
        if rest and (piece.ended or len(rest) > _LONGEST_LINE):
            lines.append(rest)
        elif rest:
            self._partial[label] = rest
        prefix = f"{printable(label)} | ".encode()
        # A progress bar goes back to the start of its line, where it would overwrite the prefix.
        return b"".join(prefix + (b"\r" + prefix).join(re.split(rb"\r(?!$)", line)) + b"\n" for line in lines)


def follow_logs(
    monitor: Monitor,
    printer: LogPrinter,
    on_change: Callable[[Snapshot], None],
    is_over: Callable[[Snapshot], bool],
    *,
    rank: int = 0,
    tail: int | None = None,
) -> Snapshot:
    """Prints the jobs' logs as they grow, wherever the jobs start. Returns the snapshot that `is_over`."""
    follower = _Follower(monitor, rank, tail)
    snapshot, awaited = None, None
    try:
        while True:
            if (latest := monitor.poll()) and latest is not snapshot:
                if snapshot is None or latest.deployed is not snapshot.deployed:
                    follower.follow(latest.deployed, list(latest.jobs))
                snapshot = latest
                on_change(snapshot)
                awaited = follower.awaited(snapshot) if is_over(snapshot) else None
            if snapshot and awaited is not None and awaited <= follower.ended:
                return snapshot
            for label, piece in follower.receive():
                printer.write(label, piece)
    finally:
        follower.closed.set()
        printer.finish()


_TaskKey = tuple[str, str]  # a job's label and a task's id


class _Follower:
    """The threads that read logs: one for each host, and one more whenever a deploy gives it new tasks."""

    def __init__(self, monitor: Monitor, rank: int, tail: int | None) -> None:
        self._monitor, self._rank, self._tail = monitor, rank, tail
        self._pieces: Queue[tuple[str, LogPiece]] = Queue(64)
        self._followed: set[_TaskKey] = set()
        self._current: set[_TaskKey] = set()
        self.ended: set[_TaskKey] = set()
        self.closed = Event()

    def follow(self, deployed: Deployed, labels: list[str]) -> None:
        """Begins to follow those of the jobs' latest tasks that are new."""
        runs = ((label, run) for label, run in latest_runs(deployed, labels) if not run.rerun)
        self._current = set()
        for host in tasks_by_host(deployed, runs, self._rank):
            tasks = [(label, task_id) for task_id, (label, _) in host.ranks.items()]
            if new := [task_id for label, task_id in tasks if (label, task_id) not in self._followed]:
                logs = HostLogs(host.destination.owner, new, follow=True, tail=self._tail)
                Thread(target=self._read, args=(host, logs), daemon=True).start()
            self._current.update(tasks)
        self._followed |= self._current
        self._tail = None  # all that a later run prints is new

    def awaited(self, snapshot: Snapshot) -> set[_TaskKey]:
        """Returns the tasks that their hosts have reported as ended, whose logs must be read to the end."""
        ended = {task.id for task in snapshot.tasks if task.starts and not task.active}
        return {(label, task_id) for label, task_id in self._current if task_id in ended}

    def receive(self) -> Iterator[tuple[str, LogPiece]]:
        """Yields the pieces that have come, and waits a moment if none has."""
        with suppress(Empty):
            for _ in range(max(1, self._pieces.qsize())):
                label, piece = self._pieces.get(timeout=TICK_SECONDS)
                yield label, piece
                if piece.ended:
                    self.ended.add((label, piece.task_id))

    def _read(self, host: HostTasks, logs: HostLogs) -> None:
        monitor = self._monitor
        calls = reconnecting(
            lambda: host.destination.connect(monitor.connect), logs.read, monitor.clock, self.closed
        )
        for piece in calls:
            # The monitor warns of a host that doesn't answer.
            while piece and not isinstance(piece, HostError) and not self.closed.is_set():
                with suppress(Full):
                    self._pieces.put((host.ranks[piece.task_id][0], piece), timeout=1)
                    break
