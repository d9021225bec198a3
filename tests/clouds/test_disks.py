import pytest

from gpufleet.clouds.disks import attach, delete_disk, detach
from gpufleet.clouds.errors import CloudError, InUse, Throttled
from gpufleet.model.desired import Timeouts
from tests.rigs.memory_cloud import MemoryCloud

TIMEOUTS = Timeouts()


@pytest.fixture
def cloud():
    return MemoryCloud()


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
