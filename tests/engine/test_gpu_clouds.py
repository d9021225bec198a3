"""Failover between the GPU clouds, and between those and the others."""

import pytest

from tests.rigs.cloud import rig_class, write_catalog
from tests.rigs.container_hosts import IMAGE, ContainerHosts
from tests.rigs.in_process_project import InProcessProject, SkippingClock
from tests.rigs.paper_hosts import PaperHosts
from tests.rigs.processes import wait_until

EIGHT = {"gpu": "H100:8"}


def backends_by_price(*rigs):
    """Returns the backends, each with one region, and dearer than the one before."""
    return {
        rig.backend: {**rig.backend_config(), "regions": [rig.region], "prices": [{"price": 10 + number}]}
        for number, rig in enumerate(rigs)
    }


@pytest.mark.root
@pytest.mark.real_engine
def test_a_fleet_that_is_sold_out_on_two_lands_on_the_third(cloud_project, docker, registry, enter, tmp_path):
    rigs = verda, lambda_, runpod = [enter(rig_class(name)()) for name in ("verda", "lambda", "runpod")]
    enter(ContainerHosts(runpod, docker, registry, tmp_path / "pods")).push()
    registry.login = "me:hunter22"
    for rig in (verda, lambda_):  # their stock says otherwise, so each is tried
        rig.inject("no-capacity", "launch", times=None)
    job = {
        "image": IMAGE,
        "registry_auth": {"username": "me"},
        "resources": EIGHT,
        "commands": ["echo trained on $CUDA_VISIBLE_DEVICES"],
    }
    fleets = {"pool": {"nodes": 1, "resources": EIGHT}}
    project = cloud_project(*rigs, backends=backends_by_price(*rigs), fleets=fleets, jobs={"train": job})
    project.set_secret("jobs.train.registry_auth.password", "hunter22")

    said = project.up().text
    assert [len(rig.calls_to("launch")) for rig in rigs] == [1, 1, 1], said
    assert verda.everything() == lambda_.everything() == []
    (pod,) = runpod.machines()
    assert (project.nodes["pool-0"]["backend"], project.nodes["pool-0"]["instance_id"]) == ("runpod", pod.id)
    assert "hunter22" not in said + str(project.state)
    wait_until(lambda: "trained on 0,1,2,3,4,5,6,7" in project.cli("logs", "train").stdout, "the job's log")

    project.destroy()
    assert [rig.everything() for rig in rigs] == [[]] * 3 and docker.containers() == []


@pytest.mark.parametrize(
    ("names", "how"),
    [
        (("aws", "verda"), "refused"),
        (("verda", "aws"), "late"),
        (("aws", "lambda"), "refused"),
        (("lambda", "aws"), "late"),
        (("aws", "runpod"), "refused"),
        (("runpod", "aws"), "refused"),
        (("verda", "lambda"), "out of stock"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-to-".join(value),
)
def test_a_job_lands_on_the_dearer_cloud_and_leaves_nothing_on_the_cheaper(names, how, enter, tmp_path):
    rigs = cheap, dear = [enter(rig_class(name)()) for name in names]
    clock = cheap.clock = dear.clock = SkippingClock()
    hosts = PaperHosts(dear, clock)
    for rig in rigs:
        if rig.backend == "aws":
            rig.raise_quotas()
    if how == "refused":
        cheap.inject("no-capacity", "launch", times=None)
    elif how == "late":
        cheap.fail_late()
    else:
        cheap.set_capacity(cheap.region, cheap.cluster_type.name, 0)
    config = {
        "backends": backends_by_price(*rigs),
        "catalog": write_catalog(tmp_path / "catalog", *rigs),
        "fleets": {"pool": {"nodes": "0..1"}},
        "jobs": {"train": {"image": "python:3.12-slim", "commands": ["train"], "resources": EIGHT}},
    }
    env = cheap.env() | dear.env()
    project = InProcessProject(tmp_path / "stack", config, env=env, clock=clock, open_transport=hosts.connect)

    enter(project).up()
    (machine,) = dear.machines()
    assert hosts.running() == [(machine.id, "train")]
    assert bool(cheap.calls_to("launch")) == (how != "out of stock")
    assert cheap.everything() == []
    cheap.clear_faults()
    cheap.capacity.clear()
    project.up("--expect-no-changes")

    project.destroy()
    assert cheap.everything() == dear.everything() == []
