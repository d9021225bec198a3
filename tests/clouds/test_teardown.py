import threading

import pytest

from gpufleet.clouds.disks import attach, delete_disk, detach
from gpufleet.clouds.errors import AccessDenied, CloudError, InUse, OutcomeUnknown, Throttled
from gpufleet.clouds.teardown import delete_group, release_unused_addresses, sweep, terminate
from gpufleet.model.cloud import AuxResource, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.parallel import in_parallel
from tests.rigs.memory_cloud import OWNER, MemoryCloud, lost_reply, offer


@pytest.fixture
def cloud():
    return MemoryCloud()


TIMEOUTS = Timeouts()
STRANGER = "f" * 12


def aux_resource(name, kind="address", owner=OWNER, in_use=False):
    return AuxResource(Ref("aws", "east", "", name), owner, kind, in_use)


@pytest.mark.parametrize(
    ("error", "also", "least", "most"),
    [
        (Throttled(), (), 120, 120),
        (OutcomeUnknown(), (), 20, 35),
        (OutcomeUnknown(), (CloudError,), 120, 120),
        (InUse(), (), 0, 0),
        (InUse(), (InUse,), 120, 120),
        (AccessDenied(), (CloudError,), 0, 0),
    ],
)
def test_how_long_each_error_is_borne(cloud, error, also, least, most):
    cloud.always["regions"] = error
    with pytest.raises(type(error)):
        cloud.wrapped.retrying(*also).regions()
    assert least - 0.01 <= cloud.clock.elapsed <= most + 0.01


def test_parallel_calls_overlap_and_all_end_before_an_error():
    together, ended = threading.Barrier(3, timeout=10), []

    def work(item):
        together.wait()
        ended.append(1 / item)

    with pytest.raises(ZeroDivisionError):
        in_parallel(work, [0, 1, 2])
    assert sorted(ended) == [0.5, 1]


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


@pytest.fixture
def pair(cloud):
    return cloud.add_disk(), cloud.add_machine().ref


def test_attach_waits_for_the_machine_and_then_the_disk(cloud, pair):
    cloud.boot_seconds, cloud.attach_seconds = 20, 10
    cloud.faults["attach"] = [Throttled()]
    assert attach(cloud.wrapped, *pair, False, TIMEOUTS).state == "attached"
    assert cloud.clock.elapsed >= 30


@pytest.mark.parametrize("slow", ["boot_seconds", "attach_seconds"])
def test_attach_is_bounded(cloud, pair, slow):
    setattr(cloud, slow, 5000)
    with pytest.raises(CloudError, match="Could not attach volume vol-data to i-0"):
        attach(cloud.wrapped, *pair, False, TIMEOUTS)
    assert cloud.clock.elapsed == pytest.approx(600, abs=0.1)


def test_a_stuck_detach_fails_in_time_and_is_not_forced(cloud, pair):
    attach(cloud.wrapped, *pair, False, TIMEOUTS)
    cloud.mounted = True
    with pytest.raises(InUse, match=r"vol-data is still attached to i-0 after 300 s.*force_detach: true"):
        detach(cloud.wrapped, *pair, False, TIMEOUTS)
    assert cloud.requests == [("detach", False, 0)]
    assert cloud.clock.elapsed == pytest.approx(300, abs=0.1)
    with pytest.raises(InUse, match="Could not delete volume vol-data"):
        delete_disk(cloud.wrapped, pair[0], TIMEOUTS)


@pytest.mark.parametrize(("mounted", "forced"), [(False, [False]), (True, [False, True])])
def test_force_comes_only_after_the_plain_try_has_stuck(cloud, pair, mounted, forced):
    attach(cloud.wrapped, *pair, False, TIMEOUTS)
    cloud.mounted = mounted
    detach(cloud.wrapped, *pair, True, TIMEOUTS)
    assert [force for _, force, _ in cloud.requests] == forced
    assert cloud.clock.elapsed == pytest.approx(150 * mounted, abs=0.1)
    delete_disk(cloud.wrapped, pair[0], TIMEOUTS)
    detach(cloud.wrapped, *pair, False, TIMEOUTS)
    assert not cloud.volumes
