"""An entry starts at most once, and is never lost, wherever a call or the dispatcher is killed."""

from contextlib import suppress
from itertools import count

import pytest

from gpufleet.hosts.errors import HostError
from tests.shim.hosts import HOLDER, NOTE, OWNER, array, queue, task, variant

pytestmark = pytest.mark.slow

# Added to the shim's entry point. ~/kill-at names a kind of process and a step, and goes with the kill.
KILLER = """
import sys


def _arm(path=os.path.expanduser("~/kill-at")):
    if not os.path.exists(path):
        return
    with open(path) as file:
        verb, step = file.read().split()
    left, pid = int(step), os.getpid()

    def count(event, arguments):
        nonlocal left
        in_place = event == "open" and str(arguments[0]).endswith(".queue") and "+" in (arguments[1] or "")
        changes = event in ("os.rename", "os.mkdir", "os.utime", "os.fork") or in_place
        deletes = event == "os.remove" and "/." not in str(arguments[0]).rpartition(".gpufleet")[2]
        if (changes or deletes) and os.getpid() == pid:
            left -= 1
            if left == 0 and os.path.exists(path):
                os.unlink(path)
                os.kill(pid, 9)

    if verb == (sys.argv[1:] or ["call"])[0]:
        sys.addaudithook(count)


_arm()
"""


@pytest.fixture
def host(new_host):
    host = new_host()
    host.mortal = variant(host, main=KILLER)
    host.mortal.install(HOLDER)
    return host


def steps(host, verb):
    """Yields 1, 2 and so on, each with a kill set for that step, until one is past the last."""
    trigger = host.home / "kill-at"
    for step in count(1):
        trigger.write_text(f"{verb} {step}")
        yield step
        if trigger.exists():
            trigger.unlink()
            assert step > 3
            return


def listed(report, *names):
    return sorted((t.id, t.state) for t in report.tasks if t.id in names)


def ran(host, report):
    """Asserts that each task of the report ran once, and nothing else."""
    names = sorted(t.id for t in report.tasks)
    host.await_states(**dict.fromkeys(names, "done"))
    assert sorted(host.starts()) == names == sorted(host.states())


@pytest.mark.parametrize("takes_back", [False, True], ids=["goes-on", "taken-back"])
def test_the_dispatcher_is_killed_at_each_step_of_a_start(host, takes_back):
    host.kill(host.daemon_pid())  # or it would start dispatchers too
    for step in steps(host, "dispatch"):
        name = f"t{step}"
        host.send(queue=queue(array([name], NOTE), blocks=32))
        report = host.stop(OWNER, [], take_back=[name] if takes_back else [])
        states = [state for _, state in listed(report, name)]
        assert (len(states) <= 1 and "queued" not in states) if takes_back else len(states) == 1
        if not takes_back:
            host.send()
    host.install(HOLDER)
    ran(host, report)


def test_a_stop_is_killed_at_each_step(host):
    for step in steps(host, "call"):
        names = stopped, taken, kept = f"stopped-{step}", f"taken-{step}", f"kept-{step}"
        host.send(queue=queue(array(names, NOTE, after=["missing"])))
        with suppress(HostError):
            host.mortal.stop(OWNER, [stopped], [taken], by="user", pause=True)
        assert [name for name, _ in listed(host.observe(), stopped, kept)] == [kept, stopped]
        report = host.stop(OWNER, [stopped], [taken], by="user")
        assert listed(report, *names) == [(kept, "queued"), (stopped, "stopped")]
    assert host.starts() == []


def test_a_delivery_is_killed_at_each_step(host):
    for step in steps(host, "call"):
        direct = task(f"direct-{step}", NOTE, env={"NAME": f"direct-{step}"})
        waiting = queue(array([f"queued-{step}"], NOTE), blocks=32)
        with suppress(HostError):
            host.mortal.send(direct, queue=waiting)
        assert set(host.send(direct, queue=waiting)) == {direct.id, f"queued-{step}"}
    ran(host, host.observe())


def test_take_backs_race_the_starts(own_host):
    host, names = own_host, [f"t{number}" for number in range(60)]
    host.send(queue=queue(array(names, NOTE), blocks=2))
    report = host.observe()
    while queued := [t.id for t in report.tasks if t.state == "queued"]:
        others = {t.id for t in report.tasks} - set(queued[:20:2])
        report = host.stop(OWNER, [], take_back=queued[:20:2])
        ids = [t.id for t in report.tasks]
        assert others <= set(ids) and len(ids) == len(set(ids))
    ran(host, report)
    assert len(report.tasks) < len(names)
