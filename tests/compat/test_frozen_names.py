"""The names and ids by which a stack knows its things again. Each value is as it was first released."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pulumi
import pytest

from gpufleet.clouds import container_boot
from gpufleet.clouds.marks import marked_machine, marks_of
from gpufleet.clouds.runpod import pods
from gpufleet.convert.containers import DEFAULT_GPU_IMAGE, digest_of_container
from gpufleet.hosts import task_ssh, uploads
from gpufleet.model.access import Hop, Route, stack_key
from gpufleet.model.cloud import Container, LaunchRequest, Machine, Ref
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.members import member_name
from gpufleet.model.nodes import Node, holder
from gpufleet.model.offers import Offer, Reservation
from gpufleet.model.orders import Order
from gpufleet.model.repos import commit_in, digest_with_commit
from gpufleet.model.runs import Allocation, Run
from gpufleet.model.tasks import Share, Upload
from gpufleet.model.workloads import Workload
from gpufleet.planning.capacity.failover import Attempt, LaunchCandidate
from gpufleet.planning.jobs.tasks import task_labels
from gpufleet.shim import claims, drain, pod, service
from gpufleet.shim import tasks as shim_tasks
from gpufleet.shim.folder import Folder
from gpufleet.spec.images import DEFAULT_PYTHON
from pulumi_gpufleet.wiring.context import _salted_container
from pulumi_gpufleet.wiring.secret_env import with_env_secrets_named
from tests.shim.hosts import HOLDER, LocalHost, task

OWNER = "0123456789ab"
OFFER = Offer(
    "aws", "us-east-1", "p5.48xlarge", Shape(192, 1, (Gpu("nvidia", "H100", 1),) * 8, disk_gb=100), 9
)
ROUTE = Route(Hop("GPU.example", "me"), Hop("jump.example", "you", 2222))


def test_a_route_is_its_addresses_and_ports():
    assert ROUTE.identity == "gpu.example:22 via jump.example:2222"
    assert Route(ROUTE.target).identity == "gpu.example:22"
    assert Route().identity == "this machine"


def test_a_node_is_its_machine_or_else_its_route():
    machine = Machine(Ref("aws", "r", "z", "i-1"), OWNER, "train", 3, "", "", "", "running", "me", 0)
    assert machine.name == "train-3"
    assert Node("train-3", "train", route=ROUTE, machine=machine, offer=OFFER).uid == "aws:i-1"
    assert Node("train-3", "train", offer=OFFER).uid == "planned:train-3"
    assert Node("lab-0", "lab", route=ROUTE).uid == "gpu.example:22 via jump.example:2222"


def test_offer_keys():
    assert OFFER.key == "a7ab03ebdc"
    assert replace(OFFER, shape=Shape(2, 1)).key == "98cd06806c"


def test_launch_tokens():
    def token(offer):
        attempt = Attempt.of(dict.fromkeys((0, 3), LaunchCandidate(0, offer, "us-east-1a")))
        return attempt.token(OWNER, Order("train", generation=2), 1)

    held = Reservation("cr-1", "aws", "us-east-1", "us-east-1a", "p5.48xlarge", "active", 2, 2)
    assert token(replace(OFFER, spot=True)) == "c5f54560d8839ff1892947f49ff6ebf1"
    assert token(replace(OFFER, reservation=held)) == "4efc13030f3551caadb229c59ac22024"


def test_task_ids_and_labels():
    rank = Allocation("train-0", "aws:i-1", Share((0,), (), (), 1), ("data", "logs"), fleet_env="e1")
    run = Run("tune", "f1", (rank, rank), serial=7)
    assert run.task_id(1) == "tune-7-1"
    assert task_labels(run, 1) == {
        "serial": "7",
        "rank": "1",
        "ranks": "2",
        "fingerprint": "f1",
        "fleet_env": "e1",
        "volumes": '["data", "logs"]',
    }


def test_the_names_of_members():
    assert member_name("sweep", {"SEED": "3", "LR": "1e-4"}) == "sweep/LR=1e-4,SEED=3"
    assert member_name("s", {"a": "", "B": "x/y, z=%~é", "C": "+1:2@_."}) == (
        "s/B=x%2Fy%2C%20z%3D%25%7E%C3%A9,C=+1:2@_.,a="
    )
    assert member_name("s", {"A": "x" * 118}) == f"s/A={'x' * 118}"
    assert member_name("s", {"A": "x" * 119}) == f"s/A={'x' * 101}~800ad541a8b5b9a2"


def test_holders_and_the_name_of_a_stacks_key():
    assert holder(OWNER, "train-0") == "0123456789ab/train-0"
    assert stack_key(OWNER) == "stack-0123456789ab"


def test_the_name_of_a_secret_in_env():
    async def named():
        return await with_env_secrets_named({"jobs": {"tune": {"env": {"KEY": pulumi.Output.secret("x")}}}})

    assert asyncio.run(named())["jobs"]["tune"]["env"] == {"KEY": "${{ secrets.env-536a50bf8675d269 }}"}


def test_the_digest_of_a_jobs_files(tmp_path):
    (tmp_path / "notes").write_text("text")
    (tmp_path / "run").touch(0o700)
    (tmp_path / "link").symlink_to("notes")
    digest = uploads.digest([Upload(str(tmp_path), "code")])
    assert digest == "be2d3f691b351ae22806f6fcdc5ec792f1321edcc48c8690b14cd02baf9d3d0a"


def test_the_digest_of_files_with_a_remote_repo():
    commit, stored = "c" * 40, f"{'c' * 40}-be2d3f691b351ae22806f6fcdc5ec792"
    assert digest_with_commit("be2d3f691b351ae22806f6fcdc5ec792f1321edcc48c8690", commit) == stored
    assert commit_in(stored) == commit


def test_the_python_that_a_fingerprint_leaves_out():
    assert DEFAULT_PYTHON == "3.12"


@pytest.mark.slow
def test_the_command_and_login_that_ssh_configurations_hold(tmp_path):
    arguments = [OWNER, "box-7-0", "ssh-ed25519", "AAAA"]
    assert task_ssh.server_argv(OWNER, "box-7-0", "ssh-ed25519 AAAA comment")[4:] == arguments
    assert (task_ssh.login_name(True, "me"), task_ssh.login_name(False, "me")) == ("gpufleet", "me")
    with closing(LocalHost(tmp_path)) as host:
        host.install(HOLDER)
        host.start(replace(task("box-7-0", "sleep 60"), owner=OWNER))
        argv = ["/bin/sh", host.home / ".gpufleet/.shim.sshd", *arguments]
        assert subprocess.run(argv, input=b"", capture_output=True).stdout.startswith(b"SSH-2.0-")
        (admitted,) = host.task_folder("box-7-0").glob("ssh/keys-*")
        assert admitted.read_text() == "ssh-ed25519 AAAA\n"


def test_the_marks_of_a_machine_and_the_digest_of_its_workload():
    workload = Workload(digest_of_container(Container("team/trainer:1", "me", "any", (8000,))), ("a", "b"))
    offer = Offer("verda", "FIN-01", "CPU.4V", Shape(4, 16384, disk_gb=100), 1.0)
    tags = {"gpufleet-stack": "lab-dev"}
    request = LaunchRequest(OWNER, "pool", (3,), "f" * 32, offer, "", "", tags, workload=workload.digest)
    marks = {
        "gpufleet-owner": OWNER,
        "gpufleet-fleet": "pool",
        "gpufleet-stack": "lab-dev",
        "gpufleet-launch": f"3:{'f' * 32}:7a66d7a275:1800000000:100:fcd467e8f21eb7c5:root",
    }
    assert marks_of(request, "root", 1800000000.5) == marks
    ref = Ref("verda", "FIN-01", "", "id")
    assert marked_machine(ref, marks, instance_type="CPU.4V", state="running") == Machine(
        ref, OWNER, "pool", 3, "f" * 32, "CPU.4V", offer.key, "running", "root", 1800000000,
        disk_gb=100, stack="lab-dev", workload=workload.digest,
    )  # fmt: skip


def test_what_a_pods_boot_leaves_for_any_later_shim(tmp_path):
    assert (pod.IMAGE_FILE, pod.VOLUME_FOLDER) == ("/etc/gpufleet/pod/image.json", "/gpufleet-volume")
    save = ["sh", "-c", '"$0" -c "$1" image.json $$ HIDDEN; true', sys.executable, container_boot._SAVE_IMAGE]
    subprocess.run(save, cwd=tmp_path, env={"A": "b=c", "HIDDEN": "key"}, check=True)
    saved = json.loads((tmp_path / "image.json").read_text())
    assert saved == {"env": {"A": "b=c"}, "working_dir": str(tmp_path)}


def test_the_variables_that_hold_a_pods_marks():
    names = ("OWNER", "FLEET", "STACK", "LAUNCH", "REGION", "TYPE")
    assert {f"GPUFLEET_MARK_{name}" for name in names} <= set(pods._VARIABLES.values())


def test_the_salted_digest_of_a_container():
    assert _salted_container("fcd467e8f2", "salt") == "da418149d2"
    assert _salted_container(digest_of_container(Container(DEFAULT_GPU_IMAGE)), "salt") == "0000000000"


def test_the_shims_unit_folder_and_container_names():
    folder = Folder("/home/me/.gpufleet")
    task = shim_tasks.Task.named(folder, OWNER, "tune-7-1")
    assert service.unit_name(folder) == "gpufleet-shim-fd25c2a295cf2c5e.service"
    assert str(task.path) == "/home/me/.gpufleet/tasks/tune-7-1.f5b062073f059374"
    assert task.unique_name == "gpufleet-4a3104afdd2c87d7"


def test_the_name_of_a_drains_notice(monkeypatch):
    """The first release has none, but shims of any two later ones read each other's."""
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "lab-1", "", "", "")))
    notice = drain.notice_of(Folder("/home/me/.gpufleet"), {"by": "ada", "at": 1800000000.25})
    assert str(notice) == "/var/tmp/gpufleet-drain-c49e095aa76e329f-fd25c2a295cf2c5e-1800000000250000"


def test_the_name_of_a_claim_on_a_gpu():
    (claim,) = claims.take([{"index": 0, "vendor": "nvidia", "uuid": "GPU-frozen", "bus": "none"}], OWNER)
    with claim:
        name = os.fsdecode(claim.getsockname())
    assert (
        re.sub(r"[0-9a-f]{16}$", "RANDOM", name)
        == "\x00gpufleet-gpu-9da4c26979188dbe-e3bce473e5b593d0-RANDOM"
    )
