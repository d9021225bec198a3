"""Whole stacks on Verda, through the in-process engine."""

import pytest

from tests.rigs.cloud import write_catalog
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS, InProcessProject, SkippingClock
from tests.rigs.paper_hosts import PaperHosts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(LEFT_BY_FAILED_PROGRAMS)]


@pytest.fixture
def hosts(rig):
    def count_as_listing():
        rig.polls += 1

    rig.clock = SkippingClock(count_as_listing)
    return PaperHosts(rig, rig.clock)


@pytest.fixture
def project(rig, hosts, tmp_path):
    config = {
        "backends": {"verda": rig.backend_config()},
        "catalog": str(write_catalog(tmp_path / "catalog", rig)),
        "fleets": {"pool": {"nodes": "0..1", "resources": {"gpu": "L40S:1"}, "spot_policy": "spot"}},
        "jobs": {"train": {"commands": ["train"], "resources": {"gpu": 1}, "retry": True}},
    }
    return InProcessProject(tmp_path, config, clock=rig.clock, open_transport=hosts.connect)


def test_a_volume_follows_its_job_past_an_eviction_and_is_all_that_destroy_leaves(rig, hosts, project):
    volume = {"backend": "verda", "region": rig.regions[1], "size": "100GB", "retain": True}
    project.config["volumes"] = {"data": volume}
    project.config["jobs"]["train"]["volumes"] = ["data:/data"]
    project.up()
    [first], [disk] = rig.machines(), rig.disks()
    assert (list(disk.attachments), project.jobs["train"]["status"]) == ([first.id], "running")

    rig.preempt(first.id)
    assert rig.os_disks() == []
    project.pass_time(600)
    project.up()
    [second] = rig.machines()
    assert second is not first and (rig.disks(), list(disk.attachments)) == ([disk], [second.id])
    assert hosts.running() == [(second.id, "train")]
    assert [mount.volume for mount in hosts.shims[second].mounts.values()] == ["data"]
    project.up("--expect-no-changes")

    project.destroy()
    assert rig.everything() == [disk]


def test_a_preview_refuses_a_jobs_two_volumes_of_one_size(rig, project):
    volume = {"backend": "verda", "region": rig.region, "size": "100GB"}
    project.config["volumes"] = {"a": volume, "b": dict(volume)}
    project.config["jobs"]["train"]["volumes"] = ["a:/a", "b:/b"]
    assert "a and b both have 100GB" in project.preview(fails=True).text
    project.config["volumes"]["b"]["size"] = "101GB"
    project.up()
    assert [list(disk.attachments) for disk in rig.disks()] == [[rig.machines()[0].id]] * 2
    project.destroy()
    assert rig.everything() == []


def test_a_machine_that_fails_late_goes_with_its_os_disk_and_key_and_the_job_runs_elsewhere(rig, project):
    rig.boot_polls = 3
    rig.fail_late("no-capacity")
    assert "Verda had no capacity for it" in project.up().text
    assert [machine.region for machine in rig.machines()] == [rig.regions[1]]
    assert sorted(thing.kind for thing in rig.helpers()) == ["key", "os-disk"]
    assert project.jobs["train"]["status"] == "running"
    project.destroy()
    assert rig.everything() == []


def test_the_next_up_deletes_an_os_disk_that_outlived_its_machine_and_no_other_disk(rig, project):
    project.up()
    [stray], own = rig.os_disks(), rig.add_disk(100)
    rig.vanish(rig.machines()[0].id)
    assert rig.os_disks() == [stray]
    project.pass_time(600)
    project.up()
    assert [disk.extra["machine"] for disk in rig.os_disks()] == [rig.machines()[0].id]
    assert rig.disks() == [own]


def test_no_os_disk_is_left_by_a_delete_whose_reply_is_lost(rig, project):
    project.up()
    rig.inject("lose", "terminate")
    project.config["jobs"] = {}
    project.config["fleets"]["pool"]["nodes"] = 0
    project.up()
    assert rig.everything() == []
