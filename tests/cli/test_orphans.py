"""A stack on each cloud, deployed once, with things planted beside it."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from gpufleet.clouds.registry import connect
from gpufleet.model.cloud import OWNER_TAG, RETAIN_TAG
from tests.rigs.aws import AwsRig
from tests.rigs.azure import AzureRig
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_user import STRANGER, CloudUser
from tests.rigs.engine import Project
from tests.rigs.gcp import GcpRig

slow = pytest.mark.slow


@pytest.fixture(scope="module", params=[AwsRig, GcpRig, AzureRig], ids=lambda rig: rig.backend)
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloud")
    with request.param() as rig, mock.patch.dict(os.environ, rig.env()):
        config = {
            "backends": {rig.backend: rig.backend_config()},
            "catalog": write_catalog(folder / "prices", rig),
            "fleets": {"pool": {"nodes": 1, "shim": False}},
            "volumes": {"data": {"backend": rig.backend, "region": rig.region, "size": "10GB"}},
        }
        with Project(folder / "stack", config) as project:
            project.up()
            [machine] = rig.machines()
            owner, user = machine.tags[OWNER_TAG], CloudUser(rig, connect(rig.account()))
            yield SimpleNamespace(rig=rig, project=project, owner=owner, user=user, before=ids(rig))


def ids(rig):
    return {thing.id for thing in rig.everything()}


@slow
def test_a_sound_stack_has_none_and_status_shows_what_the_last_up_bought(site, gpufleet):
    assert gpufleet("orphans", on=site.project) == (0, "No orphans.\n", "")
    status = json.loads(gpufleet("status", "--json", on=site.project).out)
    assert {key: status[key] for key in site.project.outputs} == site.project.outputs


@slow
def test_orphans_are_priced_and_deleted_only_on_request_and_at_rest(site, gpufleet):
    rig, project, user = site.rig, site.project, site.user
    [stray] = user.boot(owner=site.owner, offer=rig.offer(rig.gpu_type))
    user.cloud.create_group(site.owner, "train", rig.offer(rig.cluster_type), rig.zones[0])
    disk, other = (user.disk(name, owner=site.owner).ref.id for name in ("scratch", "other"))
    kept = user.disk("kept", owner=site.owner, tags={RETAIN_TAG: "true"}).ref.id
    planted = ids(rig)

    rows = json.loads(gpufleet("orphans", "--json", on=project).out)
    assert sorted(row["kind"] for row in rows) == ["group", "machine", "volume", "volume", "volume"]
    assert (rows[0]["id"], rows[0]["hourly_cost"]) == (stray.ref.id, rig.price(rig.gpu_type, rig.region))
    assert [row["id"] for row in rows if row["retained"]] == [kept]

    assert "add --yes" in gpufleet("orphans", "--delete", on=project).err
    assert "is retained" in gpufleet("orphans", "--delete", "--yes", "--volume", kept, on=project).err
    assert ids(rig) == planted

    # A real `up` is held just after it has bought a machine, and is then killed.
    project.config["fleets"]["pool"]["nodes"] = 2
    hang = rig.inject("hang", "launch")
    engine = project.start_up()
    try:
        assert hang.reached.wait(120)
        during = ids(rig)
        [bought] = {machine.id for machine in rig.machines()} - planted
        ran = gpufleet("orphans", "--delete", "--yes", on=project)
        assert (ran.status, ids(rig)) == (1, during)
        assert "`pulumi up` may be running" in ran.err and "locked" in ran.err
    finally:
        project.kill(engine)
        rig.clear_faults()

    ran = gpufleet("orphans", "--delete", "--yes", "--volume", disk, on=project)
    assert ran.status == 0, ran.err
    assert f"Deleted machine {bought}." in ran.out
    assert f"--volume {other}" in ran.err and "interrupted" in ran.err
    assert ids(rig) == site.before | {other, kept}


@slow
def test_a_lost_stacks_things_are_found_by_tag_and_deleted_by_its_id(site, gpufleet):
    before = ids(site.rig)
    site.user.boot(owner=STRANGER)
    site.project.pulumi("stack", "init", "fresh", "--no-select")
    fresh = "--stack", "fresh", "--stack-file", site.project.stack_file

    out = gpufleet("orphans", "--all-stacks", *fresh, on=site.project).out
    assert f"{STRANGER}  demo-dev  machine" in out and f"{site.owner}  mine-dev  machine" in out
    ran = gpufleet("orphans", "--owner", site.owner, "--delete", "--yes", *fresh, on=site.project)
    assert ran.status == 1 and "name of stack dev, which has resources" in ran.err

    assert gpufleet("orphans", "--owner", STRANGER, "--delete", "--yes", *fresh, on=site.project).status == 0
    assert ids(site.rig) == before


@pytest.mark.parametrize("flags", ["--all-stacks --delete", "--yes", "--volume vol-1", "--owner all"])
def test_wrong_usage(gpufleet, flags):
    assert gpufleet("orphans", *flags.split()).status == 2
