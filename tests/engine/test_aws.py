import os
from pathlib import Path

import boto3
import pytest

from tests.engine.buying import bare, ids, live
from tests.engine.stories import alive, sleeper, starts, variables
from tests.rigs.aws.moto import Moto
from tests.rigs.cloud_state import MachineType
from tests.rigs.sshd import SshHost, free_port


@pytest.mark.root
def test_three_l4_nodes_run_a_job(aws, aws_hosts, cloud_project, tmp_path):
    job = sleeper(tmp_path, "train", "L4:1")
    project = cloud_project(
        aws, fleets={"l4": {"nodes": 3, "resources": {"gpu": "L4:1"}}}, jobs={"train": job}
    )
    project.config["backends"] = {"aws": {"regions": ["us-east-1"]}}
    total = "$2.40/h"
    if data := os.environ.get("GPUFLEET_DATA"):
        project.config["catalog"], total = Path(data, "catalog").resolve(), "$2.41/h"

    preview = project.preview().text
    assert preview.count("aws us-east-1a  g6.xlarge") == 3 and f"Total: 3 nodes, {total}" in preview
    assert aws.changes() == []

    project.up()
    assert [machine.instance_type for machine in aws.machines()] == ["g6.xlarge"] * 3
    assert len(aws.calls_to("launch")) == 1 and live(aws) == set(ids(project).values())
    assert f"${project.outputs['hourly_cost']:.2f}/h" == total
    assert variables(tmp_path, "train")["DSTACK_GPUS_NUM"] == "1"
    assert project.preview().steps == {}

    job["env"] = {"EPOCHS": "2"}
    assert project.up().steps_of("Launch", "Instance") == {}
    first, second = starts(tmp_path, "train", 2)
    assert not alive(first) and alive(second)

    project.destroy()
    assert aws.everything() == [] and not alive(second)


def test_a_fleet_lives_and_ends_on_plain_moto(aws, cloud_project, enter):
    moto = enter(Moto())
    ec2 = boto3.client("ec2", aws.region, endpoint_url=moto.url)
    images = ec2.describe_images(Owners=["amazon"])["Images"]
    image = next(each["ImageId"] for each in images if each["Architecture"] == "x86_64")
    fleet = bare(2)
    project = cloud_project(aws, fleets={"f": fleet})
    project.config["backends"] = {"aws": {"regions": [aws.region], "image": image}}
    project.env["AWS_ENDPOINT_URL"] = moto.url

    def running():
        found = ec2.describe_instances(Filters=[{"Name": "instance-state-name", "Values": ["running"]}])
        return {
            instance["InstanceId"]: {tag["Key"]: tag["Value"] for tag in instance["Tags"]}.get("team")
            for batch in found["Reservations"]
            for instance in batch["Instances"]
        }

    project.up()
    before = ids(project)
    assert running() == dict.fromkeys(before.values()) and len(before) == 2
    assert project.preview().steps == {}

    fleet |= {"nodes": 3, "tags": {"team": "a"}}
    project.up()
    assert before.items() < ids(project).items() and running() == dict.fromkeys(ids(project).values(), "a")

    project.destroy()
    groups = [group["GroupName"] for group in ec2.describe_security_groups()["SecurityGroups"]]
    assert (running(), groups, ec2.describe_volumes()["Volumes"]) == ({}, ["default"], [])
    assert aws.calls == []


@pytest.mark.root
def test_a_spot_arm_node_in_a_private_subnet_behind_a_jump_host(
    aws, aws_hosts, cloud_project, enter, tmp_path
):
    aws.other_types = (MachineType("g5g.xlarge", 4, 8, 0.4, 1, "T4", 16.0, "arm"),)
    gate = enter(SshHost(tmp_path / "gate"))
    subnet = aws.add_subnet(aws.zones[1])
    fleet = {"nodes": 1, "spot_policy": "spot", "resources": {"cpu": "arm:2..", "gpu": 1}}
    job = sleeper(tmp_path, "train", 1)
    job["resources"]["cpu"] = "arm:1.."
    project = cloud_project(aws, fleets={"f": fleet}, jobs={"train": job})
    project.config["backends"]["aws"] = {
        "regions": [aws.region],
        "network": {"subnets": [subnet]},
        "public_ips": False,
        "proxy_jump": gate.config(),
    }
    project.up()
    [machine] = aws.machines()
    assert (machine.spot, machine.extra["public"], machine.extra["subnet"].id) == (True, False, subnet)
    assert machine.extra["image"].architecture == "arm64"
    assert alive(*starts(tmp_path, "train")) and project.nodes["f-0"]["hostname"] == machine.private_address
    assert project.preview().steps == {}

    # With the jump host down, the machine must still go.
    gate.stop()
    project.destroy()
    assert aws.everything() == []


@pytest.mark.real_engine
def test_bad_credentials_and_a_missing_catalog_each_give_one_message(aws, cloud_project):
    project = cloud_project(aws, fleets={"f": bare(1)})
    aws.inject("unauthenticated", times=None)
    text = project.preview(fails=True).text.partition("Diagnostics:")[2]
    assert text.count("AuthFailure") == 1 and "aws sso login" in text

    aws.clear_faults()
    del project.config["catalog"]
    project.env["GPUHUNT_CATALOG_URL"] = f"http://127.0.0.1:{free_port()}"
    project.env["XDG_CACHE_HOME"] = str(project.home)
    text = project.preview(fails=True).text.partition("Diagnostics:")[2]
    assert text.count("Cannot get the aws price catalog") == 1 and "Set gpufleet:catalog" in text
