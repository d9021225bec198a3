"""What the job plan decides about mounts, from what it remembers and what hosts and the cloud show."""

from dataclasses import replace

from gpufleet.model.access import Hop, Route
from gpufleet.model.cloud import Attachment, Device, Disk, Machine, Ref
from gpufleet.model.desired import Volume, VolumeUse
from gpufleet.model.hardware import HostFacts
from gpufleet.model.job_plan import JobInputs, JobPlan
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk
from gpufleet.model.tasks import HostReport, MountReport, TaskReport
from gpufleet.planning.jobs.plan import plan_jobs
from gpufleet.planning.jobs.snapshot import volume_states
from gpufleet.planning.jobs.tasks import task_labels
from tests.scheduler.build import job, mount, offer

OWNER = "owner"
DATA = Volume("data", "aws", "east", size_gb=20)
DISK = Disk(Ref("aws", "east", "east-a", "vol-1"), 20, "gp3", OWNER, "data")
SHARED = replace(DISK, multi_attach=True)


def node(slot):
    ref = Ref("aws", "east", "east-a", f"i-{slot}")
    machine = Machine(ref, OWNER, "gpu", slot, "", "", "", "running", "user", 0)
    route = Route(Hop(hostname=f"host{slot}", user="user"))
    return Node(
        machine.name, "gpu", "idle", blocks=2, cluster=True, route=route, machine=machine, offer=offer(1, 2)
    )


NODES = node(0), node(1)


def user(name, on=None, read_only=False):
    return job(name, volumes=(mount("data", read_only=read_only),), instances=on and (on,))


def attached(disk, *slots, state="attached"):
    return replace(disk, attachments=tuple(Attachment(NODES[n].ref, "", state, Device()) for n in slots))


def plan(jobs, done=JobPlan(), disk=DISK, *, remembers=True, unreachable=(), ended=(), **inputs):  # noqa: B008
    """Returns the next job plan, with hosts that show `done` to have been carried out."""
    probes = {}
    for host in NODES:
        tasks = tuple(
            TaskReport(run.task_id(rank), OWNER, name, allocation.share, state, task_labels(run, rank))
            for name, run in done.runs.items()
            for state in ["done" if name in ended else "running"]
            for rank, allocation in enumerate(run.ranks)
            if allocation.place == host.uid
        )
        mounts = tuple(
            MountReport(OWNER, m.volume, True, m.read_only) for m in done.mounts if m.node == host.name
        )
        report = HostReport(HostFacts(host.shape), 0, tasks=tasks, mounts=mounts)
        probes[host.uid] = (
            ProbeFailed("no route") if host.name in unreachable else ProbeOk(report, host.route)
        )
    inputs = {"nodes": NODES, "volumes": (DATA,), "disks": {"data": disk} if disk else {}, **inputs}
    return plan_jobs(JobInputs(OWNER, tuple(jobs), **inputs), done if remembers else JobPlan(), probes, 0)


def where(mounts):
    return [mount.node for mount in mounts]


def test_a_mount_lasts_until_the_last_of_its_jobs_has_ended():
    jobs, disk = [user("a", "gpu-0"), user("b")], attached(DISK, 0)
    first = plan(jobs)
    assert where(first.mounts) == ["gpu-0"]
    for later in plan(jobs[:1], first, disk), plan(jobs, first, disk, ended=["a"]):
        assert ([mount.ready for mount in later.mounts], later.releases) == ([True], ())
    last = plan(jobs, first, disk, ended=["a", "b"])
    assert (last.mounts, where(last.releases)) == ((), ["gpu-0"])


def test_the_next_job_on_a_host_takes_over_its_mount():
    later = plan([user("b", "gpu-0")], plan([user("a", "gpu-0")]), attached(DISK, 0))
    assert ([mount.ready for mount in later.mounts], later.releases) == ([True], ())


def test_a_mount_that_only_the_host_remembers_is_released():
    later = plan([], plan([user("a", "gpu-0")]), attached(DISK, 0), remembers=False)
    assert where(later.releases) == ["gpu-0"]


def test_a_disk_attached_by_hand_is_left_until_a_job_needs_it_elsewhere():
    assert plan([], disk=attached(DISK, 0)).releases == ()
    assert where(plan([user("a", "gpu-1")], disk=attached(DISK, 0)).releases) == ["gpu-0"]


def test_a_detach_that_has_begun_is_finished_before_the_disk_is_attached_again():
    later = plan([user("b", "gpu-0")], plan([user("a", "gpu-0")]), attached(DISK, 0, state="detaching"))
    assert (where(later.releases), [mount.ready for mount in later.mounts]) == (["gpu-0"], [False])


def test_a_disk_detached_under_a_job_is_explained_and_stops_nothing():
    later = plan([user("a", "gpu-0")], plan([user("a", "gpu-0")]))
    assert (later.stops, later.releases, later.mounts[0].ready) == ({}, (), False)
    assert "detached from gpu-0 outside gpufleet" in later.notes[0]


def test_an_unreachable_host_keeps_a_volume_even_if_nothing_remembers_it():
    later = plan([user("b", "gpu-1")], disk=attached(DISK, 0), unreachable=["gpu-0"])
    assert (where(later.mounts), later.releases, later.unplaced["b"].status) == (["gpu-0"], (), "pending")


def test_buying_counts_an_unreachable_hosts_disk_as_taken():
    def writer(*nodes):
        return volume_states([DATA], {"data": attached(DISK, 0)}, [], nodes)[0].writer

    assert (writer(replace(NODES[0], reachable=False)), writer(*NODES)) == ("gpu-0", None)


def test_a_dropped_volume_is_remembered_until_it_is_released():
    later = plan([], plan([user("a")]), None, volumes=())
    assert (later.volumes, len(later.releases)) == ((DATA,), 1)
    assert plan([], later, None, volumes=()).volumes == ()


def test_a_run_that_waits_for_an_unreachable_host_has_no_mount_on_one_that_is_gone():
    volumes = DATA, replace(DATA, name="more")
    pair = job("pair", 2, nodes=2, volumes=(VolumeUse("/data", (("data",), ("more",))),))
    first = plan([pair], disk=None, volumes=volumes)
    later = plan([pair], first, None, volumes=volumes, nodes=NODES[:1], unreachable=["gpu-0"])
    assert (where(later.mounts), where(later.releases)) == (["gpu-0"], ["gpu-1"])


def test_a_change_of_mode_attaches_anew():
    first = plan([user("a", "gpu-0")], disk=SHARED)
    later = plan([user("b", "gpu-0", True), user("c", "gpu-1", True)], first, attached(SHARED, 0))
    assert (where(later.releases), [mount.read_only for mount in later.mounts]) == (["gpu-0"], [True, True])


def test_a_shared_disk_on_a_foreign_machine_is_only_read():
    later = plan([user("writer"), user("reader", read_only=True)], disk=replace(SHARED, strangers=("i-9",)))
    assert (list(later.runs), "`i-9`" in later.unplaced["writer"].reason) == (["reader"], True)


def test_a_volume_with_no_zone_waits_for_its_jobs_node_and_is_not_forgotten():
    assert plan([user("a")], disk=None, unreachable=["gpu-0", "gpu-1"]).disks == {}
    first = plan([user("a")], disk=None)
    assert first.disks["data"].zone == "east-a"
    assert plan([], first, None).disks == first.disks
    assert plan([], first, None, volumes=(replace(DATA, region="west"),)).disks == {}
