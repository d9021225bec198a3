"""What befalls pods, as a whole stack meets it. Only the engine and the hosts are stand-ins."""

import json

import pytest

from gpufleet.model.desired import Timeouts
from gpufleet.planning.nodes.booting import boot_seconds
from tests.rigs.cloud import write_catalog
from tests.rigs.in_process_project import InProcessProject
from tests.rigs.paper_hosts import PaperHosts
from tests.rigs.runpod.rig import API_KEY

pytestmark = pytest.mark.slow

IMAGE, PASSWORD = "registry.example.com/team/train:1", "hunter2-secret"
NO_SHELL = 'unable to start container process: exec: "/bin/sh": stat /bin/sh: no such file or directory'
FAILURES = {
    "manifest unknown": lambda rig, pod: rig.fail_pull(pod.id),
    "incorrect username": lambda rig, pod: rig.fail_pull(pod.id, "unauthorized: incorrect username"),
    "has no shell": lambda rig, pod: rig.fail_start(pod.id, NO_SHELL),
    "it has no sshd": lambda rig, pod: rig.keep_exiting(pod.id, "Reading package lists\nit has no sshd"),
}


@pytest.fixture
def hosts(rig):
    return PaperHosts(rig, rig.clock)


@pytest.fixture
def stack(rig, hosts, tmp_path):
    """A job with a private image, and a fleet that has eight offers to try."""
    login = {"username": "robot", "password": "${{ secrets.registry }}"}
    job = {"commands": ["train"], "resources": {"gpu": "1.."}, "image": IMAGE, "registry_auth": login}
    config = {
        "backends": {"runpod": rig.backend_config()},
        "catalog": str(write_catalog(tmp_path / "catalog", rig)),
        "fleets": {"pool": {"nodes": "0..1", "resources": {"gpu": "1.."}}},
        "jobs": {"a": job},
    }
    rig.private_images[IMAGE] = "robot", PASSWORD
    project = InProcessProject(tmp_path / "stack", config, clock=rig.clock, open_transport=hosts.connect)
    project.set_secret("secrets.registry", PASSWORD)
    return project


def failed_up(rig, stack):
    """Returns what the `up` said, and for how many seconds it ran."""
    began = rig.clock.now()
    said = stack.up(fails=True).text
    assert rig.calls_to("create_helper") and rig.everything() == [] and PASSWORD not in said
    return said, rig.clock.now() - began


@pytest.mark.parametrize("cause", FAILURES)
def test_an_image_that_the_logs_show_to_be_bad_costs_one_pod_and_no_timeout(rig, stack, cause):
    rig.on_pod = lambda pod: FAILURES[cause](rig, pod)
    said, seconds = failed_up(rig, stack)
    assert IMAGE in said and cause in said
    assert len(rig.calls_to("launch")) == 1 and seconds < 120


def test_a_pull_that_never_ends_costs_two_pods(rig, stack):
    rig.on_pod = lambda pod: rig.hang(pod.id)
    said, seconds = failed_up(rig, stack)
    assert "timeouts.boot" in said and len(rig.calls_to("launch")) == 2
    assert seconds < 2 * boot_seconds(Timeouts(), rig.offer()) + 120


def test_a_job_outlasts_a_listing_with_no_ports_and_no_key_is_stored(rig, stack, hosts):
    rig.port_polls = 3
    said = stack.up().text
    rig.port_polls = 10**6
    rig.clock.sleep(3600)
    for _ in range(2):
        said += stack.up().text
        rig.clock.sleep(3600)
    assert (len(rig.calls_to("launch")), hosts.started, len(hosts.running())) == (1, ["a"], 1)
    stored = said + json.dumps([(record.inputs, record.outputs) for record in stack.records])
    assert API_KEY not in stored and PASSWORD not in said + json.dumps(stack.state)
    stack.destroy()
    assert rig.everything() == []


@pytest.mark.parametrize("fate", ["hang", "keep_exiting"])
def test_a_pod_that_restarts_and_never_answers_is_replaced_after_the_timeout(rig, stack, hosts, fate):
    stack.up()
    [lost] = rig.machines()
    getattr(rig, fate)(lost.id)
    lost.ssh_port = 0
    for _ in range(2):
        assert rig.machines() == [lost]
        rig.clock.sleep(Timeouts().unreachable + 1)
        stack.up(fails=None)
    [pod] = rig.machines()
    assert pod is not lost and (pod.id, "a") in hosts.running()


def test_a_pod_that_breaks_is_deleted_and_its_volume_goes_to_the_next(rig, stack):
    stack.config["volumes"] = {"data": {"backend": "runpod", "region": "eu-ro-1", "size": "20GB"}}
    stack.config["jobs"]["a"]["volumes"] = ["data:/data"]
    stack.up()
    [broken], [disk] = rig.machines(), rig.disks()
    rig.machine_failed(broken)
    stack.up()
    [pod] = rig.machines()
    assert pod is not broken and rig.disks() == [disk] and list(disk.attachments) == [pod.id]
