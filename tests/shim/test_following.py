"""Following many tasks' logs, and their reports, in one call."""

from collections import defaultdict
from contextlib import closing

import pytest

from gpufleet.hosts.following import HostLogs, follow_reports
from tests.shim.hosts import OWNER, array, queue

pytestmark = pytest.mark.slow
HOLD = "until [ -e ~/go-$NAME ]; do sleep 0.02; done"


def test_logs_go_on_after_a_dropped_call_and_take_in_tasks_that_start_later(host):
    host.send(queue=queue(array("ab", "echo $NAME 1; echo $NAME 2", HOLD, "echo $NAME 3")))
    host.await_log("a", "a 2")
    logs, seen = HostLogs(OWNER, "ab", follow=True, tail=1), defaultdict(bytes)
    with closing(logs.read(host.transport)) as pieces:
        for piece in iter(pieces.__next__, None):
            seen[piece.task_id] += piece.data
    assert seen == {"a": b"a 2\n"}
    for name in "ab":
        (host.home / f"go-{name}").touch()
    for piece in filter(None, logs.read(host.transport)):
        seen[piece.task_id] += piece.data
    assert seen == {"a": b"a 2\na 3\n", "b": b"b 1\nb 2\nb 3\n"}


def test_reports_follow_starts_ends_withdrawals_and_removals(host):
    host.send(queue=queue(array("abc", HOLD), array("d", "true", after="a")))
    with closing(follow_reports(host.transport)) as probes:

        def await_states(**wanted):
            for _, probe in zip(range(100), probes, strict=False):
                states = {task.id: "blocked" if task.blocked else task.state for task in probe.report.tasks}
                if states == wanted:
                    break
            assert states == wanted

        await_states(a="running", b="queued", c="queued", d="blocked")
        (host.home / "go-a").touch()
        await_states(a="done", b="running", c="queued", d="queued")
        host.stop(OWNER, ["d"])
        await_states(a="done", b="running", c="queued")
        host.remove(OWNER, ["a"])
        await_states(b="running", c="queued")
    host.stop(OWNER, "cb")
