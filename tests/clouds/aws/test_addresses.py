"""Elastic IPs come before the machines that need them, and none is left behind."""

import pytest

from gpufleet.clouds.aws.adapter import connect
from gpufleet.clouds.aws.tags import MACHINE_TAG
from gpufleet.clouds.errors import CloudError, NoCapacity, NoQuota, OutcomeUnknown, Throttled
from tests.rigs.cloud_state import MachineType
from tests.rigs.cloud_user import OWNER

FOUR_CARDS = MachineType("p4d.24xlarge", 96, 1152, 30.0, 8, "A100", 40.0)


def holders(rig):
    return [address.extra.get("machine", "") for address in rig.addresses(rig.region)]


def test_a_cluster_over_the_address_quota_buys_no_machine(rig, user):
    with pytest.raises(NoQuota, match="AddressLimitExceeded"):
        user.launch(8, **user.cluster(FOUR_CARDS))
    assert (rig.calls_to("launch"), holders(rig)) == ([], [])


def test_a_sold_out_zone_leaves_no_address(rig, user):
    rig.set_capacity(rig.zones[0], FOUR_CARDS.name, 1)
    with pytest.raises(NoCapacity):
        user.launch(2, **user.cluster(FOUR_CARDS))
    assert len(rig.calls_to("AllocateAddress")) == 2 and holders(rig) == []


@pytest.mark.parametrize("fault", ["lose", "throttle"])
@pytest.mark.parametrize("action", ["AllocateAddress", "RunInstances", "AssociateAddress"])
def test_another_process_takes_over_the_addresses_of_a_launch_that_was_cut_short(rig, user, fault, action):
    rig.address_quota, rig.hidden_polls = 2, 0
    request = user.request(2, **user.cluster(FOUR_CARDS))

    def boot(cloud):
        cloud.launch(request)
        return cloud.finish_boot(cloud.machines(rig.region, OWNER))

    rig.inject(fault, action)
    with pytest.raises((OutcomeUnknown, Throttled)):
        boot(user.cloud)
    machines = boot(cloud := connect(rig.account()))
    assert holders(rig) == [machine.ref.id for machine in machines] and len(machines) == 2
    cloud.terminate([machine.ref for machine in machines])
    assert holders(rig) == []


def test_a_machine_that_ends_before_it_has_its_address_takes_it_along(rig, cloud, user):
    rig.hidden_polls = 0
    first, second = user.launch(2, **user.cluster(FOUR_CARDS))
    cloud.terminate([first.ref])
    assert [address.tags[MACHINE_TAG] for address in rig.addresses(rig.region)] == [second.name]


def test_a_successor_has_its_own_address_and_keeps_it_when_the_old_machine_goes(rig, cloud, user):
    [old], [new] = (user.boot(**user.cluster(FOUR_CARDS)) for _ in range(2))
    assert holders(rig) == [old.ref.id, new.ref.id]
    cloud.terminate([old.ref])
    assert holders(rig) == [new.ref.id]


def test_an_address_that_an_earlier_release_tagged_goes_with_its_machine(rig, cloud, user):
    [machine] = user.boot(**user.cluster(FOUR_CARDS))
    rig.addresses(rig.region)[0].tags[MACHINE_TAG] = machine.ref.id
    cloud.terminate([machine.ref])
    assert holders(rig) == []


def test_an_address_that_could_not_be_released_hides_no_error_and_is_listed_as_unused(rig, cloud, user):
    rig.launch_refusals[rig.zones[0]] = ("InvalidBlockDeviceMapping", "The volume is too large.")
    rig.inject("fail", "ReleaseAddress")
    with pytest.raises(CloudError, match="too large"):
        user.launch(2, **user.cluster(FOUR_CARDS))
    left = [each for each in cloud.aux_resources(rig.region, OWNER) if each.kind == "address"]
    assert [each.in_use for each in left] == [False]
