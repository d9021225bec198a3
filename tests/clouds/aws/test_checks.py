"""What `gpufleet doctor` learns of an AWS account."""

import pytest

from gpufleet.clouds.aws.adapter import AwsCloud
from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.aws.checks.key import check_key
from gpufleet.clouds.aws.checks.launches import check_launch
from gpufleet.clouds.aws.checks.network import check_network
from gpufleet.model.cloud import DiskRequest, Network
from tests.rigs.aws.policy import documented_policy
from tests.rigs.cloud_user import OWNER

SSH = {"IpProtocol": "tcp", "FromPort": 20, "ToPort": 30, "IpRanges": [{"CidrIp": "10.0.0.0/8"}]}


def doubts(rig, user, **settings):
    """Checks a stack that uses everything, and returns the findings that don't pass."""
    offer = rig.offer(rig.cluster_type, spot=True)
    launch = user.request(offer=offer, cluster=True, node_identity="trainer", zone="")
    cloud = AwsCloud(Api(rig.account(kms_keys={"*": rig.kms_key}, **settings)))
    found = cloud.check_region(
        rig.region, [launch], [DiskRequest(OWNER, "data", rig.region, rig.zones[0], 10)]
    )
    assert (rig.changes(), rig.everything()) == ([], []) and len(found) <= 12
    assert all(bool(check.fix) == (check.outcome != "passed") for check in found)
    return [check for check in found if check.outcome != "passed"]


def outcomes(checks):
    return [(check.topic, check.outcome) for check in checks]


@pytest.mark.parametrize("managed", [False, True])
def test_a_correct_account_passes_everything(rig, user, managed):
    assert doubts(rig, user, managed_network=managed) == []


def test_each_missing_permission_is_named(rig, user):
    missing = ["ec2:AllocateAddress", "ec2:DescribeTags", "ec2:TerminateInstances", "ec2:DeleteVolume"]
    rig.policy = documented_policy(without=[*missing, "ec2:GetConsoleOutput"])
    dry, optional, simulated = doubts(rig, user)
    assert outcomes([dry, simulated, optional]) == [("permission", "failed")] * 3
    assert dry.detail == f"denied: {', '.join(missing[:2])}"
    assert simulated.detail == f"denied: {', '.join(sorted(missing[2:]))}"
    assert optional.detail.startswith("denied: ec2:GetConsoleOutput; launches work without it")


def test_what_doctor_may_not_ask_is_unknown(rig, user):
    rig.policy = [each for each in documented_policy() if each["Sid"] != "OnlyForDoctor"]
    found = doubts(rig, user)
    assert outcomes(found) == [
        (topic, "unknown") for topic in ("permission", "identity", "network", "kms-key")
    ]
    assert "ec2:TerminateInstances" in found[0].detail


def test_a_condition_that_the_simulator_cannot_fill_is_unknown(rig, user):
    rig.policy = documented_policy(without=["ec2:StopInstances"])
    condition = {"StringEquals": {"aws:SourceVpc": "vpc-1"}}
    rig.policy.append(
        {"Effect": "Allow", "Action": "ec2:StopInstances", "Resource": "*", "Condition": condition}
    )
    [check] = doubts(rig, user)
    assert check.detail == "not checked: ec2:StopInstances; the answer depends on aws:SourceVpc"


def test_the_login_says_whose_it_is_or_that_it_fails(rig, cloud):
    rig.inject("unauthenticated")
    bad, good = cloud.check_login(), cloud.check_login()
    assert (bad.outcome, good.outcome, good.detail) == ("failed", "passed", rig.caller_arn())


def test_a_launchs_image_permission_and_profile_are_told_apart(rig, user):
    api = Api(rig.account())

    def check(**changes):
        found = check_launch(api, user.request(**{"node_identity": "trainer"} | changes))
        return [each.outcome for each in found], found[-1].fix

    assert check(image="ami-0")[0] == ["failed", "unknown", "unknown"]
    assert check(node_identity="nobody")[0] == ["passed", "passed", "failed"]
    rig.may_pass_identity = False
    assert check() == (["passed", "passed", "failed"], "Allow iam:PassRole on that profile's role.")
    rig.policy = documented_policy(without=["ec2:RunInstances"])
    assert check()[0] == ["passed", "failed", "unknown"]


@pytest.mark.parametrize(
    ("route", "public", "private"),
    [
        ({"GatewayId": "igw-1"}, "passed", "failed"),
        ({"NatGatewayId": "nat-1"}, "failed", "passed"),
        ({"NatGatewayId": "nat-1", "State": "blackhole"}, "failed", "failed"),
        ({"TransitGatewayId": "tgw-1"}, "unknown", "unknown"),
    ],
)
def test_a_subnets_route_must_suit_public_ips(rig, route, public, private):
    networks = {rig.region: Network((rig.add_subnet(rig.zones[0], route=route),))}
    for public_ips, outcome in ((True, public), (False, private)):
        api = Api(rig.account(networks=networks, public_ips=public_ips))
        assert outcomes(check_network(api, rig.region, False)) == [("network", outcome)]


def test_a_region_with_no_default_vpc_fails(rig):
    rig.default_vpc = False
    assert outcomes(check_network(Api(rig.account()), rig.region, False)) == [("network", "failed")]


def test_the_users_security_group_must_admit_ssh_and_for_a_cluster_itself(rig):
    subnet, name = rig.add_subnet(rig.zones[0]), rig.add_security_group(rig.region)
    api, group = Api(rig.account(networks={rig.region: Network((subnet,), (name,))})), rig.helper_by_id[name]
    members = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": name}]}

    def finding(cluster):
        check = check_network(api, rig.region, cluster)[-1]
        return f"{check.outcome}: {check.detail}"

    group.extra["ingress"].append(members)
    assert finding(False) == "failed: no rule admits SSH from outside"
    group.extra["ingress"].append(SSH)
    assert finding(False) == "passed: SSH is admitted from 10.0.0.0/8" and "EFA" in finding(True)
    group.extra["egress"].append(members)
    assert finding(True).startswith("passed")
    group.extra["vpc"] = "vpc-other"
    assert finding(False) == f"failed: the subnets' VPC has no {name}"


def test_a_key_must_be_in_the_region_enabled_and_usable(rig):
    api = Api(rig.account(kms_keys={"*": rig.kms_key}))
    assert check_key(api, rig.regions[1]).outcome == "failed"
    rig.key_users = "ec2"
    assert check_key(api, rig.region).outcome == "unknown"
    rig.key_state = "Disabled"
    assert check_key(api, rig.region).outcome == "failed"
