"""Jobs on real pods, and a pod that restarts."""

import socket
import subprocess

import pytest

from gpufleet.hosts.probe import probe_hosts
from gpufleet.views.status import current_status
from tests.engine.stories import text_of
from tests.rigs.cloud import write_catalog
from tests.rigs.container_hosts import IMAGE, ContainerHosts
from tests.rigs.in_process_project import InProcessProject, SkippingClock
from tests.rigs.paper_stack import cloud_fleet, job
from tests.rigs.paper_workloads import stack_on
from tests.rigs.processes import wait_until
from tests.rigs.runpod import RunpodRig
from tests.rigs.runpod.rig import API_KEY
from tests.watch.paper_watch import PaperWatch

SERVE = """\
import socket
server = socket.create_server(("", 8000))
print("listening", flush=True)
server.accept()[0].sendall(open("notes.txt", "rb").read())
"""


@pytest.mark.root
def test_jobs_run_in_turn_on_a_pod_of_a_private_image(docker, registry, enter, tmp_path):
    rig = enter(RunpodRig())
    pods = enter(ContainerHosts(rig, docker, registry, tmp_path / "pods"))
    pods.push("OF_IMAGE=yes")
    registry.login = "me:hunter22"
    common = {
        "image": IMAGE,
        "registry_auth": {"username": "me", "password": "hunter22"},
        "resources": {"gpu": "L4:1"},
        "ports": [8000, "127.0.0.1::8001"],
    }
    first = {
        **common,
        "env": {"OF_JOB": "a b"},
        "files": ["notes.txt", "serve.py"],
        "volumes": ["data:/data"],
        "commands": ["cat /proc/[0-9]*/environ > /data/env; python3 serve.py > /data/said"],
    }
    second = {
        **common,
        "volumes": ["data:/mnt/data"],
        "commands": ["ls -d /data * /mnt/data/env > /tmp/seen 2>/dev/null; mv /tmp/seen /mnt/data"],
        "after": "first",
    }
    config = {
        "backends": {"runpod": rig.backend_config()},
        "catalog": write_catalog(tmp_path / "catalog", rig),
        "fleets": {"pool": {"nodes": "0..1", "resources": {"gpu": "L4:1"}}},
        "volumes": {"data": {"backend": "runpod", "region": rig.region, "size": "10GB"}},
        "jobs": {"first": first, "second": second},
    }
    clock = rig.clock = SkippingClock(pods.await_boots)
    project = enter(InProcessProject(tmp_path / "stack", config, env=rig.env(), clock=clock))
    (project.root / "notes.txt").write_text("hello")
    (project.root / "serve.py").write_text(SERVE)

    project.up()
    (pod,), (disk,) = rig.machines(), rig.disks()
    volume, mapped = pods.volume(disk.id), pod.extra["ports"][8000]
    assert set(registry.logins) == {"me:hunter22"} and pods.fetched == []
    assert text_of(volume / "said") == "listening\n"
    variables = (volume / "env").read_text()
    assert {"OF_IMAGE=yes", "OF_JOB=a b", "CUDA_VISIBLE_DEVICES=0"} <= set(variables.split("\0"))
    assert API_KEY not in variables and pod.extra["env"]["RUNPOD_API_KEY"] not in variables

    assert API_KEY not in repr(pod.extra)
    assert pods.run(pod.id, f"grep -rlsF {API_KEY[4:]} /etc /root /run /tmp; true") == ""

    assert project.nodes["pool-0"]["ports"] == {"8000": mapped}
    ((fleets, node),) = project.deployed.nodes.values()
    status = current_status(project.deployed, probe_hosts([node], fleets.keyring, 30), clock.now())[1]
    assert status["jobs"]["first"]["placements"][0]["ports"] == [
        {"container": 8000, "host": mapped, "address": None},
        {"container": 8001, "host": 8001, "address": "127.0.0.1"},
    ]
    with socket.create_connection((pod.address, mapped), 30) as connection:
        assert connection.recv(100) == b"hello"

    wait_until(lambda: (volume / "seen").exists() or project.up() is None, "the second job")
    assert text_of(volume / "seen") == "/mnt/data/env\n"

    box = {**common, "type": "dev-environment", "env": {"WHERE": "inside"}, "stop_duration": 1}
    project.config["jobs"]["box"] = box
    project.up()
    ssh = ["ssh", "-F", project.home / ".ssh/config", "box", "echo $WHERE $OF_IMAGE"]
    wait_until(
        lambda: (
            subprocess.run(ssh, input=b"", env=project.env, capture_output=True).stdout == b"inside yes\n"
        ),
        "a session",
    )
    assert rig.machines() == [pod]

    project.destroy()
    assert rig.everything() == [] and docker.containers() == []


@pytest.mark.root
@pytest.mark.parametrize("fault", ["tag", "password"])
def test_an_image_that_docker_cannot_pull_costs_one_pod_and_leaves_nothing(
    docker, registry, enter, tmp_path, fault
):
    rig = enter(RunpodRig())
    pods = enter(ContainerHosts(rig, docker, registry, tmp_path / "pods"))
    registry.login = "me:hunter22" if fault == "tag" else "me:other"
    registry.missing_tags = {"typo"}
    login = {"username": "me", "password": "hunter22"}
    image = IMAGE.replace(":1", ":typo") if fault == "tag" else IMAGE
    config = {
        "backends": {"runpod": rig.backend_config()},
        "catalog": write_catalog(tmp_path / "catalog", rig),
        "fleets": {"pool": {"nodes": "0..1", "resources": {"gpu": "L4:1"}}},
        "jobs": {"a": job(image=image, registry_auth=login)},
    }
    clock = rig.clock = SkippingClock(pods.await_boots)
    project = enter(InProcessProject(tmp_path / "stack", config, env=rig.env(), clock=clock))

    said = project.up(fails=True).text
    assert f"can't pull the image {image}" in said and "hunter22" not in said
    assert len(rig.calls_to("launch")) == 1 and rig.everything() == docker.containers() == []


def with_a_job(backend, tmp_path):
    stack = stack_on(backend, tmp_path)
    stack.config |= {"fleets": {"pool": cloud_fleet("0..1")}, "jobs": {"a": job(image="trainer")}}
    stack.up()
    (task,) = stack.tasks("a")
    return stack, task


def test_the_watcher_replaces_a_pod_that_comes_back_with_another_host_key(tmp_path):
    stack, lost = with_a_job("runpod", tmp_path)
    watch = PaperWatch(stack).start()
    lost.shim.silent = True
    watch.run(600, tick=30)
    assert (stack.machines("pool"), stack.purchases) == ([lost.shim], 1)

    lost.shim.silent, lost.shim.host_key = False, "new"
    watch.run(120, tick=10)
    (task,) = stack.tasks("a")
    assert stack.machines("pool") == [task.shim] != [lost.shim]
    assert any(event.startswith("node-lost") for event in watch.told), watch.told


def test_a_vm_with_another_host_key_is_kept_with_its_job(tmp_path):
    stack, task = with_a_job("verda", tmp_path)
    task.shim.host_key = "new"
    assert "has changed" in stack.up(fails=True).text
    assert (stack.machines("pool"), stack.tasks("a")) == ([task.shim], [task])
