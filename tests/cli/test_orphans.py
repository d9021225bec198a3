"""One stack with a node and a volume in each cloud, deployed once, and with orphans planted beside it.

Each test can run alone. Together they run in this order, as the stack goes from sound to cleaned up.
"""

import json
import os
import re
import shutil
from contextlib import ExitStack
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
RIGS = (AwsRig, GcpRig, AzureRig)
each_backend = pytest.mark.parametrize("backend", [rig.backend for rig in RIGS])


@pytest.fixture(scope="module")
def stack(tmp_path_factory, cache_exports):
    folder = tmp_path_factory.mktemp("clouds")
    with ExitStack() as held:
        rigs = {rig.backend: held.enter_context(rig()) for rig in RIGS}
        for rig in rigs.values():
            held.enter_context(mock.patch.dict(os.environ, rig.env()))
        config = {
            "backends": {name: rig.backend_config() for name, rig in rigs.items()},
            "catalog": write_catalog(folder / "prices", *rigs.values()),
            "fleets": {name: {"nodes": 1, "shim": False, "backends": [name]} for name in rigs},
            "volumes": {
                name: {"backend": name, "region": rig.region, "size": "10GB"} for name, rig in rigs.items()
            },
        }
        project = held.enter_context(Project(folder / "stack", config))
        project.up()
        cache_exports(project)
        [owner] = {machine.tags[OWNER_TAG] for rig in rigs.values() for machine in rig.machines()}
        assert [len(rig.machines()) for rig in rigs.values()] == [1, 1, 1]
        users = {name: CloudUser(rig, connect(rig.account())) for name, rig in rigs.items()}
        yield SimpleNamespace(rigs=rigs, project=project, owner=owner, users=users, deployed=ids(rigs))


def ids(rigs):
    """Returns the backend and id of everything in the clouds."""
    return {(name, resource.id) for name, rig in rigs.items() for resource in rig.everything()}


@pytest.fixture(scope="module")
def planted(stack):
    """A machine, a placement group and three volumes in each cloud, with the stack's tags."""

    def plant(user, owner):
        rig = user.rig
        [machine] = user.boot(owner=owner, offer=rig.offer(rig.gpu_type))
        user.cloud.create_group(owner, "train", rig.offer(rig.cluster_type), rig.zones[0])
        return SimpleNamespace(
            machine=machine.ref.id,
            named=user.disk("scratch", owner=owner).ref.id,
            unnamed=user.disk("other", owner=owner).ref.id,
            retained=user.disk("kept", owner=owner, tags={RETAIN_TAG: "true"}).ref.id,
        )

    return {name: plant(user, stack.owner) for name, user in stack.users.items()}


@pytest.fixture(scope="module")
def held_up(stack, planted):
    """A real `up`, held just after it has bought a machine in each cloud, until `kill()`."""
    rigs, before = stack.rigs, ids(stack.rigs)
    for fleet in stack.project.config["fleets"].values():
        fleet["nodes"] = 2
    with ExitStack() as held:
        hangs = [rig.inject("hang", "launch") for rig in rigs.values()]
        for rig in rigs.values():
            held.callback(rig.clear_faults)
        held.callback(stack.project.kill, stack.project.start_up())
        assert all(hang.reached.wait(120) for hang in hangs)
        bought = {(name, machine.id) for name, rig in rigs.items() for machine in rig.machines()} - before
        assert sorted(name for name, _ in bought) == sorted(rigs)
        yield SimpleNamespace(bought=dict(bought), kill=held.close)


@pytest.fixture(scope="module")
def rescue(stack):
    """The flags for a new, empty stack that looks where the deployed one's stack file says."""
    stack.project.pulumi("stack", "init", "fresh", "--no-select")
    return "--stack", "fresh", "--stack-file", stack.project.stack_file


@slow
def test_a_sound_stack_has_none(stack, gpufleet):
    assert gpufleet("orphans", on=stack.project) == (0, "No orphans.\n", "")


@slow
def test_status_shows_what_the_last_up_bought(stack, gpufleet):
    status = json.loads(gpufleet("status", "--json", on=stack.project).out)
    for node in (node for fleet in status["fleets"].values() for node in fleet["nodes"]):
        assert (node.pop("others"), node.pop("outside_processes")) == ([], [])  # only a probe tells these
    assert {key: status[key] for key in stack.project.outputs} == stack.project.outputs


@slow
def test_a_lost_stacks_resources_are_found_by_tag_and_deleted_by_its_id(stack, rescue, gpufleet):
    before = ids(stack.rigs)
    for user in stack.users.values():
        user.boot(owner=STRANGER)

    out = gpufleet("orphans", "--all-stacks", *rescue, on=stack.project).out
    for start in (f"{STRANGER}  demo-dev  machine", f"{stack.owner}  mine-dev  machine"):
        assert set(re.findall(rf"{start} +\S+ +(\S+)", out)) == set(stack.rigs)

    assert (
        gpufleet("orphans", "--owner", STRANGER, "--delete", "--yes", *rescue, on=stack.project).status == 0
    )
    assert ids(stack.rigs) == before


@slow
def test_the_id_of_a_stack_that_is_not_lost_is_refused(stack, rescue, gpufleet):
    before = ids(stack.rigs)
    ran = gpufleet("orphans", "--owner", stack.owner, "--delete", "--yes", *rescue, on=stack.project)
    assert ran.status == 1 and "name of stack dev, which has resources" in ran.err
    assert ids(stack.rigs) == before


@slow
@each_backend
def test_orphans_are_listed_with_their_price(stack, planted, gpufleet, backend):
    rig, before = stack.rigs[backend], ids(stack.rigs)
    listed = json.loads(gpufleet("orphans", "--json", on=stack.project).out)
    rows = [row for row in listed if row["backend"] == backend]
    assert sorted(row["kind"] for row in rows) == ["group", "machine", "volume", "volume", "volume"]
    assert rows[0]["id"] == planted[backend].machine
    assert rows[0]["hourly_cost"] == rig.price(rig.gpu_type, rig.region)
    assert [row["id"] for row in rows if row["retained"]] == [planted[backend].retained]
    assert ids(stack.rigs) == before


@slow
def test_nothing_is_deleted_without_a_yes(stack, planted, gpufleet):
    before = ids(stack.rigs)
    assert "add --yes" in gpufleet("orphans", "--delete", on=stack.project).err
    assert ids(stack.rigs) == before


@slow
@each_backend
def test_a_retained_volume_is_refused(stack, planted, gpufleet, backend):
    before = ids(stack.rigs)
    ran = gpufleet("orphans", "--delete", "--yes", "--volume", planted[backend].retained, on=stack.project)
    assert "is retained" in ran.err
    assert ids(stack.rigs) == before


@slow
def test_nothing_is_deleted_during_an_up(stack, held_up, gpufleet):
    before = ids(stack.rigs)
    ran = gpufleet("orphans", "--delete", "--yes", on=stack.project)
    assert (ran.status, ids(stack.rigs)) == (1, before)
    assert "`pulumi up` may be running" in ran.err and "locked" in ran.err


@slow
def test_an_up_is_seen_by_a_pulumi_whose_previews_take_no_lock(stack, held_up, gpufleet, tmp_path):
    path, before = stack.project.env["PATH"], ids(stack.rigs)
    newer, real = tmp_path / "pulumi", shutil.which("pulumi", path=path)
    newer.write_text(f'#!/bin/sh\ncase "$*" in *--preview-only*) exit 0;; esac\nexec {real} "$@"\n')
    newer.chmod(0o755)
    ran = gpufleet("orphans", "--delete", "--yes", on=stack.project, PATH=f"{tmp_path}{os.pathsep}{path}")
    assert (ran.status, ids(stack.rigs)) == (1, before)
    assert "locked" in ran.err


@slow
def test_after_an_interrupted_up_all_is_deleted_but_the_volumes_not_named(stack, planted, held_up, gpufleet):
    held_up.kill()
    recorded = {item["urn"]: item.get("id") for item in stack.project.state}
    volumes = [f"--volume={orphans.named}" for orphans in planted.values()]
    ran = gpufleet("orphans", "--delete", "--yes", *volumes, on=stack.project)
    assert ran.status == 0, ran.err
    assert "interrupted" in ran.err
    assert {item["urn"]: item.get("id") for item in stack.project.state} == recorded
    for backend, orphans in planted.items():
        assert f"Deleted machine {held_up.bought[backend]}." in ran.out
        assert f"--volume {orphans.unnamed}" in ran.err
    spared = {(name, disk) for name, each in planted.items() for disk in (each.unnamed, each.retained)}
    assert ids(stack.rigs) == stack.deployed | spared


@pytest.mark.parametrize("flags", ["--all-stacks --delete", "--yes", "--volume vol-1", "--owner all"])
def test_wrong_usage(gpufleet, flags):
    assert gpufleet("orphans", *flags.split()).status == 2
