"""What deploys and the watcher do about a drained node."""

from gpufleet.model.tasks import Drain
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_reservations import reserve
from tests.rigs.paper_stack import HOUR, cloud_fleet, job, ssh_fleet
from tests.watch.paper_watch import PaperWatch


def deploy(stack, fleets, jobs):
    stack.config |= {"fleets": fleets, "jobs": jobs}
    stack.up()


def lab(stack, jobs, count=2):
    hosts = [stack.add_own_host(1) for _ in range(count)]
    deploy(stack, {"lab": ssh_fleet(*hosts)}, jobs)
    return hosts


@only_a_deployment
def test_the_watcher_deals_a_drained_hosts_queue_elsewhere_and_uses_it_again_after_the_undo(stack):
    first, second = lab(stack, {"s": job(matrix={"N": "1..6"})})
    (running,), watch = first.active_tasks(), PaperWatch(stack).start()
    first.set_drain("ada")
    watch.run(60, tick=20)
    assert (len(watch.ups), len(list(first.queued())), len(list(second.queued()))) == (1, 0, 4)
    assert running.active

    running.exit()
    watch.run(60, tick=20)
    assert len(watch.ups) == 1 and not first.active_tasks()
    first.set_drain(None)
    watch.run(60, tick=20)
    assert len(watch.ups) == 2 and first.active_tasks()


@only_a_deployment
def test_an_edited_job_runs_on_until_another_host_has_room(stack):
    hosts = lab(stack, {"a": job(), "b": job()})
    (old,) = stack.tasks("a")
    old.shim.set_drain("ada")
    stack.config["jobs"]["a"] = job(commands=["train --more"])
    stack.up()
    assert stack.tasks("a") == [old] and not any(list(host.queued()) for host in hosts)
    assert not stack.up().steps

    stack.finish("b")
    stack.up()
    (new,) = stack.tasks("a")
    assert new.shim is not old.shim and not old.active


def test_a_cloud_node_is_archived_and_replaced_once_empty_though_jobs_are_queued_on_it(stack):
    deploy(stack, {"pool": cloud_fleet(1, idle_duration="off")}, {"s": job(matrix={"N": "1..3"})})
    (old,), watch = stack.machines("pool"), PaperWatch(stack).start()
    (running,) = old.active_tasks()
    old.set_drain("ada")
    watch.run(60, tick=20)
    assert not watch.ups and running.active

    running.exit()
    watch.run(60, tick=20)
    (new,) = stack.machines("pool")
    assert len(watch.ups) == 1 and new is not old and running.id in stack.archived()
    assert [stack.statuses[f"s/N={n}"] for n in "123"] == ["done", "running", "pending"]
    assert len(list(new.queued())) == 1


@only_a_deployment
def test_a_cloud_node_stays_while_it_is_used_or_cannot_be_seen_or_another_user_drained_it(stack):
    deploy(stack, {"pool": cloud_fleet(2)}, {"a": job(), "b": job()})
    (task,) = stack.tasks("a")
    shim = task.shim
    shim.set_drain("ada")
    task.exit()
    shim.has_login = True
    stack.up()
    shim.has_login, shim.silent = False, True
    stack.up()
    shim.silent, shim.drain = False, Drain("bob", 0.0, "/var/tmp/notice")
    assert "as another user of its machine (`gpufleet drain NODE --undo`" in stack.up().text
    assert shim in stack.machines("pool") and stack.purchases == 2

    shim.set_drain("ada")
    assert "ada drained it, and it is empty" in stack.up().text
    assert shim not in stack.machines("pool") and len(stack.machines("pool")) == 2


@only_a_deployment
def test_a_volume_moves_with_its_queued_job_to_the_replacement(stack):
    stack.config["volumes"] = {"data": {"backend": "aws", "region": stack.cloud.region, "size": "10GB"}}
    mounts = {"volumes": ["data:/data"]}
    deploy(stack, {"pool": cloud_fleet("0..1")}, {"a": job(priority=1, **mounts), "b": job(**mounts)})
    (old,) = stack.machines("pool")
    old.set_drain("ada")
    stack.finish("a")
    stack.up()
    (task,) = stack.tasks("b")
    assert stack.machines("pool") == [task.shim] != [old] and task.shim.mounts


@only_a_deployment
def test_a_cluster_gets_a_new_member_and_its_job_keeps_the_drained_one_until_it_ends(stack):
    deploy(stack, {"pool": cloud_fleet(2, placement="cluster")}, {"a": job(nodes=2)})
    drained, other = stack.machines("pool")
    drained.set_drain("ada")
    assert not stack.up().steps
    stack.finish("a")
    stack.config["jobs"]["b"] = job(nodes=2)
    stack.up()
    shims = [task.shim for task in stack.tasks("b")]
    assert len(shims) == 2 and other in shims and drained not in stack.machines("pool")


@only_a_deployment
def test_a_drained_node_does_not_count_toward_the_minimum_when_an_idle_one_could_go(stack):
    deploy(stack, {"pool": cloud_fleet("1..2")}, {"a": job(), "b": job()})
    stack.tasks("a")[0].shim.set_drain("ada")
    stack.finish("b")
    stack.up()
    stack.pass_time(2 * HOUR)
    stack.up()
    assert [shim.powered for shim in stack.machines("pool")] == [True, True]


@only_a_deployment
def test_with_nobody_there_it_switches_off_and_its_queued_job_runs_after_the_next_up(stack):
    deploy(stack, {"pool": cloud_fleet("0..1")}, {"a": job(priority=1), "b": job()})
    (old,) = stack.machines("pool")
    old.set_drain("ada")
    stack.finish("a")
    stack.pass_time(2 * HOUR)
    assert not old.powered
    stack.up()
    assert stack.statuses == {"a": "done", "b": "running"} and old not in stack.machines("pool")


@only_a_deployment
def test_its_replacement_gets_its_slot_in_a_full_reservation(stack):
    reserve(stack.cloud, "cr-1", 1)
    deploy(stack, {"block": cloud_fleet(1, reservation="cr-1")}, {"a": job(priority=1), "b": job()})
    (old,) = stack.machines("block")
    old.set_drain("ada")
    stack.finish("a")
    (done,) = stack.hosts.history
    stack.up()
    assert [vm.reservation for vm in stack.cloud.live()] == ["cr-1"] and old not in stack.machines("block")
    assert stack.statuses == {"a": "done", "b": "running"} and done.id in stack.archived()
