import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpufleet.clouds.azure.adapter import AzureCloud
from gpufleet.clouds.azure.api import Api
from gpufleet.clouds.errors import (
    CloudError,
    InUse,
    NoCapacity,
    NoQuota,
    OutcomeUnknown,
    Throttled,
    TokenSpent,
)
from gpufleet.model.cloud import Network

SHARED = ["resource-group", "security-group"]


def test_a_vm_takes_its_parts_with_it(scene, rig):
    (machine,) = scene.launch()
    assert scene.kinds() == ["address", "interface", "os-disk", *SHARED]
    assert (machine.state, machine.public_ip) == ("running", rig.machines()[0].address)
    scene.cloud.terminate([machine.ref])
    assert rig.machines() == []
    assert scene.kinds() == SHARED


def test_only_ssh_is_open(scene, rig):
    scene.launch()
    (guard,) = rig.helpers_of("security-group")
    assert [rule["properties"]["destinationPortRange"] for rule in guard.extra["rules"]] == ["22"]
    assert rig.helpers_of("interface")[0].extra["guard"] == guard.id


def test_a_private_vm_in_the_users_own_groups_adds_only_its_own_parts(scene, rig):
    network = Network((rig.subnet(rig.region),), (rig.security_group(rig.region),))
    options = {**rig.options(), "resource_group": "research"}
    scene.reconnect(networks={rig.region: network}, public_ips=False, options=options)
    (machine,) = scene.launch()
    assert (machine.public_ip, machine.private_ip) == (None, rig.machines()[0].private_address)
    assert scene.kinds() == ["interface", "os-disk"]


def test_failed_allocations_are_deleted_and_the_rest_kept(scene, rig):
    rig.set_capacity(rig.zones[0], rig.gpu_type.name, 2)
    assert len(scene.launch(4)) == 2
    assert scene.kinds() == sorted(["address", "interface", "os-disk"] * 2 + SHARED)


@pytest.mark.parametrize(("limit", "expected"), [("capacity", NoCapacity), ("quota", NoQuota)])
def test_a_short_cluster_is_rolled_back(scene, rig, limit, expected):
    getattr(rig, f"set_{limit}")(rig.region if limit == "quota" else rig.zones[0], rig.cluster_type.name, 2)
    with pytest.raises(expected):
        scene.cloud.launch(scene.cluster(3))
    assert rig.machines() == []
    assert scene.kinds() == SHARED


def test_a_rollback_that_fails_is_not_called_no_capacity(scene, rig):
    rig.set_capacity(rig.zones[0], rig.cluster_type.name, 1)
    request = scene.cluster()
    rig.inject("fail", "terminate")
    with pytest.raises(OutcomeUnknown):
        scene.cloud.launch(request)
    with pytest.raises(NoCapacity):
        scene.cloud.launch(request)
    assert rig.machines() == []


def test_infiniband_nodes_share_a_scale_set_and_stay_in_their_zone(scene, rig):
    rig.hidden_polls = 5
    request = scene.cluster()
    first = scene.cloud.launch(request)
    later = scene.cloud.launch(replace(request, slots=(2,), token="f" * 32))
    (scale_set,) = rig.helpers_of("scale-set")
    assert scale_set.extra["properties"]["singlePlacementGroup"] is True
    for vm in rig.machines():
        assert vm.extra["properties"]["virtualMachineScaleSet"]["id"].lower() == scale_set.id
        assert (vm.zone, vm.group) == (request.zone, request.group.id)
    (aux_resource,) = [
        one for one in scene.cloud.aux_resources(rig.region, scene.owner) if one.kind == "scale-set"
    ]
    with pytest.raises(InUse):
        scene.cloud.delete_aux_resource(aux_resource)
    scene.cloud.terminate([machine.ref for machine in first + later])
    scene.cloud.delete_group(request.group)
    assert scene.kinds() == SHARED


def test_a_throttled_launch_goes_on_where_it_stopped(scene, rig):
    rig.hidden_polls = 0
    request = scene.request(3)
    rig.inject("throttle", "launch")
    with pytest.raises(Throttled):
        scene.cloud.launch(request)
    assert [machine.slot for machine in scene.cloud.launch(request)] == [0, 1, 2]
    assert len(rig.calls_to("launch")) == 4


def test_a_repeat_finds_vms_that_listings_leave_out(scene, rig):
    rig.hidden_polls = 5
    request = scene.request(2)
    assert scene.cloud.launch(request) == scene.cloud.launch(request)
    assert len(rig.machines()) == 2


def test_a_replacement_lives_beside_the_node_that_it_replaces(scene, rig):
    old, new = scene.launch()[0], scene.launch()[0]
    assert (old.name, len(rig.machines())) == (new.name, 2)


def test_terminate_does_not_wait_and_spends_the_token(scene, rig):
    rig.hidden_polls = 0
    request = scene.request()
    (machine,) = scene.cloud.launch(request)
    rig.operation_seconds = 600
    scene.cloud.terminate([machine.ref])
    assert [m.state for m in scene.cloud.machines(rig.region, scene.owner)] == ["terminating"]
    with pytest.raises(TokenSpent):
        scene.cloud.launch(request)


@pytest.mark.slow
def test_64_vms_are_all_ordered_before_any_is_made_and_listed_in_few_calls(scene, rig):
    rig.hidden_polls = 0
    scene.reconnect(
        networks={rig.region: Network((rig.subnet(rig.region),), (rig.security_group(rig.region),))}
    )
    rig.raise_quotas().operation_seconds = 600
    ticks = itertools.count(step=100)
    clock = SimpleNamespace(now=lambda: next(ticks), sleep=lambda _: None)
    impatient = AzureCloud(Api(scene.cloud.api.account, clock, timeout=150))
    with pytest.raises(OutcomeUnknown, match="took over 150 s"):
        impatient.launch(scene.request(64))
    assert len(rig.machines()) == 64
    rig.calls.clear()
    machines = impatient.machines(rig.region, scene.owner)
    assert len({machine.public_ip for machine in machines}) == 64
    assert {machine.state for machine in machines} == {"pending"}
    assert len(rig.calls) == 8  # four listings of two pages


def test_an_evicted_spot_vm_is_preempted_but_one_shut_down_is_not(scene, rig):
    rig.hidden_polls = 0
    evicted, halted = scene.launch(2, rig.offer(spot=True))
    rig.preempt(evicted.ref.id)
    rig.stop(halted.ref.id)
    found = scene.cloud.machines(rig.region, scene.owner)
    assert [(m.state, m.preempted) for m in found] == [("stopped", True), ("stopped", False)]


def test_a_reservation_never_overflows(scene, rig):
    offer = scene.reserved(rig.add_reservation(count=3, used_by_others=1))
    assert len(scene.launch(4, offer)) == 2
    with pytest.raises(NoCapacity, match="too few free slots"):
        scene.launch(1, offer)
    assert len(rig.calls_to("launch")) == 2


def test_a_slot_lost_to_someone_else_in_mid_launch_is_given_back(scene, rig):
    reservation = rig.add_reservation(count=1)
    offer = scene.reserved(reservation)
    held = rig.inject("hang-before", "launch")
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(scene.launch, 1, offer)
        assert held.reached.wait(60)
        reservation.used_by_others = 1
        held.release()
    with pytest.raises(NoCapacity, match="too few free slots"):
        launch.result()
    assert rig.machines() == []


def test_a_regional_reservation_takes_vms_with_no_zone(scene, rig):
    offer = scene.reserved(rig.add_reservation(extra={"regional": True}))
    assert scene.cloud.availability(rig.region, [offer])[0].zones == ("",)
    assert scene.launch(1, offer)[0].ref.zone == ""


def test_a_region_with_no_zones(scene, rig, monkeypatch):
    monkeypatch.setattr(rig, "zones_by_region", {"westus": ("",)})
    cloud = scene.reconnect()
    assert cloud.availability("westus", [rig.offer()])[0].zones == ("",)
    machine, disk = cloud.launch(scene.cluster())[0], scene.disk()
    assert (machine.ref.zone, disk.ref.zone) == ("", "")
    assert cloud.attach(disk.ref, machine.ref, False).name == "lun0"


@pytest.mark.parametrize(
    ("image", "sent"),
    [
        ("Canonical:a:b:1.0", {"publisher": "Canonical", "offer": "a", "sku": "b", "version": "1.0"}),
        ("/subscriptions/x/images/y", {"id": "/subscriptions/x/images/y"}),
        ("/CommunityGalleries/g/Images/i", {"communityGalleryImageId": "/CommunityGalleries/g/Images/i"}),
    ],
)
def test_image_forms(scene, rig, image, sent):
    scene.reconnect(images={"*": "never:this:one:1"})
    scene.launch(image=image)
    assert scene.sent()["properties"]["storageProfile"]["imageReference"] == sent


def test_a_missing_image_stops_the_launch(scene):
    with pytest.raises(CloudError, match="PlatformImageNotFound") as caught:
        scene.launch(image="nobody:a:b:latest")
    assert type(caught.value) is CloudError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"networks": None}, "no default network"),
        ({"networks": {"eastus": Network(("nodes",))}}, "'nodes' is not a whole resource id"),
        ({"tags": {"cost/centre": "x"}}, "'cost/centre'"),
        ({"tags": {"note": "x" * 257}}, "at most 256"),
        ({"tags": {"Team": "a", "team": "b"}}, "ignores letter case"),
        ({"tags": {f"k{n}": "" for n in range(46)}}, "at most 50"),
    ],
)
def test_bad_settings_change_nothing(scene, rig, settings, message):
    scene.reconnect(**settings)
    with pytest.raises(CloudError, match=message):
        scene.launch()
    assert rig.changes() == []


def test_names_that_differ_only_in_what_azure_refuses_stay_apart(scene, rig):
    rig.hidden_polls = 0
    fleets = ["Big_Run", "big-run", "x" * 100, "-"]
    for fleet in fleets:
        scene.launch(fleet=fleet, token="a" * 32)
    assert sorted(m.fleet for m in scene.cloud.machines(rig.region, None)) == sorted(fleets)


def test_a_full_subnet_gives_way_to_the_next(scene, rig):
    scene.reconnect(
        networks={rig.region: Network((rig.subnet(rig.region, "a"), rig.subnet(rig.region, "b")))}
    )
    rig.subnet_sizes = {"a": 1, "b": 1}
    assert len(scene.launch(2)) == 2
    with pytest.raises(NoCapacity, match="SubnetIsFull"):
        scene.launch()


def test_a_running_vm_whose_last_update_failed_is_left_alone(scene, rig):
    rig.hidden_polls = 0
    request = scene.request()
    before = scene.cloud.launch(request)
    rig.machines()[0].extra["update_error"] = {"code": "AttachDisksToVMFailed", "message": "No."}
    assert scene.cloud.launch(request) == scene.cloud.machines(rig.region, scene.owner) == before
    assert rig.calls_to("terminate") == []
