"""A node that should go, and can't yet, stays the stack's until it can."""

import pytest

from tests.rigs.paper_hosts import Refusal
from tests.rigs.paper_stack import PaperStack, cloud_fleet, job


@pytest.fixture
def stack(tmp_path):
    """A stack whose one node runs a job with a volume."""
    stack = PaperStack(tmp_path, "Deployment")
    stack.config |= {
        "fleets": {"pool": cloud_fleet(1, on_drift="replace")},
        "volumes": {"data": {"backend": "aws", "region": stack.cloud.region, "size": "10GB"}},
        "jobs": {"a": job(volumes=["data:/data"])},
    }
    stack.up()
    return stack


def fail_to_replace(stack):
    """Leaves the node outdated, after an `up` that could buy no other."""
    stack.config["backends"]["aws"]["image"], stack.cloud.sold_out = "image-2", {"L4"}
    assert "Not released for now, at $1.00/h: pool-0." in stack.up(fails=True).text
    stack.cloud.sold_out = set()


def test_it_is_still_replaced_after_an_outage(stack):
    (old,) = stack.machines("pool")
    fail_to_replace(stack)
    with stack.outage():
        stack.up(fails=True)
    stack.up()
    (new,) = stack.machines("pool")
    assert new is not old and [task.shim for task in stack.tasks("a")] == [new]


@pytest.mark.parametrize("name", ["pool", "renamed"])
def test_its_job_runs_on_after_an_outage_and_a_revert(stack, name):
    fleets = stack.config["fleets"]
    if name != "pool":
        stack.config["fleets"] = {name: {**fleets["pool"], "renamed_from": "pool"}}
    stack.config["backends"]["aws"]["image"], stack.cloud.sold_out = "image-2", {"L4"}
    stack.up(fails=True)
    with stack.outage():
        stack.up(fails=True)
        stack.up(fails=True)
    stack.config["fleets"], stack.cloud.sold_out = fleets, set()
    del stack.config["backends"]["aws"]["image"]
    stack.up()
    assert (stack.hosts.started, len(stack.tasks("a")), stack.purchases) == (["a"], 1, 1)


def test_its_job_and_volume_move_on_when_it_is_preempted(stack):
    fail_to_replace(stack)
    stack.cloud.preempt(*stack.machines("pool"))
    stack.up()
    assert [task.shim for task in stack.tasks("a")] == stack.machines("pool") != []


def test_a_node_whose_volume_cannot_be_unmounted_stays_until_it_can(stack, monkeypatch):
    def refuse(owner, volume):
        raise Refusal("target is busy")

    (old,) = stack.machines("pool")
    stack.config["backends"]["aws"]["image"] = "image-2"
    with monkeypatch.context() as patch:
        patch.setattr(old, "unmount", refuse)
        assert "target is busy" in stack.up(fails=True).text
    assert old in stack.machines("pool")
    stack.up()
    assert [task.shim for task in stack.tasks("a")] == stack.machines("pool") != [old]


def test_no_other_fleet_spends_the_money_that_it_was_to_free(tmp_path):
    stack = PaperStack(tmp_path, "Deployment")
    stack.config |= {"budget": 10, "fleets": {"z": cloud_fleet(1, "L4:8")}, "jobs": {"a": job(fleets="z")}}
    stack.up()
    stack.config["fleets"] = {"other": cloud_fleet(1, "L4:4"), "z": cloud_fleet(1, "H100:1")}
    stack.cloud.sold_out = {"H100"}
    for _ in range(2):
        stack.up(fails=True)
        assert stack.purchases == 1
    stack.cloud.sold_out = set()
    stack.up()
    assert (len(stack.machines("other")), len(stack.machines("z")), stack.purchases) == (1, 1, 3)
