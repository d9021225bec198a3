import pytest

from gpufleet.clouds.errors import AccessDenied, CloudError, InUse, Throttled
from gpufleet.clouds.teardown import delete_group, release_unused_addresses, sweep, terminate
from gpufleet.model.cloud import AuxResource, Ref
from gpufleet.model.desired import Timeouts
from tests.rigs.memory_cloud import OWNER, MemoryCloud, lost_reply, offer


@pytest.fixture
def cloud():
    return MemoryCloud()


TIMEOUTS = Timeouts()
STRANGER = "f" * 12


def aux_resource(name, kind="address", owner=OWNER, in_use=False):
    return AuxResource(Ref("aws", "east", "", name), owner, kind, in_use)


@pytest.mark.parametrize(("wait", "left"), [(False, ["terminating"]), (True, [])])
def test_terminate_outlasts_faults(cloud, wait, left):
    vm, cloud.ending_seconds = cloud.add_machine(), 50
    cloud.faults["terminate"] = [CloudError("odd"), Throttled(), lost_reply()]
    terminate(cloud.wrapped, {vm.ref: vm.name}, TIMEOUTS, wait)
    assert [vm.state for vm in cloud.live()] == left


@pytest.mark.parametrize(
    ("error", "seconds"), [(CloudError("no"), 900), (AccessDenied("no"), 0), (None, 900)]
)
def test_terminate_fails_loudly(cloud, error, seconds):
    vm, cloud.ending_seconds, cloud.always["terminate"] = cloud.add_machine(), 5000, error
    with pytest.raises(CloudError, match=r"train-0 \(i-0 in aws east\), which may still be billing"):
        terminate(cloud.wrapped, {vm.ref: vm.name}, TIMEOUTS, wait=True)
    assert cloud.clock.elapsed == pytest.approx(seconds, abs=0.1)


def test_a_group_in_use_is_waited_out(cloud):
    group = cloud.create_group(OWNER, "train", offer(), "east-a")
    cloud.faults["delete_group"] = [InUse(), InUse()]
    delete_group(cloud.wrapped, group.ref, TIMEOUTS)
    assert not cloud.placement


def test_a_sweep_takes_all_of_ours_but_retained_volumes(cloud):
    cloud.ending_seconds = 1
    cloud.add_machine(group=cloud.create_group(OWNER, "train", offer(), "east-a").ref)
    cloud.add_machine(slot=1, launched_at=cloud.clock.now() + 2.5)
    theirs = cloud.add_machine(owner=STRANGER)
    cloud.add_disk("scratch"), cloud.add_disk("kept", retained=True), cloud.add_disk("theirs", owner=STRANGER)
    cloud.helpers = [aux_resource("ours"), aux_resource("theirs", owner=STRANGER)]
    assert sweep(cloud.wrapped, "east", OWNER, TIMEOUTS) == [
        "machine train-0 (i-0)",
        "volume scratch (vol-scratch)",
        f"placement group {OWNER}-train-big-east-a",
        "address ours",
        "machine train-1 (i-1)",
    ]
    assert [vm.ref for vm in cloud.live()] == [theirs.ref]
    assert list(cloud.volumes) == ["vol-kept", "vol-theirs"]
    assert [item.ref.id for item in cloud.helpers] == ["theirs"]


def test_a_sweep_removes_what_it_can_before_it_fails(cloud):
    cloud.add_disk()
    cloud.helpers, cloud.always["delete_disk"] = [aux_resource("ours")], AccessDenied("denied")
    with pytest.raises(CloudError, match=r"Could not delete volume data \(vol-data\)"):
        sweep(cloud.wrapped, "east", OWNER, TIMEOUTS)
    assert not cloud.helpers


def test_a_sweep_finds_the_unseen_machine_that_holds_a_group(cloud):
    cloud.lag_seconds = 30
    cloud.add_machine(group=cloud.create_group(OWNER, "train", offer(), "east-a").ref)
    sweep(cloud.wrapped, "east", OWNER, TIMEOUTS)
    assert not cloud.live() and not cloud.placement


def test_a_sweep_gives_up_on_what_stays_in_use(cloud):
    cloud.helpers, cloud.always["delete_aux_resource"] = [aux_resource("ours")], InUse("bound")
    with pytest.raises(CloudError, match="Could not delete address ours in aws east: bound"):
        sweep(cloud.wrapped, "east", OWNER, TIMEOUTS)
    assert cloud.clock.elapsed == pytest.approx(900, abs=10)


def test_only_unused_addresses_are_released(cloud):
    cloud.helpers = [
        aux_resource("idle"),
        aux_resource("bound", in_use=True),
        aux_resource("sg", "security group"),
    ]
    assert release_unused_addresses(cloud.wrapped, "east", OWNER, TIMEOUTS) == ["address idle"]
    assert [item.ref.id for item in cloud.helpers] == ["bound", "sg"]


def test_an_address_that_a_new_node_may_be_getting_is_not_released(cloud):
    cloud.helpers = [aux_resource("idle")]
    cloud.add_machine(public_ip=None)
    assert release_unused_addresses(cloud.wrapped, "east", OWNER, TIMEOUTS) == []
