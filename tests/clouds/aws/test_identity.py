"""Launches with an instance profile, and what only AWS does about stopping."""

import pytest

from gpufleet.clouds.aws.adapter import AwsCloud
from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.errors import CloudError
from tests.rigs.memory_cloud import FakeClock

ARN = "arn:aws:iam::123456789012:instance-profile/trainer"


def test_only_a_launch_with_a_profile_lets_containers_reach_the_metadata_service(rig, user):
    for profile in ("", "trainer", ARN):
        user.launch(node_identity=profile)
    plain, *others = (call.params for call in rig.calls_to("launch"))
    assert plain["MetadataOptions"] == {"HttpTokens": "required", "HttpEndpoint": "enabled"}
    assert "IamInstanceProfile" not in plain
    assert [params["MetadataOptions"] for params in others] == [
        {**plain["MetadataOptions"], "HttpPutResponseHopLimit": 2}
    ] * 2
    assert [made.identity for made in rig.machines()] == ["", ARN, ARN]


def test_a_new_profile_is_waited_for_and_a_wrong_one_is_named(rig, user):
    user.cloud = AwsCloud(Api(rig.account(), clock := FakeClock()))
    rig.unseen_profiles = {"new": 3, "typo": 1000}
    assert len(user.launch(node_identity="new")) == 1 and 0 < clock.elapsed < 10
    with pytest.raises(CloudError, match=r"^iam_instance_profile: AWS still refuses 'typo'") as raised:
        user.launch(node_identity="typo")
    assert type(raised.value) is CloudError and len(rig.machines()) == 1


def test_a_spot_instance_cannot_be_stopped_and_holds_up_no_other(rig, cloud, user):
    machines = user.boot(offer=rig.offer(spot=True)) + user.boot(slots=(1,))
    with pytest.raises(CloudError, match="can't stop the Spot Instance"):
        cloud.stop([machine.ref for machine in machines])
    assert [machine.state for machine in user.live()] == ["running", "stopped"]
