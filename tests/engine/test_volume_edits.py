"""What a preview refuses, what `retain` does, and a detach that is stuck."""

import pytest

from tests.engine.stories import alive, sleeper, starts

WITH_UNKNOWNS = """\
import pulumi
from pulumi import dynamic
from pulumi_gpufleet import Deployment


class Provider(dynamic.ResourceProvider):
    def create(self, props):
        raise NotImplementedError


class Later(dynamic.Resource):
    pass


later = Later(Provider(), "later", {"value": None}).value
config = pulumi.Config("gpufleet")
keys = {key: config.get_object(key) for key in ("backends", "fleets", "volumes", "jobs")}
for name, volume in keys["volumes"].items():
    volume[name.replace("-", "_")] = later
Deployment("gpufleet", {**keys, "catalog": config.get("catalog")})
"""


def volume(aws, **keys):
    return {"backend": "aws", "region": aws.region, "size": "20GB", **keys}


@pytest.fixture
def names():
    return "shrunk", "moved", "retyped", "renamed", "kept", "scrapped"


@pytest.fixture
def theirs(aws):
    return aws.add_disk()


@pytest.fixture
def project(aws, cloud_project, names, theirs):
    """A deployed stack with a volume for each name, and one that registers the user's own disk."""
    aws.set_capacity(aws.zones[0], aws.gpu_type.name, 0)
    volumes = {name: volume(aws) for name in names}
    volumes["theirs"] = {"backend": "aws", "region": aws.region, "volume_id": theirs.id}
    fleet = {"nodes": 1, "shim": False, "resources": {"gpu": "L4"}}
    project = cloud_project(aws, fleets={"bare": fleet}, volumes=volumes)
    project.up()
    return project


@pytest.fixture
def ids(project):
    return {name: output["volume_id"] for name, output in project.outputs["volumes"].items()}


def test_an_edit_that_would_lose_a_disk_is_refused(aws, project, names, ids):
    (machine,) = aws.machines()
    assert {aws.disk_by_id[ids[name]].zone for name in names} == {machine.zone} == {aws.zones[1]}

    project.config["volumes"] = {
        "shrunk": volume(aws, size="10GB"),
        "moved": volume(aws, region=aws.regions[1]),
        "retyped": volume(aws, type="io2"),
        "other-name": volume(aws),
        "scrapped": volume(aws, retain=False),
    }
    calls = len(aws.changes())
    text = project.preview(fails=True).text
    assert f"volumes.shrunk.size: 10GB would shrink {ids['shrunk']}" in text
    assert f"volumes.moved.region: {aws.regions[1]} would replace {ids['moved']}" in text
    assert f"volumes.retyped.type: io2 would replace {ids['retyped']}" in text
    assert f"volumes.renamed: dropping or renaming it would delete {ids['renamed']}" in text
    assert "volumes.kept: dropping" in text
    assert "volumes.theirs" not in text
    project.up(fails=True)
    assert len(aws.changes()) == calls


@pytest.mark.real_engine
def test_a_target_that_skips_the_refusing_check_loses_no_disk(aws, project):
    calls = len(aws.changes())
    del project.config["volumes"]["kept"]
    assert "run without --target" in project.up("--target", "**:Volume::gpufleet-kept", fails=True).text
    assert len(aws.changes()) == calls


def test_retain_decides_whether_a_dropped_disk_stays(aws, project, ids, theirs):
    volumes = project.config["volumes"]
    volumes["kept"]["retain"], volumes["scrapped"]["retain"] = True, False
    project.up()
    del volumes["kept"], volumes["scrapped"], volumes["theirs"]
    assert f"Volume kept is retained as {ids['kept']}" in project.up().text
    assert aws.disk_by_id.keys() == set(ids.values()) - {ids["scrapped"]}

    volumes["again"] = {"backend": "aws", "region": aws.region, "volume_id": ids["kept"]}
    project.up()
    assert project.outputs["volumes"]["again"]["size_gb"] == 20
    project.destroy()
    assert aws.disk_by_id.keys() == {ids["kept"], theirs.id}


@pytest.mark.real_engine
def test_a_preview_takes_volumes_whose_place_is_not_known_yet(aws, cloud_project):
    volumes = {"region": volume(aws), "backend": volume(aws), "volume-id": volume(aws), "size": volume(aws)}
    del volumes["volume-id"]["size"]
    job = {"commands": ["true"], "volumes": [f"{name}:/{name}" for name in volumes], "regions": [aws.region]}
    config = {"fleets": {"cpu": {"nodes": "0..1"}}, "volumes": volumes, "jobs": {"job": job}}
    project = cloud_project(aws, program=WITH_UNKNOWNS, **config)
    assert project.preview().steps_of("Volume", "Tasks") == {
        "create": ["Tasks cpu-0", *(f"Volume {name}" for name in sorted(volumes))]
    }


@pytest.mark.root
def test_a_stuck_detach_stays_in_state_until_it_may_be_forced(aws, aws_hosts, cloud_project, tmp_path):
    project = cloud_project(
        aws,
        fleets={"gpu": {"nodes": 1, "resources": {"gpu": "L4"}}},
        volumes={"data": volume(aws, size="2GB")},
        jobs={"job": sleeper(tmp_path, "job", volumes=[f"data:{tmp_path}/data"])},
        timeouts={"detach": "2s"},
    )
    project.up()
    (job,), (disk,), (machine,) = starts(tmp_path, "job"), aws.disks(), aws.machines()

    aws.stuck_detach = True
    text = project.destroy(fails=True).text
    assert f"{disk.id} is still attached to {machine.id} after 2 s" in text
    assert (project.kinds["VolumeAttachment"], project.kinds["Volume"], alive(job)) == (1, 1, False)
    assert [call.params["Force"] for call in aws.calls_to("detach")] == [False]

    project.config["volumes"]["data"]["force_detach"] = True
    project.up()
    starts(tmp_path, "job", 2)
    project.destroy()
    assert aws_hosts.journal == [("detach", machine.id), ("detach", machine.id), ("terminate", machine.id)]
    assert aws.everything() == []
