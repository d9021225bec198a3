"""`ssh_cidrs`, `kms_key`, `startup_script`, tags and names."""

import base64
import gzip
import random
import subprocess

import pytest
import yaml

from gpufleet.clouds.aws.adapter import AwsCloud, connect
from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.catalog.search import find_reservations
from gpufleet.clouds.errors import AccessDenied, CloudError
from gpufleet.model.desired import CloudFleet
from gpufleet.model.requirements import Filters
from gpufleet.spec.company_rules import MAX_CIDRS, MAX_SCRIPT_BYTES
from tests.rigs.aws.launch import user_data
from tests.rigs.aws.policy import documented_policy
from tests.rigs.cloud_user import OWNER
from tests.rigs.memory_cloud import FakeClock

WORLD, OFFICE, VPN, V6 = "0.0.0.0/0", "203.0.113.0/24", "198.51.100.7/32", "2001:db8::/32"


def admitted(rig):
    [group] = rig.security_groups(rig.region)
    ssh = [rule for rule in group.extra["ingress"] if rule.get("FromPort") == 22]
    sources = [each for rule in ssh for value in rule.values() if isinstance(value, list) for each in value]
    return {name for source in sources for name in source.values()}


def edit(rig, monkeypatch, *cidrs):
    """Applies the ranges, and returns who was admitted after each call that changed that."""
    steps, serve = [admitted(rig)], rig._run

    def run(*args):
        reply = serve(*args)
        steps.extend([admitted(rig)] if admitted(rig) != steps[-1] else [])
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(rig, "_run", run)
        connect(rig.account(ssh_cidrs=cidrs or None)).apply_ssh_cidrs(rig.region, OWNER)
    return steps[1:]


def test_an_edit_shuts_the_old_out_before_it_lets_the_new_in_and_drops_nobody_else(rig, user, monkeypatch):
    user.launch()
    assert edit(rig, monkeypatch, OFFICE, V6) == [{WORLD, OFFICE}, {OFFICE}, {OFFICE, V6}]
    assert edit(rig, monkeypatch, VPN, V6) == [{V6}, {VPN, V6}]
    assert edit(rig, monkeypatch, VPN, V6) == []
    assert edit(rig, monkeypatch)[-1] == {WORLD}
    [group] = rig.security_groups(rig.region)
    assert {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group.id}]} in group.extra["ingress"]


def test_the_longest_list_can_be_narrowed_within_a_groups_60_rules(rig, user, monkeypatch):
    old, new = ([f"10.{n}.0.0/{bits}" for n in range(MAX_CIDRS)] for bits in (16, 24))
    user.cloud = connect(rig.account(ssh_cidrs=tuple(old)))
    user.launch()
    assert admitted(rig) == set(old) and edit(rig, monkeypatch, *new)[-1] == set(new)


def test_a_rule_made_by_hand_stays_until_ssh_cidrs_is_set(rig, user):
    user.launch()
    ssh = rig.security_groups(rig.region)[0].extra["ingress"][0]
    ssh["PrefixListIds"] = [{"PrefixListId": "pl-1"}]
    del ssh["IpRanges"]
    for cidrs, expected in ((None, {"pl-1"}), ((OFFICE,), {OFFICE})):
        connect(rig.account(ssh_cidrs=cidrs)).launch(user.request())
        assert admitted(rig) == expected


def test_no_machine_is_launched_into_a_group_that_may_not_be_narrowed(rig, user):
    user.launch()
    rig.policy = documented_policy(without=["ec2:RevokeSecurityGroupIngress"])
    with pytest.raises(AccessDenied, match="ec2:RevokeSecurityGroupIngress"):
        connect(rig.account(ssh_cidrs=(OFFICE,))).launch(user.request())
    assert len(rig.machines()) == 1


def test_the_key_encrypts_root_disks_and_volumes(rig, user):
    user.cloud = connect(rig.account(kms_keys={rig.region: rig.kms_key, "*": "alias/other"}))
    user.launch(), user.disk()
    assert [disk.extra["key"] for disk in (rig.machines()[0].extra["root"], *rig.disks())] == [
        rig.kms_key
    ] * 2


def test_a_bad_key_is_named_when_it_ends_an_accepted_machine_or_volume(rig, user):
    rig.hidden_polls, rig.key_users = 0, "nobody"
    user.cloud = AwsCloud(Api(rig.account(kms_keys={"*": rig.kms_key}), FakeClock()))
    assert user.launch()[0].state == "pending"
    [machine] = user.cloud.machines(rig.region, OWNER)
    assert machine.misconfigured and f"kms_key {rig.kms_key} is in us-east-1" in machine.reason
    with pytest.raises(CloudError, match=f"can't encrypt.*kms_key {rig.kms_key}"):
        user.disk()


@pytest.mark.parametrize(("key", "state"), [("alias/typo", "Enabled"), (None, "Disabled")])
def test_no_volume_is_made_with_a_key_that_kms_calls_unusable(rig, user, key, state):
    rig.key_state = state
    user.cloud = AwsCloud(Api(rig.account(kms_keys={"*": key or rig.kms_key}), FakeClock()))
    with pytest.raises(CloudError, match=r"Check that backends\.aws\.kms_key"):
        user.disk()
    assert rig.calls_to("create_disk") == []


def test_a_key_that_may_not_be_described_still_serves(rig, user):
    rig.policy = documented_policy(without=["kms:DescribeKey"])
    user.cloud = connect(rig.account(kms_keys={"*": rig.kms_key}))
    assert user.disk().encrypted


@pytest.mark.parametrize(
    ("backends", "fleets", "state"),
    [({}, {"*": "ami-1"}, "active"), ({"*": "ami-1"}, {}, "active"), ({"other": "ami-1"}, {}, "unusable")],
)
def test_a_reservation_for_another_linux_takes_an_image_of_the_users(rig, backends, fleets, state):
    held = rig.add_reservation(extra={"platform": "Ubuntu Pro"})
    fleet = CloudFleet("f", filters=Filters(reservations=(held.id,)), images=fleets)
    account = rig.account(images=backends, regions=(rig.region,))
    assert [each.state for each in find_reservations(fleet, [account], {"aws": connect(account)})] == [state]


def script_of(rig):
    [file] = yaml.safe_load(user_data(rig.calls_to("launch")[-1].params))["write_files"]
    assert file["path"].startswith("/var/lib/cloud/scripts/per-boot/") and file["encoding"] == "gz+b64"
    return gzip.decompress(base64.b64decode(file["content"])), int(file["permissions"], 8)


@pytest.mark.parametrize("script", ["[[ a ]] && echo 'é: \"$x\" 🚀'", "#!/bin/sh\necho 'é: \"$x\" 🚀'"])
def test_a_startup_script_runs_as_it_was_written(rig, user, tmp_path, script):
    request = user.request(startup_script=script)
    user.cloud.launch(request)
    content, mode = script_of(rig)
    (path := tmp_path / "script").write_bytes(content)
    path.chmod(mode)
    assert subprocess.check_output([path]).decode() == 'é: "$x" 🚀\n'
    assert rig.machines()[0].public_key == request.public_key


def test_the_longest_script_fits_in_user_data_however_random(rig, user):
    script = "".join(map(chr, random.Random(0).choices(range(1, 128), k=MAX_SCRIPT_BYTES)))
    user.launch(startup_script=script)
    assert script.encode() in script_of(rig)[0]


def test_any_tag_that_aws_allows_can_be_set_and_removed(rig, cloud, user):
    tags = {"corp:owner": "Zoë <a&b> *", "k" * 128: "v" * 256, "empty": ""}
    [machine] = user.boot(tags=tags)
    assert tags.items() < rig.machines()[0].tags.items()
    cloud.retag([machine.ref], {}, list(tags))
    assert not tags.keys() & rig.machines()[0].tags.keys()


@pytest.mark.parametrize(
    ("slots", "tags", "names", "calls"),
    [
        ((3,), {}, ["train-3"], 0),
        (range(8), {}, [f"train-{slot}" for slot in range(8)], 8),
        (range(9), {}, ["train"] * 9, 0),
        ((0, 1), {"Name": "mine"}, ["mine"] * 2, 0),
    ],
)
def test_a_launch_of_up_to_eight_names_its_machines(rig, user, slots, tags, names, calls):
    rig.raise_quotas().hidden_polls = 0
    user.boot(slots=tuple(slots), tags=tags)
    assert [machine.tags["Name"] for machine in rig.machines()] == names
    assert len(rig.calls_to("CreateTags")) == calls


def test_a_name_waits_until_the_machine_shows_and_never_fails_its_launch(rig, cloud, user):
    rig.hidden_polls = 1
    assert len(cloud.launch(user.request(3))) == 3 and cloud.machines(rig.region, OWNER) == []
    rig.inject("throttle", "CreateTags", skip=2)
    assert len(cloud.finish_boot(user.live())) == 3
    assert [machine.tags["Name"] for machine in rig.machines()] == ["train-0", "train-1", "train"]
