"""A node that was launched with other settings than today's is outdated, and `on_drift` says what follows."""

import pytest

from gpufleet.model.capacity import CapacityPlan
from gpufleet.resources.support.base import Props
from tests.engine.buying import bare, live
from tests.rigs.cloud import write_catalog
from tests.rigs.in_process_project import InProcessProject
from tests.rigs.paper_hosts import PaperHosts
from tests.rigs.paper_stack import MODES, PaperStack, cloud_fleet, job

SETTINGS = {"image": "image-1", "network": {"subnets": ["subnet-1"], "security_groups": ["sg-1"]}}
WITH_AN_UNKNOWN = """\
import pulumi
from pulumi import dynamic
from pulumi_gpufleet import Deployment


class Later(dynamic.Resource):
    pass


config = pulumi.Config("gpufleet")
keys = {key: config.get_object(key) for key in ("backends", "fleets", "jobs")}
keys["backends"]["aws"][%r] = Later(dynamic.ResourceProvider(), "later", {"value": None}).value
Deployment("gpufleet", {**keys, "catalog": config.get("catalog")})
"""
both_modes = pytest.mark.parametrize("mode", MODES)


@pytest.fixture
def mode():
    return "Deployment"


@pytest.fixture
def stack(tmp_path, mode):
    """A stack with two nodes, of which pool-0 runs a job."""
    stack = PaperStack(tmp_path, mode)
    stack.config["backends"]["aws"] |= SETTINGS
    stack.config |= {"fleets": {"pool": cloud_fleet(2)}, "jobs": {"a": job()}}
    stack.up()
    assert stack.jobs["a"]["placements"][0]["node"] == "pool-0"
    return stack


def edit(stack, on_drift=None, **settings):
    stack.config["backends"]["aws"] |= settings
    if on_drift:
        stack.config["fleets"]["pool"]["on_drift"] = on_drift


def kept_nodes(project):
    offers = (item for item in project.state if item["type"].endswith(":Offers"))
    return [
        node for item in offers for node in Props(item["inputs"], object).need("decision", CapacityPlan).nodes
    ]


def outdated(project):
    return {node.name: node.outdated for node in kept_nodes(project) if node.outdated}


def both(*settings):
    return {"pool-0": settings, "pool-1": settings}


@both_modes
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"image": "image-2"}, "image"),
        ({"image": None}, "image"),
        ({"user": "admin"}, "user"),
        ({"public_ips": False}, "public_ips"),
        ({"network": {"subnets": ["subnet-2"], "security_groups": ["sg-1"]}}, "network.subnets"),
        ({"network": {"subnets": ["subnet-1"], "security_groups": ["sg-2"]}}, "network.security_groups"),
    ],
)
def test_outdated_nodes_are_named_and_kept_and_a_revert_clears_that(stack, settings, name):
    edit(stack, **settings)
    assert f"pool-0, pool-1 are outdated: an edit of {name} in backends.aws" in stack.preview().text
    for _ in range(2):
        stack.up()
        assert outdated(stack) == both(name)
    edit(stack, **{"user": None, "public_ips": None, **SETTINGS}, on_drift="replace")
    assert "outdated" not in stack.up().text
    assert (outdated(stack), stack.purchases, stack.hosts.started) == ({}, 2, ["a"])


@pytest.mark.parametrize(
    "settings",
    [
        {"user": "me"},  # which it had by default
        {"image": {"*": "image-1", "us-west-2": "image-2"}},
        {"network": {"subnets": ["subnet-0", "subnet-1"], "security_groups": ["sg-1", "sg-1"]}},
        {"network": {**SETTINGS["network"], "cluster_subnets": ["subnet-2"]}},
    ],
)
def test_an_edit_that_leaves_a_node_as_a_new_one_could_be_replaces_nothing(stack, settings):
    edit(stack, "replace", **settings)
    stack.up()
    assert (outdated(stack), stack.purchases) == ({}, 2)


def test_nodes_bought_after_the_edit_are_outdated_by_its_revert(stack):
    edit(stack, image="image-2")
    stack.config["fleets"]["pool"]["nodes"] = 3
    stack.up()
    edit(stack, image="image-1")
    stack.up()
    assert outdated(stack) == {"pool-2": ("image",)}


@both_modes
def test_replace_idle_takes_each_node_once_it_has_no_job(stack):
    edit(stack, "replace-idle", image="image-2")
    assert "pool-1 is replaced: it is outdated in image" in stack.up().text
    assert (outdated(stack), stack.purchases, stack.statuses) == ({"pool-0": ("image",)}, 3, {"a": "running"})
    assert stack.preview().steps == {}
    stack.finish("a")
    stack.up()
    assert (stack.purchases, len(stack.machines("pool")), stack.statuses) == (4, 2, {"a": "done"})
    assert (stack.up().steps, outdated(stack), stack.hosts.started) == ({}, {}, ["a"])


@both_modes
def test_replace_idle_leaves_a_silent_node(stack):
    stack.up()
    for shim in stack.machines("pool"):
        shim.silent = not shim.active_tasks()
    edit(stack, "replace-idle", image="image-2")
    stack.up()
    assert (outdated(stack), stack.purchases) == (both("image"), 2)


def test_replace_idle_takes_a_cluster_only_when_all_of_it_is_idle(aws, tmp_path):
    project, hosts = on_emulator(aws, tmp_path, cloud_fleet(2, "H100:8", placement="cluster"))
    first = live(aws)
    edit(project, "replace-idle", user="admin")
    project.up()
    assert (outdated(project), live(aws)) == (both("user"), first)
    hosts.history[0].exit()
    project.up()
    assert len(live(aws) - first) == len(live(aws)) == 2 and hosts.started == ["a"]


@both_modes
def test_replace_takes_busy_nodes_too_and_restarts_their_jobs(stack):
    edit(stack, "replace", image="image-2")
    text = stack.preview().text
    assert "replaced: it is outdated in image" in text
    assert ("This stops the running jobs a" in text) == (stack.mode == "Deployment")
    stack.up()
    assert (stack.purchases, len(stack.machines("pool")), stack.hosts.started) == (4, 2, ["a", "a"])
    assert (stack.up().steps, outdated(stack)) == ({}, {})


@both_modes
def test_a_replacement_that_is_sold_out_stops_nothing_and_can_be_reverted(stack):
    edit(stack, "replace", image="image-2")
    stack.cloud.sold_out = {"L4"}
    stack.up(fails=True)
    edit(stack, image="image-1")
    stack.up()
    assert (outdated(stack), len(stack.machines("pool")), stack.purchases) == ({}, 2, 2)
    assert (stack.hosts.started, stack.statuses) == (["a"], {"a": "running"})


def test_a_stopped_node_keeps_its_disk(stack):
    [idle] = [shim for shim in stack.machines("pool") if not shim.active_tasks()]
    stack.cloud.stop_machine(idle)
    edit(stack, "replace", image="image-2")
    stack.up()
    assert idle in stack.machines("pool") and outdated(stack) == {"pool-1": ("image",)}


def test_machines_of_a_killed_up_have_the_settings_that_it_ordered(stack):
    stack.config["fleets"]["pool"]["nodes"] = 3
    edit(stack, image="image-2")
    stack.is_killed = lambda: stack.purchases > 2
    stack.up(fails=True)
    stack.is_killed = lambda: False
    edit(stack, image="image-1")
    stack.up()
    assert (outdated(stack), stack.purchases) == ({"pool-2": ("image",)}, 3)


def test_a_launch_does_not_adopt_what_was_bought_with_other_settings_and_listed_late(stack):
    stack.config["fleets"]["pool"]["nodes"] = 3
    stack.is_killed = lambda: stack.purchases > 2
    stack.up(fails=True)
    late = stack.cloud.vms.pop("i-2")

    def list_it_after_the_plan():
        if any("Offers" in step for step in stack.applied):
            stack.cloud.vms.setdefault("i-2", late)

    stack.applied, stack.is_killed = [], list_it_after_the_plan
    edit(stack, image="image-2")
    stack.up()
    assert [machine.ref.id for machine in stack.cloud.live()] == ["i-0", "i-1", "i-3"]


def test_replacing_offers_forgets_no_outdated_node(stack):
    edit(stack, image="image-2")
    stack.up()
    stack.up("--replace", "**gpufleet:Offers::*")
    assert outdated(stack) == both("image")


@pytest.mark.parametrize("key", ["image", "network", "public_ips", "user", "regions"])
def test_a_value_that_a_preview_does_not_know_makes_nothing_outdated(tmp_path, key):
    stack = PaperStack(tmp_path, "Deployment")
    edit(stack, **SETTINGS, public_ips=False, user="admin")
    stack.config["fleets"]["pool"] = cloud_fleet(1, on_drift="replace")
    stack.up()
    (stack.root / "__main__.py").write_text(WITH_AN_UNKNOWN % key)
    preview = stack.preview()
    assert "outdated" not in preview.text and preview.steps_of("Instance") == {}
    assert (f"this preview does not know {key} yet" in preview.text) == (key != "regions")


def add_jump_host(stack):
    return {"hostname": stack.add_own_host().machine.address, "user": "me", "identity_file": "key"}


def test_public_nodes_are_not_sent_through_the_jump_host_of_a_private_network(stack):
    edit(stack, public_ips=False, proxy_jump=add_jump_host(stack))
    stack.config["fleets"]["pool"]["nodes"] = 3
    stack.up()
    stack.up()
    assert [bool(node.route.jump) for node in kept_nodes(stack)] == [False, False, True]


def test_a_jump_host_that_was_added_in_place_stays_when_nodes_become_outdated(stack):
    edit(stack, proxy_jump=add_jump_host(stack))
    stack.up()
    edit(stack, network=["subnet-2"])
    stack.up()
    assert [bool(node.route.jump and node.outdated) for node in kept_nodes(stack)] == [True, True]


def test_the_jump_host_that_outdated_nodes_need_is_not_dropped_with_the_edit(stack):
    edit(stack, proxy_jump=add_jump_host(stack))
    stack.up()
    edit(stack, "replace", network=["subnet-2"], proxy_jump=None)
    for shim in stack.machines("pool"):
        shim.silent = True
    assert "without the old jump host, pool-0, pool-1 can't be reached" in stack.up(fails=True).text
    assert (stack.purchases, len(stack.machines("pool"))) == (2, 2)


def on_emulator(rig, folder, fleet):
    hosts = PaperHosts(rig)
    config = {
        "backends": {rig.backend: rig.backend_config()},
        "catalog": write_catalog(folder / "catalog", rig),
        "fleets": {"pool": fleet},
        "jobs": {"a": job()},
    }
    project = InProcessProject(folder / "stack", config, env=rig.env(), open_transport=hosts.connect)
    project.up()
    return project, hosts


@pytest.mark.parametrize("backend", ["aws", "gcp", "azure"])
def test_a_public_node_is_still_reached_after_public_ips_is_turned_off(backend, request, tmp_path):
    rig = request.getfixturevalue(backend)
    project, hosts = on_emulator(rig, tmp_path, cloud_fleet(1, "H100:8"))
    [machine] = rig.machines()
    machine.private_address = "10.0.0.9"  # no host answers there
    project.config["backends"][backend]["public_ips"] = False
    hosts.history[0].exit()
    project.up()
    assert outdated(project) == {"pool-0": ("public_ips",)} and project.jobs["a"]["status"] == "done"
    assert project.nodes["pool-0"]["hostname"] == machine.address


def test_a_node_in_another_resource_group_is_found_and_replaced(azure, cloud_project):
    project = cloud_project(azure, fleets={"pool": bare(1, "H100:8")})
    project.up()
    first = live(azure)
    project.config["backends"]["azure"]["resource_group"] = "research"
    project.up()
    assert (outdated(project), live(azure)) == ({"pool-0": ("resource_group",)}, first)
    project.config["fleets"]["pool"]["on_drift"] = "replace-idle"
    assert "only `on_drift: replace` replaces it" in project.up().text and live(azure) == first
    project.config["fleets"]["pool"]["on_drift"] = "replace"
    project.up()
    assert ["/research/" in machine.id for machine in azure.machines()] == [True]


def test_only_the_nodes_in_a_subnet_that_was_dropped_are_replaced(aws, cloud_project):
    first, second, third = map(aws.add_subnet, (*aws.zones, aws.zones[1]))
    aws.set_capacity(aws.zones[0], aws.gpu_type.name, 1)
    project = cloud_project(aws, fleets={"pool": bare(2, on_drift="replace")})
    edit(project, regions=[aws.region], network=[first, second])
    project.up()
    before = live(aws)
    edit(project, network=[first, third])
    project.up()
    assert [machine.extra["subnet"].id for machine in aws.machines()] == [first, third]
    assert len(before & live(aws)) == 1
