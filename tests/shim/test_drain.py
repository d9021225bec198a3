"""A drained host starts nothing new, for any stack or user, and leaves alone what runs."""

import os
import time
from itertools import islice

import pytest

from gpufleet.hosts.errors import HostError
from gpufleet.hosts.following import follow_reports
from tests.rigs.processes import wait_until
from tests.shim.hosts import HOLD, HOLDER, NOTE, array, queue, task, variant
from tests.shim.logins import NOBODY

pytestmark = [pytest.mark.slow, pytest.mark.root]


def test_jobs_go_on_and_nothing_new_starts_until_the_undo(machine):
    host = machine.login()
    host.install(HOLDER)
    server = task("server", "echo server >> ~/starts", blocks=(0,), restart_always=True)
    host.send(server, queue=queue(array(["a", "b"], NOTE, HOLD), blocks=2))
    reports = islice(follow_reports(host.transport), 12)
    assert next(reports).report.drain is None

    answer = host.drain("ada")
    assert (answer.report.drain.by, answer.had_drain, answer.notice_error) == ("ada", False, "")
    assert next(probe for probe in reports if probe.report.drain).report.drain == answer.report.drain
    restarts = host.starts().count("server")
    host.release("a")
    wait_until(lambda: "a" in host.starts() and host.starts().count("server") > restarts, "a restart")
    host.await_states(a="done")
    # A delivery returns once the dispatcher has gone through all of the queues.
    theirs = queue(array(["c"], NOTE), blocks=2)
    sent = host.send(task("new", "true", owner="stack-b"), queue=theirs, owner="stack-b")
    assert sent == {"new": "job new cannot start: ada has drained the host"}
    assert host.states().items() >= {"b": "queued", "c": "queued"}.items()

    host.release("b")
    assert host.drain(None).report.drain is None
    host.await_states(b="done", c="done")
    assert next(probe for probe in reports if not probe.report.drain)
    assert not list(machine.var_tmp.iterdir())


def test_it_outlasts_a_reboot_an_upgrade_and_another_stack_and_reaches_other_users(machine):
    host, other = machine.login(), machine.login(uid=NOBODY)
    with pytest.raises(HostError, match="no shim is installed"):
        host.drain("ada")
    host.install(HOLDER)
    drain = host.drain("ada").report.drain
    (notice,) = machine.var_tmp.iterdir()

    host.power_off()
    notice.unlink()  # as where /var/tmp is emptied at boot
    variant(host, errors="# newer\n").install("stack-b/node")
    host.uninstall("stack-b/node")
    again = host.drain("bob")
    assert again.had_drain and again.report.drain == drain

    seen = other.install("stack-c/node").drain
    assert (seen.by, seen.notice) == ("root", f"/var/tmp/{notice.name}")
    assert seen.at == pytest.approx(drain.at, abs=0.001)
    assert other.send(task("new", "true"), queue=queue(array(["a"], NOTE))) == {
        "new": "job new cannot start: root has drained the host"
    }
    undone = other.drain(None)
    assert (undone.had_drain, undone.report.drain, other.starts()) == (False, seen, [])

    host.uninstall(HOLDER)
    wait_until(lambda: other.starts() == ["a"], "the other user's queue to go on")
    assert not host.state.exists() and not list(machine.var_tmp.iterdir())


def test_the_daemon_puts_a_lost_notice_back_and_one_that_cannot_be_written_is_told_of(machine):
    host = machine.login(uid=NOBODY)
    host.install(HOLDER)
    machine.var_tmp.chmod(0o755)
    answer = host.drain("ada")
    assert answer.report.drain and answer.notice_error == "cannot write in /var/tmp: Permission denied"
    machine.var_tmp.chmod(0o1777)
    host.power_off()
    host.install(HOLDER)
    wait_until(lambda: list(machine.var_tmp.iterdir()), "the notice")


def test_a_notice_lapses_unless_its_shim_renews_it_and_goes_with_its_drain(machine):
    host, other = machine.login(), machine.login(uid=NOBODY)
    host.install(HOLDER)
    host.drain("ada")
    (notice,) = machine.var_tmp.iterdir()
    host.power_off()
    for days, is_drained in ((6, True), (8, False)):
        os.utime(notice, (time.time() - days * 86400,) * 2)
        assert bool(other.observe().drain) == is_drained
    host.install(HOLDER)
    wait_until(lambda: other.observe().drain, "the notice's renewal")

    host.power_off()
    (host.state / ".shim.drain.json").unlink()
    host.install(HOLDER)
    wait_until(lambda: not notice.exists(), "the notice to go")
