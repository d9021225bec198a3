import base64
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.clouds.aws.adapter import AwsCloud, connect
from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.aws.tags import slot_at, slot_tags
from gpufleet.clouds.errors import AccessDenied, CloudError, NoCapacity, NoQuota, OutcomeUnknown, TokenSpent
from gpufleet.model.cloud import Network
from tests.rigs.cloud_state import MachineType
from tests.rigs.cloud_user import OWNER
from tests.rigs.memory_cloud import FakeClock

OWN_IMAGE = "ami-000000000000000d1"


def sent(rig):
    return rig.calls_to("launch")[-1].params


@settings(max_examples=30)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=150, unique=True))
def test_slot_tags_hold_any_slots_in_any_order(slots):
    tags = slot_tags(slots)
    assert [slot_at(tags, index) for index in range(len(slots) + 1)] == [*slots, -1]


@pytest.mark.slow
def test_scattered_slots_spill_into_more_tags_of_one_launch(rig, user):
    rig.raise_quotas()
    slots = tuple(range(1000, 1120, 2))
    user.boot(slots=slots)
    rig.page_size = 25
    assert tuple(machine.slot for machine in user.live()) == slots
    assert len(rig.calls_to("launch")) == 1 and "gpufleet-slots-2" in rig.machines()[0].tags


def test_a_machine_with_edited_tags_is_still_listed(rig, user):
    user.boot()
    rig.machines()[0].tags |= {"gpufleet-slots": "x", "gpufleet-disk-gb": "big"}
    assert [(machine.slot, machine.disk_gb) for machine in user.live()] == [(-1, None)]


def test_too_many_tags_are_refused_before_anything_is_made(rig, user):
    with pytest.raises(CloudError, match="Remove 3 from `tags`"):
        user.launch(tags={f"t{n}": "" for n in range(45)})
    assert rig.changes() == []


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [False, True])
def test_an_up_of_64_nodes_takes_at_most_30_calls_even_with_nothing_cached(rig, user, cluster):
    rig.raise_quotas().boot_polls = 3
    for _ in range(2):
        cloud = connect(rig.account())
        cloud.machines(rig.region, OWNER)
        cloud.availability(rig.region, [rig.offer(kind) for kind in rig.types.values()])
        cloud.limits(rig.offer(rig.dear_gpu_type), rig.zones[0], cluster)
    user.live()
    machines = user.launch(64, **(user.cluster(rig.dear_gpu_type) if cluster else {}))
    while not machines or any(machine.state == "pending" for machine in machines):
        machines = user.cloud.finish_boot(user.live())
    assert len([machine for machine in machines if machine.public_ip]) == 64 and len(rig.calls) <= 30


def test_a_node_is_locked_down_and_its_parts_are_tagged(rig, cloud, user):
    key = "ssh-rsa AAAA it's: \"#$(reboot)"
    [machine] = user.boot(public_key=key, tags={"team": "a"})
    assert yaml.safe_load(base64.b64decode(sent(rig)["UserData"])) == {"ssh_authorized_keys": [key]}
    assert sent(rig)["MetadataOptions"]["HttpTokens"] == "required"
    [made], [group] = rig.machines(), rig.helpers()
    root = made.extra["root"]
    assert (root.type, root.encrypted) == ("gp3", True)
    ssh, members = group.extra["ingress"]
    assert (ssh["FromPort"], ssh["ToPort"]) == (22, 22)
    assert members == {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group.id}]}
    cloud.retag([machine.ref], {"team": "b"}, [])
    assert made.tags == root.tags == made.extra["interfaces"][0].tags and root.tags["team"] == "b"


def test_a_security_group_deleted_behind_our_back_is_made_again(rig, cloud, user):
    cloud.terminate([user.boot()[0].ref])
    rig.helper_by_id.clear()
    request = user.request()
    with pytest.raises(OutcomeUnknown):
        cloud.launch(request)
    assert len(cloud.launch(request)) == len(rig.helpers()) == 1


@pytest.mark.parametrize(
    ("kind", "image"),
    [
        (MachineType("g6.xlarge", 4, 16, 1, 1, "L4", 24), "a2"),
        (MachineType("g5g.xlarge", 4, 8, 1, 1, "T4G", 16, "arm"), "b1"),
        (MachineType("p3.2xlarge", 8, 61, 1, 1, "V100", 16), "c1"),
    ],
)
def test_the_newest_image_that_suits_the_machine_is_used(rig, user, kind, image):
    user.boot(offer=rig.offer(kind, disk_gb=10))
    assert sent(rig)["ImageId"].endswith(image) and user.live()[0].disk_gb == 40


def test_an_image_of_the_users_keeps_its_root_device_and_its_architecture(rig, user):
    user.launch(image=OWN_IMAGE)
    assert [disk["DeviceName"] for disk in sent(rig)["BlockDeviceMappings"]] == ["/dev/xvda"]
    with pytest.raises(NoCapacity, match="is for x86_64"):
        user.launch(offer=rig.offer(replace(rig.cpu_type, arch="arm")), image=OWN_IMAGE)
    with pytest.raises(CloudError, match="us-west-2 has no AMI ami-0"):
        user.launch(offer=rig.offer(region="us-west-2"), zone="us-west-2a", image="ami-0")


def test_existing_networks_limit_the_zones_and_are_left_alone(rig, user):
    subnet, group = rig.add_subnet(rig.zones[1]), rig.add_security_group(rig.region)
    user.cloud = connect(rig.account(networks={rig.region: Network((subnet,), (group,))}))
    assert user.cloud.availability(rig.region, [rig.offer()])[0].zones == rig.zones[1:]
    with pytest.raises(NoCapacity, match="no subnet"):
        user.launch()
    user.launch(zone=rig.zones[1])
    assert [(each["SubnetId"], each["Groups"]) for each in sent(rig)["NetworkInterfaces"]] == [
        (subnet, [group])
    ]
    assert [call.op for call in rig.changes()] == ["launch"]


def test_a_mistyped_subnet_is_named(rig):
    cloud = connect(rig.account(networks={rig.region: Network(("subnet-0",))}))
    with pytest.raises(CloudError, match=r"backends\.aws\.network: us-east-1 has no subnet subnet-0"):
        cloud.availability(rig.region, [rig.offer()])


def test_some_types_take_no_group_and_some_no_volume(rig, cloud):
    names = ("t3.large", "p3.2xlarge", "p3dn.24xlarge")
    checked = cloud.availability(rig.region, [rig.offer(MachineType(name, 2, 8, 1)) for name in names])
    assert [(each.clusterable, each.disk_types) for each in checked] == [
        (False, None),
        (True, ()),
        (True, None),
    ]


def test_a_lost_partial_launch_is_not_followed_by_a_full_one(rig, cloud, user):
    rig.set_capacity(rig.zones[0], rig.gpu_type.name, 2)
    rig.hidden_polls = 9
    rig.inject("lose", "launch", skip=1)
    request = user.request(3)
    with pytest.raises(OutcomeUnknown):
        cloud.launch(request)
    rig.capacity.clear()
    assert len(cloud.launch(request)) == len(rig.machines()) == 2


def test_a_batch_that_shows_in_part_is_returned_whole(rig, cloud, user):
    request = user.request(3)
    cloud.launch(request)
    rig.machines()[1].visible_at_poll = 99
    assert [machine.slot for machine in cloud.launch(request)] == [0, 1, 2] and len(rig.machines()) == 3


def test_a_token_stays_spent_once_its_machine_is_no_longer_listed(rig, cloud, user):
    request = user.request()
    rig.vanish(cloud.launch(request)[0].ref.id)
    with pytest.raises(TokenSpent):
        cloud.launch(request)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("g6.xlarge", [None]),
        ("p5.4xlarge", ["efa"]),
        ("p4d.24xlarge", ["efa"] + ["efa-only"] * 3),
        ("p5.48xlarge", (["efa"] + ["efa-only"] * 3) * 8),
        ("p6-b300.48xlarge", [None] + ["efa-only"] * 16),
    ],
)
def test_a_cluster_node_gets_its_types_efa_layout_and_one_address(rig, cloud, user, name, layout):
    [machine] = user.boot(**user.cluster(MachineType(name, 8, 32, 1)))
    assert [each.get("InterfaceType") for each in sent(rig)["NetworkInterfaces"]] == layout
    group, *addresses = rig.helpers()
    assert machine.public_ip and len(addresses) == (len(layout) > 1)
    assert any("UserIdGroupPairs" in rule for rule in group.extra["egress"]) == any(layout)
    rig.terminate_polls = 5
    cloud.terminate([machine.ref])
    assert rig.helpers() == [group]


def test_an_address_whose_node_was_taken_back_is_a_free_auxiliary_resource(rig, cloud, user):
    rig.preempt(user.boot(**user.cluster())[0].ref.id)
    assert [(each.kind, each.in_use) for each in cloud.aux_resources(rig.region, OWNER)] == [
        ("address", False),
        ("security-group", False),
    ]


@pytest.mark.parametrize(
    "details", [{"extra": {"block": True}}, {"own_placement": True, "extra": {"tenancy": "dedicated"}}]
)
def test_a_reservation_with_its_own_placement_gets_no_group_of_ours(rig, user, details):
    held = rig.add_reservation(**details)
    offer = user.reserved_offer(held)
    assert offer.reservation.own_placement
    assert offer.reservation.ends_at == held.ends_at - 1800 * ("block" in held.extra)
    [machine] = user.boot(**user.cluster(rig.gpu_type) | {"offer": offer})
    assert (machine.group, machine.reservation, machine.spot) == (None, held.id, False)


def test_an_interruptible_reservation_is_launched_into_by_its_market_type(rig, user):
    held = rig.add_reservation(extra={"interruptible": True})
    [machine] = user.boot(offer=user.reserved_offer(held))
    assert (machine.reservation, machine.spot) == (held.id, False)


@pytest.mark.parametrize(("name", "notice"), [("p5.48xlarge", 1800), ("p6e-gb200.36xlarge", 3600)])
def test_a_block_that_starts_later_has_its_dates_and_its_size(rig, cloud, name, notice):
    held = rig.add_reservation(MachineType(name, 8, 8, 1), 4, state="not-started", extra={"block": True})
    [found] = cloud.reservations([held.id], rig.regions)
    assert (found.state, found.total, found.starts_at) == ("not-started", 4, held.starts_at)
    assert found.ends_at == held.ends_at - notice


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        ("InsufficientCapacityOfANewKind", "There is too little.", NoCapacity),
        ("MaxIOPSLimitExceeded", "You have reached the limit.", NoQuota),
        ("InvalidParameterValue", "Invalid availability zone: [us-east-1a]", NoCapacity),
        ("InvalidParameterCombination", "The specified instance type is not eligible.", NoCapacity),
        ("InvalidBlockDeviceMapping", "The volume is too large.", CloudError),
        ("TagLimitExceeded", "There are too many tags.", CloudError),
    ],
)
def test_an_unknown_refusal_counts_against_a_place_if_it_names_one(rig, user, code, message, kind):
    rig.launch_refusals[rig.zones[0]] = (code, message)
    with pytest.raises(CloudError, match=code) as raised:
        user.launch()
    assert type(raised.value) is kind


def test_a_launch_after_a_listing_lists_again_only_for_a_token_that_may_have_machines(rig, cloud, user):
    cloud = AwsCloud(Api(rig.account(), FakeClock()))
    rig.set_capacity(rig.zones[0], rig.gpu_type.name, 1)
    rig.hidden_polls = 0
    theirs, ours = user.request(2), user.request(2, zone=rig.zones[1])
    user.cloud.launch(theirs)
    rig.capacity.clear()
    for request, listings in ((theirs, 2), (ours, 1), (ours, 2)):
        rig.calls.clear()
        cloud.machines(rig.region, OWNER)
        cloud.launch(request)
        assert len(rig.calls_to("machines")) == listings
    assert len(rig.machines()) == 3


def test_a_machine_that_an_open_reservation_absorbed_is_not_in_ours(rig, user):
    held = rig.add_reservation(extra={"open": True})
    assert (user.boot()[0].reservation, rig.machines()[0].reservation) == (None, held.id)


def test_a_reservation_for_another_platform_is_unusable(rig, user):
    found = user.reserved_offer(rig.add_reservation(extra={"platform": "Windows"})).reservation
    assert found.state == "unusable" and "Windows" in found.detail


@pytest.mark.parametrize("profile", [None, "absent"])
def test_missing_credentials_say_how_to_log_in(rig, cloud, monkeypatch, profile):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(AccessDenied, match="aws sso login"):
        cloud.machines(rig.region, OWNER)


def test_a_missing_permission_is_named(rig, user):
    rig.inject("deny", "launch")
    with pytest.raises(AccessDenied, match="permission ec2:RunInstances"):
        user.launch()
