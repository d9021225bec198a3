"""Where a cloud takes volumes only in a launch, nodes are bought with them, and no disk is lost."""

import pytest

from gpufleet.clouds.errors import CloudError
from gpufleet.model.cloud import Disk, Ref
from tests.rigs.paper_stack import cloud_fleet, job
from tests.rigs.paper_workloads import stack_on

only_single_attach = pytest.mark.parametrize("backend", ["verda"])
DATA = ["data:/data"]


@pytest.fixture(params=["verda", "runpod"])
def backend(request):
    return request.param


@pytest.fixture
def stack(backend, tmp_path):
    stack = stack_on(backend, tmp_path)
    stack.config |= {
        "fleets": {"pool": cloud_fleet(1)},
        "volumes": {"data": {"backend": backend, "region": stack.cloud.region, "size": "50GB"}},
        "jobs": {"a": job(volumes=DATA)},
    }
    return stack


def disks_under(stack, name):
    (task,) = stack.tasks(name)
    return [stack.cloud.volumes[ref.id].name for ref in stack.cloud.request_of(task.shim).disks]


def test_the_first_up_buys_the_node_with_the_disk_and_destroy_leaves_nothing(stack):
    stack.preview()
    stack.up()
    stack.up()
    assert (disks_under(stack, "a"), stack.purchases, stack.hosts.started) == (["data"], 1, ["a"])
    stack.destroy()
    assert (stack.cloud.live(), stack.cloud.volumes) == ([], {})


@pytest.mark.parametrize("backend", ["runpod"])
def test_a_disk_grows_under_its_job_and_is_retained(stack):
    stack.up()
    stack.config["volumes"]["data"] |= {"size": "60GB", "retain": True}
    stack.up()
    stack.destroy()
    assert ([disk.size_gb for disk in stack.cloud.volumes.values()], stack.hosts.started) == ([60], ["a"])


@only_single_attach
@pytest.mark.parametrize("then", ["restarts", "ends"])
def test_a_disk_grows_once_its_node_is_idle(stack, then):
    stack.up()
    stack.config["volumes"]["data"]["size"] = "60GB"
    assert "Volume data can't grow while pool-0 has it" in stack.up().text
    assert ([disk.size_gb for disk in stack.cloud.volumes.values()], stack.purchases) == ([50], 1)
    if then == "ends":
        stack.finish("a")
        stack.up()
    else:
        stack.config["jobs"]["a"]["revision"] = "2"
    stack.up()
    assert ([disk.size_gb for disk in stack.cloud.volumes.values()], stack.purchases) == ([60], 2)
    assert stack.statuses == {"a": "done" if then == "ends" else "running"}


def test_a_registered_disk_is_used_and_never_deleted(stack, backend):
    disk = stack.cloud.volumes["mine"] = Disk(Ref(backend, stack.cloud.region, "", "mine"), 10, "ssd")
    stack.config["volumes"]["data"] = {"backend": backend, "region": stack.cloud.region, "volume_id": "mine"}
    stack.up()
    assert stack.cloud.request_of(stack.tasks("a")[0].shim).disks == (disk.ref,)
    stack.destroy()
    assert stack.cloud.volumes == {"mine": disk}


def test_nothing_is_bought_for_a_disk_that_could_not_be_made(stack):
    stack.cloud.always["create_disk"] = CloudError("over the quota of storage")
    assert "over the quota of storage" in stack.up(fails=True).text
    assert stack.purchases == 0
    stack.cloud.always.clear()
    stack.up()
    assert disks_under(stack, "a") == ["data"]


def test_an_idle_node_without_the_volume_is_replaced_and_one_with_it_is_reused(stack):
    stack.config["jobs"] = {"plain": job()}
    stack.up()
    stack.config["jobs"]["a"] = job(volumes=DATA)
    stack.up()
    assert (stack.statuses["a"], stack.purchases) == ("pending", 1)
    stack.finish("plain")
    stack.up()
    stack.finish("a")
    stack.up()
    stack.config["jobs"]["b"] = job(volumes=DATA)
    stack.up()
    assert (disks_under(stack, "b"), stack.purchases) == (["data"], 2)


def test_a_replacement_gets_the_volume_after_an_eviction(stack):
    stack.up()
    stack.cloud.preempt(*stack.machines("pool"))
    stack.up()
    assert (disks_under(stack, "a"), stack.purchases) == (["data"], 2)


@only_single_attach
def test_a_holder_goes_first_once_it_is_idle(stack):
    stack.config["fleets"]["fast"] = cloud_fleet("0..1", "H100:1")
    stack.up()
    stack.config["jobs"]["b"] = job("H100", volumes=DATA)
    stack.up()
    assert "while it is in use on `pool-0`" in stack.jobs["b"]["reason"] and stack.purchases == 1
    stack.finish("a")
    assert "A new node can have volume data only once pool-0 is gone" in stack.preview().text
    stack.up()
    stack.up()
    assert (disks_under(stack, "b"), stack.statuses["a"], len(stack.archived())) == (["data"], "done", 1)
    assert stack.purchases == 3


@only_single_attach
def test_a_shared_node_is_bought_with_all_of_its_jobs_volumes(stack):
    stack.config["fleets"] = {"pool": cloud_fleet(1, "L4:4", blocks="auto")}
    stack.config["volumes"]["more"] = stack.config["volumes"]["data"]
    stack.config["jobs"]["b"] = job(volumes=["more:/more"])
    assert "Make one of them 51GB" in stack.preview(fails=True).text
    stack.config["volumes"]["more"] = {**stack.config["volumes"]["data"], "size": "51GB"}
    stack.up()
    assert disks_under(stack, "a") == disks_under(stack, "b") == ["data", "more"]


@pytest.mark.parametrize("backend", ["runpod"])
def test_several_containers_write_to_one_volume(stack):
    stack.config["fleets"] = {"pool": cloud_fleet("0..3")}
    stack.config["jobs"]["b"] = job(volumes=DATA)
    stack.up()
    stack.config["jobs"]["c"] = job(image="one", volumes=DATA)
    stack.up()
    assert [disks_under(stack, name) for name in "abc"] == [["data"]] * 3
    stack.finish("a")
    stack.up()
    assert "Schedule" not in str(stack.up().steps)


@pytest.mark.parametrize("retain", [True, False])
def test_dropping_a_volume_replaces_its_idle_holder(stack, retain):
    stack.config["volumes"]["data"]["retain"] = retain
    stack.up()
    stack.config |= {"volumes": {}, "jobs": {"a": job()}}
    assert "it has volume data, which was dropped" in stack.up().text
    assert disks_under(stack, "a") == []
    assert [disk.attachments for disk in stack.cloud.volumes.values()] == [()] * retain


def test_a_disk_is_not_deleted_from_under_a_busy_node(stack):
    stack.config["volumes"]["data"]["retain"] = False
    stack.up()
    stack.config["jobs"] = {"plain": job()}
    stack.up()
    stack.config["volumes"] = {}
    assert "volumes.data: its disk can't be deleted while pool-0 has it" in stack.up(fails=True).text
    assert (len(stack.cloud.volumes), len(stack.tasks("plain")), stack.purchases) == (1, 1, 1)
