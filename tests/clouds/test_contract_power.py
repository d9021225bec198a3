"""What every adapter promises about stopping machines, starting them again, and their identities."""

import time

import pytest

from gpufleet.clouds.errors import AccessDenied, CloudError, InUse, NoCapacity, NoQuota, Throttled
from gpufleet.planning.nodes.power import power_off_method
from gpufleet.shim import identity
from tests.rigs.cloud_user import OWNER

pytestmark = pytest.mark.needs("Power", "switches_off")

START_ACTIONS = {
    "aws": "ec2:StartInstances",
    "gcp": "compute.instances.start",
    "azure": "Microsoft.Compute/virtualMachines/start/action",
}


@pytest.fixture
def switch_off(rig, monkeypatch):
    """Returns a function that has a machine end its own bill, in the way that the planner gives it."""

    def switch_off(machine):
        if power_off_method(rig.backend, machine.spot) != "deallocate":
            rig.power_off_from_guest(machine.ref.id)
            return
        with rig.metadata_service(machine.ref.id) as env:
            for name, value in env.items():
                monkeypatch.setenv(name, value)
            identity.deallocate({"machine": vars(machine.ref), "identity": machine.node_identity})

    return switch_off


@pytest.fixture
def machine(rig, user):
    return user.boot(node_identity=rig.node_identity)[0]


def power(machine):
    return machine.state, machine.switched_off, machine.preempted


def test_a_stopped_machine_starts_again_and_both_can_be_repeated(rig, cloud, user):
    stopped, gone, kept = user.boot(3)
    rig.vanish(gone.ref.id)
    for _ in range(2):
        cloud.stop([stopped.ref, gone.ref])
    listed, other = user.live()
    assert (power(listed), other) == (("stopped", False, False), kept)
    assert abs(listed.stopped_at - time.time()) < 60
    for _ in range(2):
        cloud.start(stopped.ref)
    [woken] = cloud.finish_boot(user.live()[:1])
    assert (power(woken), woken.stopped_at) == (("running", False, False), None)
    assert woken.public_ip == rig.machine_by_id[woken.ref.id].address
    assert (woken.public_ip == stopped.public_ip) == (rig.backend == "azure")
    assert len(rig.calls_to("stop")) == len(rig.calls_to("start")) == 1
    with pytest.raises(CloudError, match="can't be started"):
        cloud.start(gone.ref)


def test_a_cluster_node_with_local_disks_stops_and_has_an_address_after_its_start(rig, cloud, user):
    [machine] = user.boot(**user.cluster())
    cloud.stop([machine.ref])
    cloud.start(machine.ref)
    assert cloud.finish_boot(user.live())[0].public_ip == rig.machines()[0].address
    user.sweep()
    assert rig.everything() == []


def test_only_the_guests_own_stop_counts_as_switching_off(cloud, user, machine, switch_off):
    switch_off(machine)
    cloud.stop([machine.ref])
    assert power(user.live()[0]) == ("stopped", True, False)
    cloud.start(machine.ref)
    assert power(user.live()[0]) == ("running", False, False)
    cloud.stop([machine.ref])
    assert power(user.live()[0]) == ("stopped", False, False)


def test_a_spot_machine_that_switches_off_is_not_preempted_until_it_is(rig, cloud, user, switch_off):
    [machine] = user.boot(offer=rig.offer(spot=True), node_identity=rig.node_identity)
    switch_off(machine)
    [listed] = cloud.machines(rig.region, OWNER)
    assert power(listed) == ("terminated" if rig.backend == "aws" else "stopped", True, False)
    if rig.backend != "aws":
        cloud.start(machine.ref)
        rig.preempt(machine.ref.id)
        assert power(user.live()[0]) == ("stopped", False, True)


def test_a_machine_cannot_start_while_it_is_stopping(rig, cloud, user, machine, switch_off):
    rig.stop_polls = 100
    switch_off(machine)
    assert power(user.live()[0]) == ("stopped", True, False)
    with pytest.raises(InUse):
        cloud.start(machine.ref)


def test_a_start_that_fails_leaves_the_machine_switched_off(rig, cloud, user, machine, switch_off):
    switch_off(machine)
    rig.starts_sold_out = True
    with pytest.raises(NoCapacity):
        cloud.start(machine.ref)
    rig.inject("no-quota", "start")
    with pytest.raises(NoQuota):
        cloud.start(machine.ref)
    assert power(user.live()[0]) == ("stopped", True, False)
    rig.starts_sold_out = False
    cloud.start(machine.ref)
    assert power(user.live()[0]) == ("running", False, False)


def test_the_permission_to_start_is_learnt_without_a_change(rig, cloud, user, machine):
    cloud.stop([machine.ref])
    changes, action = rig.changes(), START_ACTIONS[rig.backend]
    assert cloud.missing_to_start(machine.ref) == []
    rig.inject("deny", "permissions")
    assert action in cloud.missing_to_start(machine.ref)
    rig.inject("throttle", "permissions")
    with pytest.raises(Throttled):
        cloud.missing_to_start(machine.ref)
    rig.starts_denied = True
    assert cloud.missing_to_start(machine.ref) == [action]
    assert (rig.changes(), user.live()[0].state) == (changes, "stopped")
    with pytest.raises(AccessDenied, match=action):
        cloud.start(machine.ref)


def test_a_machine_has_only_the_identity_that_it_was_launched_with(rig, user, machine):
    user.boot(slots=(1,))
    assert [each.node_identity for each in user.live()] == [made.identity for made in rig.machines()]
    assert "trainer" in machine.node_identity and user.live()[1].node_identity == ""


def test_an_identity_that_may_not_be_passed_names_the_permission(rig, user):
    rig.may_pass_identity = False
    permission = {"aws": "iam:PassRole", "gcp": "iam.serviceAccounts.actAs", "azure": "assign/action"}
    with pytest.raises(AccessDenied, match=permission[rig.backend]):
        user.launch(node_identity=rig.node_identity)
    assert len(user.launch()) == len(rig.machines()) == 1
