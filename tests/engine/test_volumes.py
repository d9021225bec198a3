"""Data on real filesystems, as jobs, nodes and volumes come and go."""

import hashlib
import os
import subprocess

import pytest

from tests.engine.stories import SMALL, alive, sleeper, starts, text_of
from tests.rigs.processes import wait_until

pytestmark = pytest.mark.root

ONE_GPU = {"gpu": "L4"}


def volume(aws, **keys):
    return {"backend": "aws", "region": aws.region, "size": "4GB", **keys}


def using(folder, name, mounts, *commands, **keys):
    """Returns a sleeper that first runs `commands` in FOLDER, with each volume at FOLDER/VOLUME."""
    paths = [f"{item.replace(':ro', '')}:{folder}/{item}" for item in mounts]
    job = sleeper(folder, name, volumes=paths, **keys)
    return {**job, "commands": [f"cd {folder}", *commands, *job["commands"]]}


def holders(project, name="data"):
    return [attachment["node"] for attachment in project.outputs["volumes"][name]["attachments"]]


def instance(project, node):
    return project.nodes[node]["instance_id"]


def run(*argv, stdin=None):
    return subprocess.run(argv, input=stdin, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def project(aws, aws_hosts, cloud_project, tmp_path):
    """A deployed stack of two nodes outside the cheapest zone, whose one job has written to a volume."""
    aws.boot_polls = 3
    aws.set_capacity(aws.zones[0], aws.gpu_type.name, 0)
    project = cloud_project(
        aws,
        fleets={"gpu": {"nodes": 2, "resources": ONE_GPU}},
        volumes={"data": volume(aws, tags={"team": "vision"})},
        jobs={"writer": using(tmp_path, "writer", ["data"], "echo precious > data/file")},
    )
    project.up()
    starts(tmp_path, "writer")
    return project


def test_a_disk_is_made_beside_its_job_and_outlives_its_records(aws, project, tmp_path):
    (writer,), (disk,), (first,) = starts(tmp_path, "writer"), aws.disks(), holders(project)
    assert project.outputs["volumes"]["data"] == {
        "backend": "aws",
        "region": aws.region,
        "zone": aws.zones[1],  # where the launch failed over to
        "volume_id": disk.id,
        "size_gb": 4,
        "attachments": [{"node": first, "fleet": "gpu", "device": "/dev/sdf"}],
    }
    assert (disk.zone, disk.encrypted, disk.tags["team"]) == (aws.zones[1], True, "vision")
    assert len(aws.calls_to("attach")) == 1
    assert project.preview().steps == {}

    # Made again and then deleted, as the engine has it. Both times it is the same disk and the same mount.
    replaced = project.up("--replace", "**:Volume::**", "--replace", "**:VolumeAttachment::**")
    assert replaced.steps == {"replace": ["Volume data", f"VolumeAttachment data@{first}"]}
    assert (aws.disks(), aws.calls_to("detach"), alive(writer)) == ([disk], [], True)


def test_data_follows_its_jobs_from_host_to_host(aws, aws_hosts, project, tmp_path):
    (writer,), (disk,), (first,) = starts(tmp_path, "writer"), aws.disks(), holders(project)
    jobs = project.config["jobs"]
    (second,) = project.nodes.keys() - {first}
    del jobs["writer"]
    reads = "cat data/file > read", "touch data/other 2> refused || true"
    jobs["reader"] = using(tmp_path, "reader", ["data:ro"], *reads, instances=[second])
    assert f"Volume data moves from {first} to {second}" in project.up().text
    assert text_of(tmp_path / "read") == "precious\n"
    assert "Read-only" in text_of(tmp_path / "refused")
    assert aws_hosts.journal == [("detach", instance(project, first))]
    assert (holders(project), list(disk.attachments)) == ([second], [instance(project, second)])
    assert not alive(writer)


def test_data_passes_to_a_new_node_and_to_a_later_stack(aws, aws_hosts, project, tmp_path):
    (disk,), disk_keys = aws.disks(), project.config["volumes"]["data"]
    # The cheapest zone has room again, but the disk is not there.
    aws.capacity.clear()
    old = {machine.id for machine in aws.machines()}
    project.config["fleets"]["gpu"] = {"nodes": "0..1", "resources": {"gpu": "H100:1"}}
    project.config["jobs"] = {"heir": using(tmp_path, "heir", ["data"], "cat data/file > inherited")}
    disk_keys["retain"] = True
    project.up()
    (machine,) = aws.machines()
    assert (machine.id not in old, machine.zone) == (True, disk.zone)
    assert text_of(tmp_path / "inherited") == "precious\n"

    aws_hosts.journal.clear()
    assert f"Volume data is retained as {disk.id}" in project.destroy().text
    assert aws_hosts.journal == [("detach", machine.id), ("terminate", machine.id)]
    assert not any(call.params.get("Force") for call in aws.calls_to("detach"))
    assert aws.everything() == [disk]

    project.config["volumes"] = {"data": {"backend": "aws", "region": aws.region, "volume_id": disk.id}}
    project.config["jobs"] = {"later": using(tmp_path, "later", ["data"], "cat data/file > found")}
    project.up()
    assert text_of(tmp_path / "found") == "precious\n"
    project.destroy()
    assert (aws.everything(), disk.attachments) == ([disk], {})
    run("e2fsck", "-fn", aws_hosts.disk_file(disk.id))


def test_jobs_share_a_disk_that_grows_under_them(aws, aws_hosts, cloud_project, tmp_path):
    project = cloud_project(
        aws,
        fleets={"cpu": {"nodes": 1, "blocks": "auto", "resources": {"cpu": 2, "memory": "8GB"}}},
        volumes={"data": volume(aws, size="20GB", availability_zone=aws.zones[1], retain=False)},
    )
    project.config["fleets"]["cpu"]["nodes"] = "0..1"
    project.up()
    (disk,) = aws.disks()
    assert aws.machines() == []
    # Unlike ext4, XFS can grow while mounted without CAP_SYS_RESOURCE, which containers lack.
    (tmp_path / "layout").write_text("-\n0 0\nd--777 0 0\ntheirs ---644 0 0 /dev/null\n$\n")
    run("mkfs.xfs", "-q", "-p", tmp_path / "layout", aws_hosts.disk_file(disk.id))

    failing = {"commands": ["exit 3"], "resources": SMALL, "volumes": [f"data:{tmp_path}/data"]}
    project.config["jobs"] = {"keeper": using(tmp_path, "keeper", ["data"]), "failing": failing}
    project.up()
    (keeper,) = starts(tmp_path, "keeper")
    inside = f"/proc/{keeper}/root{tmp_path}/data"
    assert os.listdir(inside) == ["theirs"]
    assert project.kinds["VolumeAttachment"] == len(disk.attachments) == 1
    blocks = os.statvfs(inside).f_blocks

    project.config["volumes"]["data"]["size"] = "60GB"
    del project.config["jobs"]["failing"]
    assert project.up().steps_of("Volume", "VolumeAttachment", "Tasks") == {
        "update": ["Tasks cpu-0", "Volume data", "VolumeAttachment data@cpu-0"]
    }
    assert (aws.disks(), disk.size_gb, project.outputs["volumes"]["data"]["size_gb"]) == ([disk], 60, 60)
    assert os.statvfs(inside).f_blocks > 2 * blocks
    assert (starts(tmp_path, "keeper"), aws_hosts.journal) == ([keeper], [])


def test_a_busy_disk_stays_attached_until_it_can_be_unmounted(aws, aws_hosts, cloud_project, tmp_path):
    project = cloud_project(
        aws,
        fleets={"cpu": {"nodes": "0..1", "resources": {"cpu": 2, "memory": "8GB"}}},
        volumes={"data": volume(aws, retain=False)},
        jobs={"keeper": using(tmp_path, "keeper", ["data"])},
    )
    project.up()
    (keeper,) = starts(tmp_path, "keeper")

    # Somebody's shell is in it, so it can't be unmounted, and must not be pulled out.
    project.config["jobs"], project.config["volumes"] = {}, {}
    host = aws_hosts.hosts[instance(project, "cpu-0")]
    host.add_tool("umount", "echo target is busy >&2; exit 32")
    assert "data was left attached to cpu-0" in project.up(fails=True).text
    assert (aws.calls_to("detach"), project.kinds["VolumeAttachment"]) == ([], 1)

    (host.bin / "umount").unlink()
    project.up()
    assert (aws.disks(), len(aws.machines()), alive(keeper)) == ([], 1, False)


def test_disks_that_are_not_blank_or_not_ours_are_never_formatted(aws, aws_hosts, cloud_project, tmp_path):
    theirs = aws.add_disk(4)
    project = cloud_project(
        aws,
        fleets={"gpu": {"nodes": "0..1", "resources": ONE_GPU}},
        volumes={
            "ours": volume(aws, availability_zone=theirs.zone),
            "theirs": {"backend": "aws", "region": aws.region, "volume_id": theirs.id},
        },
    )
    project.up()
    files = [aws_hosts.disk_file(disk.id) for disk in (*aws.everything(), theirs)]
    run("sfdisk", "--no-reread", "--no-tell-kernel", files[0], stdin="label: gpt\n")

    def contents():
        return [hashlib.sha256(file.read_bytes()).digest() for file in files]

    before = contents()
    for name, holds in (("ours", "a partition table"), ("theirs", "no filesystem")):
        project.config["jobs"] = {"job": using(tmp_path, "job", [name])}
        assert f"holds {holds}, and was left untouched" in project.up(fails=True).text
        assert project.jobs["job"]["status"] == "pending"
        assert [disk.id for disk in aws.disks() if disk.attachments] == [
            theirs.id if name == "theirs" else aws.disks()[1].id
        ]
    assert contents() == before

    project.destroy()
    assert (aws.everything(), aws.disks(), theirs.attachments, contents()) == ([], [theirs], {}, before)


def test_a_shared_disk_has_one_writer_or_many_readers(aws, aws_hosts, cloud_project, tmp_path):
    writes = "echo weights > data/file", "touch written", "until [ -e enough ]; do sleep 0.1; done", "exit"
    project = cloud_project(
        aws,
        fleets={"gpu": {"nodes": 2, "placement": "cluster", "resources": ONE_GPU}},
        volumes={
            "data": volume(aws, multi_attach=True, type="io2"),
            "own0": volume(aws),
            "own1": volume(aws),
        },
        jobs={"writer": using(tmp_path, "writer", ["data"], *writes, priority=1)},
    )
    reads = "cat data/file > read$NODE_RANK", "echo $NODE_RANK > own/rank"
    readers = project.config["jobs"]["readers"] = using(tmp_path, "readers", ["data:ro"], *reads, nodes=2)
    readers["volumes"].append({"name": "own${{ dstack.node_rank }}", "path": f"{tmp_path}/own"})

    project.up()
    wait_until((tmp_path / "written").exists, "the writer")
    assert (project.jobs["readers"]["status"], len(holders(project))) == ("pending", 1)
    assert len(aws.disks()) == 1  # the others wait for their job's nodes

    (tmp_path / "enough").touch()
    del project.config["jobs"]["writer"]
    project.up()
    assert [text_of(tmp_path / f"read{rank}") for rank in (0, 1)] == ["weights\n"] * 2
    ranks = [placement["node"] for placement in project.jobs["readers"]["placements"]]
    assert sorted(holders(project)) == sorted(ranks)
    assert [*holders(project, "own0"), *holders(project, "own1")] == ranks
    assert project.kinds["VolumeAttachment"] == 4
    for pid in starts(tmp_path, "readers", 2):
        with open(f"/proc/{pid}/mountinfo") as mounts:
            (line,) = (line for line in mounts if f" {tmp_path}/data " in line)
        assert line.split()[-1].startswith("ro")  # the filesystem's own mode, not only the job's view
    assert project.preview().steps == {}

    project.destroy()
    assert aws.everything() == []
