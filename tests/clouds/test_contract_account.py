"""What every adapter promises about an account's limits, its host keys and the checks of `doctor`."""

import pytest

from gpufleet.model.cloud import DiskRequest
from gpufleet.planning.capacity.limits import room_in
from tests.rigs.abilities import has
from tests.rigs.cloud_user import OWNER, STRANGER

HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIJ3m0qkVt0Zp9yq2m6wJ0d4b5c6e7f8g9h0i1j2k3l4m"


def room(rig):
    limits = rig.connect().limits(rig.offer(), rig.zones[0], False)
    return room_in(limit for limit in limits if limit.of_machines)


@pytest.mark.needs("Quotas")
def test_what_anyone_uses_of_a_quota_is_not_free(rig, user):
    rig.raise_quotas().set_quota(rig.region, rig.gpu_type.name, 3)
    assert (room(rig), rig.changes()) == (3, [])
    user.boot(2, owner=STRANGER)
    assert room(rig) == 1


@pytest.mark.needs("Quotas")
def test_a_quota_that_cannot_be_read_sets_no_limit(rig, shared_login):
    rig.quotas_readable = False
    assert room(rig) is None


@pytest.mark.needs("host_keys")
def test_host_keys_are_those_that_the_guest_has_told_the_cloud(rig, cloud, user):
    (machine,) = user.boot()
    assert cloud.host_keys(machine) == []
    rig.machines()[0].host_keys = [HOST_KEY]
    assert cloud.host_keys(machine) == [HOST_KEY]


@pytest.mark.needs("Firewalls")
def test_ssh_cidrs_make_nothing_where_nothing_was_launched(rig, shared_login):
    rig.connect(ssh_cidrs=("203.0.113.0/24",)).apply_ssh_cidrs(rig.region, OWNER)
    assert rig.everything() == []


def checks(rig, user):
    disk = DiskRequest(OWNER, "data", rig.region, rig.zones[0], 10)
    disks = [disk] if user.capabilities.volumes else []
    return [user.cloud.check_login(), *user.cloud.check_region(rig.region, [user.request()], disks)]


def test_the_documented_policy_fails_no_check_and_checking_changes_nothing(rig, user):
    found = checks(rig, user)
    assert [check for check in found if check.outcome == "failed"] == []
    topics = {"login", "permission", "image", "network"} if has(rig.backend, "networks") else {"login"}
    assert {check.topic for check in found} >= topics
    assert (rig.changes(), rig.everything()) == ([], [])


@pytest.mark.needs(sdk="")
@pytest.mark.parametrize(("fault", "outcome"), [("unauthenticated", "failed"), ("fail", "unknown")])
def test_a_login_that_does_not_pass_has_a_fix(rig, cloud, fault, outcome):
    rig.inject(fault, times=None)
    check = cloud.check_login()
    assert (check.topic, check.outcome) == ("login", outcome) and check.detail and check.fix


@pytest.mark.needs("identity")
def test_no_permission_passes_where_every_call_is_denied(rig, user):
    user.cloud.check_login()
    rig.inject("deny", times=None)
    found = [check for check in checks(rig, user) if check.topic == "permission"]
    assert found and all(check.outcome != "passed" and check.fix for check in found)
