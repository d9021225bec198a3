"""Where machines are containers, each node is bought for a job's image, and runs one job at a time."""

import json

import pytest

from gpufleet.model.cloud import Container
from gpufleet.spec.images import dstack_image
from tests.rigs.paper_stack import cloud_fleet, job
from tests.rigs.paper_workloads import stack_on
from tests.watch.paper_watch import PaperWatch

DEFAULT = dstack_image("base")
LOGIN = {"username": "robot-7", "password": "${{ secrets.registry }}"}


@pytest.fixture
def stack(tmp_path):
    stack = stack_on("runpod", tmp_path)
    stack.config["fleets"] = {"pool": cloud_fleet(1)}
    return stack


def images(stack):
    return sorted(stack.cloud.request_of(shim).container.image for shim in stack.machines("pool"))


def image_under(stack, name):
    (task,) = stack.tasks(name)
    return stack.cloud.request_of(task.shim).container.image


def test_a_node_is_bought_with_its_jobs_container_and_the_login_stays_secret(stack):
    stack.set_secret("secrets.registry", "hunter-2")
    stack.config["jobs"] = {"a": job(image="one", registry_auth=LOGIN, ports=[8080, "127.0.0.1:81:81"])}
    said = stack.preview().text + stack.up().text
    (task,) = stack.tasks("a")
    assert stack.cloud.request_of(task.shim).container == Container("one", "robot-7", "hunter-2", (8080,))
    assert not any(text in json.dumps(stack.state) + said for text in ("hunter-2", "robot-7"))

    stack.set_secret("secrets.registry", "hunter-3")
    stack.up()
    assert (stack.hosts.started, stack.purchases) == (["a"], 1)


def test_a_node_is_bought_with_the_password_of_the_job_that_it_is_for(stack):
    old, new = ({"username": "robot-7", "password": password} for password in ("expired", "fresh"))
    stack.config["jobs"] = {"b": job(image="one", registry_auth=old)}
    stack.up()
    stack.config["fleets"]["pool"]["nodes"], stack.config["jobs"]["a"] = (
        2,
        job(image="one", registry_auth=new),
    )
    stack.up()
    assert stack.cloud.request_of(stack.tasks("a")[0].shim).container.password == "fresh"


def test_only_an_edit_of_the_container_takes_another_node(stack):
    stack.config["jobs"] = {"a": job(image="one")}
    stack.up()
    stack.config["jobs"]["a"] |= {"commands": ["other"], "env": {"A": "1"}}
    stack.up()
    assert (stack.hosts.started, stack.purchases) == (["a", "a"], 1)
    stack.config["jobs"]["a"]["image"] = "two"
    assert "pool-0 is replaced: " in stack.preview().text
    stack.up()
    assert (image_under(stack, "a"), images(stack), len(stack.archived())) == ("two", ["two"], 2)


def test_a_job_runs_on_if_its_new_image_gets_no_node(stack):
    stack.config["jobs"] = {"a": job(image="one")}
    stack.up()
    stack.config["jobs"]["a"]["image"], stack.cloud.bad_images = "typo", {"typo"}
    for _ in range(2):
        assert "no such image" in stack.up(fails=True).text
    stack.config["jobs"]["a"]["image"] = "one"
    stack.up()
    assert (image_under(stack, "a"), images(stack), stack.hosts.started) == ("one", ["one"], ["a"])


def test_one_jobs_bad_image_and_its_undoing_restart_no_other_job(stack):
    stack.config["fleets"], stack.cloud.bad_images = {"pool": cloud_fleet(2)}, {"typo"}
    stack.config["jobs"] = {"a": job(image="one", priority=1), "b": job(image="two")}
    stack.up()
    stack.config["jobs"] = {"a": job(image="three", priority=1), "b": job(image="typo", priority=2)}
    for _ in range(2):
        stack.up(fails=True)
    stack.config["jobs"]["b"]["image"] = "two"
    stack.up()
    assert (images(stack), sorted(stack.hosts.started)) == (["three", "two"], ["a", "a", "b"])


def test_the_successor_that_a_killed_up_bought_is_kept(stack):
    stack.config["jobs"] = {"a": job(image="one")}
    stack.up()
    stack.config["jobs"]["a"]["image"], stack.is_killed = "two", lambda: stack.purchases == 2
    stack.up(fails=True)
    stack.is_killed = lambda: False
    stack.up()
    assert (image_under(stack, "a"), images(stack), stack.purchases) == ("two", ["two"], 2)


@pytest.mark.parametrize("blocks", ["auto", "flexible", 4])
def test_members_run_in_turn_whatever_the_blocks(stack, blocks):
    stack.config["fleets"] = {"pool": cloud_fleet(1, "L4:4", blocks=blocks)}
    stack.config["jobs"] = {"a": job(image="one", matrix={"N": [1, 2, 3]})}
    stack.up()
    for _ in range(3):
        (task,) = [task for task in stack.hosts.history if task.active]
        task.exit()
        stack.pass_time(5)
    assert (len(set(stack.hosts.started)), stack.purchases) == (3, 1)


@pytest.mark.parametrize("nodes", [1, "0..1"])
@pytest.mark.parametrize("after", [{}, {"after": ["a"]}])
def test_an_idle_node_makes_way_and_a_busy_one_does_not(stack, nodes, after):
    stack.config |= {"budget": 1, "fleets": {"pool": cloud_fleet(nodes)}}
    stack.config["jobs"] = {"a": job(image="one"), "b": job(image="two", **after)}
    stack.up()
    stack.up()
    assert (stack.statuses, stack.purchases) == ({"a": "running", "b": "pending"}, 1)
    stack.finish("a")
    assert "pool-0 is replaced: job b needs" in stack.preview().text
    stack.up()
    stack.up()
    assert (image_under(stack, "b"), images(stack), stack.purchases) == ("two", ["two"], 2)
    assert stack.statuses["a"] == "done" and len(stack.archived()) == 1


def test_no_more_nodes_make_way_than_it_takes(stack):
    stack.config["fleets"] = {"pool": cloud_fleet(3)}
    stack.up()
    assert images(stack) == [DEFAULT] * 3
    stack.config["jobs"] = {"plain": job(), "a": job(image="one")}
    stack.up()
    assert (images(stack), image_under(stack, "plain"), stack.purchases) == (
        [DEFAULT, DEFAULT, "one"],
        DEFAULT,
        4,
    )


def test_spare_nodes_are_bought_for_blocked_jobs_and_then_with_the_stacks_image(stack):
    stack.config |= {"default_image": "house", "fleets": {"pool": cloud_fleet(3)}}
    stack.config["jobs"] = {"a": job(image="one"), "b": job(image="two", after=["a"])}
    stack.up()
    stack.finish("a")
    stack.config["jobs"]["c"] = job()
    stack.up()
    assert (image_under(stack, "b"), image_under(stack, "c"), stack.purchases) == ("two", "house", 3)


@pytest.mark.parametrize("nodes", [1, 2, "0..1"])
def test_a_bad_image_keeps_no_other_job_from_its_node(stack, nodes):
    stack.config["fleets"], stack.cloud.bad_images = {"pool": cloud_fleet(nodes)}, {"typo"}
    stack.config["jobs"] = {"a": job(image="typo"), "b": job(image="good")}
    assert "no such image" in stack.up(fails=True).text
    stack.up(fails=nodes == 2)
    assert (image_under(stack, "b"), images(stack)) == ("good", ["good"])
    stack.cloud.bad_images = set()
    stack.finish("b")
    stack.up()
    assert image_under(stack, "a") == "typo"


def test_a_job_whose_offers_were_sold_out_keeps_its_priority(stack):
    stack.config["fleets"], stack.cloud.sold_out = {"pool": cloud_fleet("0..1")}, {"L4"}
    stack.config["jobs"] = {"urgent": job(image="one", priority=1), "other": job(image="two")}
    stack.up()
    stack.cloud.sold_out = set()
    stack.up()
    assert stack.hosts.started == ["urgent"]


def test_a_fleet_that_gets_only_some_of_its_containers_keeps_them_and_fails(stack):
    stack.config["fleets"], stack.cloud.capacity = {"pool": cloud_fleet(2)}, {"": 1}
    stack.config["jobs"] = {"a": job(image="one"), "b": job(image="two")}
    assert "Fleet pool has 1 of the 2 nodes that it needs" in stack.up(fails=True).text
    assert sorted(stack.statuses.values()) == ["pending", "running"]


def test_the_watcher_tries_bad_images_ever_more_slowly(stack):
    stack.cloud.bad_images = {"typo", "gone"}
    stack.config["jobs"] = {"a": job(image="typo"), "b": job(image="gone", matrix={"N": [1, 2]})}
    stack.up(fails=True)
    watch = PaperWatch(stack).start()
    watch.run(1000, tick=20)
    # Pauses of 30, 60, 120, 240 and 480 seconds.
    assert 3 <= len(watch.ups) <= 6 and images(stack) == []
    assert {request.container.image for request in stack.cloud.requests} == {"typo", "gone"}


@pytest.mark.parametrize("sold_out", ["aws", "runpod"])
def test_a_launch_fails_over_between_vms_and_containers(tmp_path, sold_out):
    stack = stack_on("runpod", tmp_path, with_aws=True)
    stack.config["backends"][sold_out]["prices"] = [{"discount": "50%"}]
    stack.config["fleets"], stack.clouds[sold_out].sold_out = {"pool": cloud_fleet("0..2")}, {"L4"}
    stack.config["jobs"] = {"a": job(image="one"), "b": job(image="two")}
    assert f"Tried {sold_out}" in stack.up().text
    assert stack.statuses == {"a": "running", "b": "running"}
    if sold_out == "aws":
        assert (image_under(stack, "a"), image_under(stack, "b")) == ("one", "two")
    else:
        assert {(each.container, each.workload) for each in stack.clouds["aws"].requests} == {(None, "")}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"privileged": True}, "be `privileged`"),
        ({"volumes": ["/host:/data"]}, "mount a host's folder"),
        ({"volumes": ["x:/x:ro"]}, "mount a volume read-only"),
        ({"volumes": ["x:/x", "y:/y"]}, "mount more than one volume"),
        ({"ports": ["2222:22"]}, "listen on port 22"),
        ({"commands": []}, "run the image's own command"),
    ],
)
def test_a_job_that_needs_a_vm_is_refused(stack, keys, reason):
    volume = {"backend": "runpod", "region": stack.cloud.region, "size": "10GB"}
    stack.config |= {"volumes": {"x": volume, "y": volume}, "jobs": {"a": job(image="one", **keys)}}
    assert f"is on a cloud whose containers cannot {reason}" in stack.preview(fails=True).text


def test_a_job_that_needs_a_vm_gets_one_that_costs_more(tmp_path):
    stack = stack_on("runpod", tmp_path, with_aws=True)
    stack.config["backends"]["runpod"]["prices"] = [{"discount": "50%"}]
    stack.config["fleets"] = {"pool": cloud_fleet("0..2")}
    stack.config["jobs"] = {"a": job(image="one", privileged=True), "b": job(image="one")}
    stack.up()
    assert [stack.cloud.machine_of(stack.tasks(name)[0].shim) is None for name in "ab"] == [True, False]


def test_a_scheduler_runs_only_what_suits_the_default_image(tmp_path):
    stack = stack_on("runpod", tmp_path, "Scheduler")
    stack.config |= {"fleets": {"pool": cloud_fleet(1)}, "jobs": {"a": job()}}
    stack.up()
    assert image_under(stack, "a") == DEFAULT
    stack.config["jobs"]["b"] = job(image="one")
    assert "1 has another image, registry login or ports" in stack.preview(fails=True).text
