"""Each changing cloud call of an `up` that wakes a node goes wrong, on every cloud.

The node has switched itself off after its job. The `up` starts it, reads it, and then terminates it, or stops
it again if the archive can't be written. The faults and the commands after them take turns. ALL_FAULTS=1
tries every fault at every call, with both commands after it.
"""

import os
from itertools import count

import pytest

from tests.faults.night import Night
from tests.rigs.cloud import write_catalog

ALL = bool(os.environ.get("ALL_FAULTS"))
SEED = int(os.environ.get("FAULT_SEED", 0))
KINDS = ["lose", "deny", "crash", "fail", "deny", "crash", "fail", "lose"]  # each before each command

pytestmark = [pytest.mark.slow, pytest.mark.needs("switches_off")]


def recover_by_up(night):
    error = night.up()
    if error and night.crashed_at_stop:  # so Wake was never told of the stop
        assert "learnt of that too late" in error
        error = night.up()
    assert error is None
    assert night.project.jobs["train"]["status"] == "failed"
    assert {machine.state for machine in night.rig.machines()} <= {"terminating"} and night.log_is_archived()
    assert night.destroy() is None


def recover_by_destroy(night):
    """A `destroy` starts no machine, so it saves the log only from one that is on."""
    is_readable = any(machine.state in ("pending", "running") for machine in night.rig.machines())
    is_kept = night.log_is_archived()
    assert is_kept or night.rig.machines(), "the log was lost"
    assert night.destroy() is None
    assert night.log_is_archived() or not (is_kept or is_readable), night.text


@pytest.mark.parametrize("last_call", ["terminate", "stop"])
def test_a_fault_at_any_call_leaks_nothing_reruns_nothing_and_loses_no_log(rig, tmp_path, last_call):
    catalog, folders, struck_calls = write_catalog(tmp_path, rig), count(), set()
    ways = list(zip(4 * [recover_by_up, recover_by_destroy], KINDS, strict=True))

    def try_fault(number, recover, kind):
        """Returns the call that the fault struck, if the `up` made so many."""
        print(f"--- {kind} at {number}: {recover.__name__}")
        night = Night(rig, tmp_path / str(next(folders)), catalog, f"{SEED} {kind} {number}")
        before = len(rig.changes())
        with night.disturbed(kind, number), night.read_only_archive(last_call == "stop"):
            night.up()
        calls = [call.op for call in rig.changes()[before:]]
        night.crashed_at_stop = kind == "crash" and "stop" in calls
        recover(night)
        night.assert_empty()
        assert night.hosts.started == ["train"] and len(rig.machine_by_id) <= 1
        return calls[number - 1] if number <= len(calls) else None

    for number in count(1):
        turn = 2 * (number - 1 + SEED + (last_call == "stop")) % len(ways)
        first, *others = ways if ALL else ways[turn : turn + 2]
        if not (call := try_fault(number, *first)):
            break
        struck_calls |= {call, *(try_fault(number, *way) for way in others)}
    assert {"start", last_call} <= struck_calls


def test_a_destroy_reads_a_node_that_a_killed_up_has_started_at_another_address(rig, tmp_path):
    night = Night(rig, tmp_path / "night", write_catalog(tmp_path, rig), "crash 1")
    with night.disturbed("crash", 1):
        night.up()
    rig.polls += rig.boot_polls
    assert night.destroy() is None
    assert night.log_is_archived()
