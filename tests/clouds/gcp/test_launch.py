import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from gpufleet.clouds import teardown
from gpufleet.clouds.errors import CloudError, InUse, NoCapacity, OutcomeUnknown, Throttled, TokenSpent
from gpufleet.clouds.gcp.adapter import GcpCloud
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.errors import check_operation
from gpufleet.clouds.gcp.metadata import launch_metadata
from gpufleet.clouds.registry import connect
from gpufleet.clouds.retry import with_retries
from gpufleet.model.cloud import STACK_TAG, Network
from gpufleet.model.desired import Timeouts
from gpufleet.model.hardware import Gpu
from tests.rigs.cloud_user import OWNER, STRANGER
from tests.rigs.gcp.wire import PROJECT, ROOT


def sent(rig):
    return rig.machines()[-1].extra["properties"]


def n1(rig, gpu, count):
    offer = rig.offer(rig.vm_types["n1-standard-8"])
    gpus = tuple(Gpu("nvidia", gpu, 16384, index) for index in range(count))
    return replace(offer, shape=replace(offer.shape, gpus=gpus))


@pytest.mark.slow
def test_64_nodes_take_one_insert_and_are_read_across_pages(rig, user):
    rig.raise_quotas()
    rig.page_size, rig.hidden_polls = 25, 1
    assert [machine.slot for machine in user.launch(64)] == list(range(64))
    assert len(rig.calls_to("launch")) == 1 and len(rig.calls) < 16


def test_a_replacement_coexists_with_its_node_and_names_survive_labels(rig, user):
    fleet, stack = "Big_Train." + "x" * 70, "My Project/" + "prod" * 20
    for _ in range(2):
        user.launch(fleet=fleet, tags={STACK_TAG: stack})
    assert [(machine.fleet, machine.slot, machine.stack) for machine in user.live()] == [
        (fleet, 0, stack)
    ] * 2


def test_tags_become_labels_with_a_warning(rig, user, caplog):
    user.launch(tags={"Cost Center": "R&D", "plain_one": "é-1"})
    assert {"cost_center": "r_d", "plain_one": "é-1"}.items() <= rig.machines()[0].tags.items()
    [warning] = caplog.messages
    assert "Cost Center=R&D" in warning and "cost_center=r_d" in warning


@pytest.mark.parametrize(
    "tags", [{"1st": "a"}, {"a": "x" * 64}, {"Team": "a", "team": "b"}, {f"k{n}": "" for n in range(61)}]
)
def test_tags_that_no_label_can_hold_are_refused_first(rig, user, tags):
    with pytest.raises(CloudError, match=r"^tags"):
        user.launch(tags=tags)
    assert rig.changes() == []


def test_a_deletion_under_way_is_not_a_stop_or_a_preemption(rig, cloud, user):
    stopped, ending = user.launch(2, offer=rig.offer(spot=True))
    rig.terminate_polls = 100
    rig.stop(stopped.ref.id)
    for _ in range(2):
        cloud.terminate([ending.ref])
    assert [(m.state, m.preempted) for m in user.live()] == [("stopped", False), ("terminating", False)]


def test_a_preempted_vm_is_reported_even_once_its_operation_has_expired(rig, user):
    [machine] = user.launch(offer=rig.offer(spot=True))
    rig.preempt(machine.ref.id)
    [seen] = user.live()
    assert (seen.state, seen.preempted, seen.reason) == ("stopped", True, "preempted")
    rig.operations.clear()
    assert user.live() == [seen]


def test_a_token_outlives_a_stockout_and_gcps_memory_of_it(rig, cloud, user):
    request = user.request(2)
    rig.inject("no-capacity", "launch")
    with pytest.raises(NoCapacity):
        cloud.launch(request)
    launched = cloud.launch(request)
    rig.operations.clear()
    assert cloud.launch(request) == launched and len(rig.machines()) == 2


def test_a_repeat_never_ends_or_replaces_what_is_left_of_a_cluster(rig, cloud, user):
    request = user.request(2, **user.cluster())
    gone, kept = cloud.launch(request)
    rig.vanish(gone.ref.id)
    with pytest.raises(OutcomeUnknown, match="only 1 of the 2"):
        cloud.launch(request)
    assert [machine.id for machine in rig.machines()] == [kept.ref.id]
    rig.vanish(kept.ref.id)
    with pytest.raises(TokenSpent):
        cloud.launch(request)


def test_an_operation_that_never_ends_is_an_unknown_outcome(rig, user, monkeypatch):
    user.launch()
    monkeypatch.setattr("tests.rigs.gcp.rig._LONGEST_WAIT", 0)
    rig.operation_seconds, naps = 3600, []
    user.cloud = GcpCloud(
        Api(rig.account(), SimpleNamespace(now=lambda: 400.0 * len(naps), sleep=naps.append))
    )
    with pytest.raises(OutcomeUnknown, match="15 minutes"):
        user.launch()
    assert len(naps) == 3


def test_an_unreachable_zone_is_not_an_empty_one(rig, cloud):
    rig.unreachable_zones = {rig.zones[1]}
    with pytest.raises(OutcomeUnknown, match=rig.zones[1]):
        cloud.machines(rig.region, OWNER)
    assert cloud.machines(rig.regions[1], OWNER) == []


def test_n1_offers_differ_by_their_attached_gpus(rig, cloud, user):
    rig.stop_selling(rig.zones[1], "nvidia-tesla-v100")
    t4, v100 = cloud.availability(rig.region, [n1(rig, "T4", 2), n1(rig, "V100", 1)])
    assert (t4.zones, v100.zones, t4.clusterable) == (rig.zones, rig.zones[:1], False)
    assert user.launch(offer=t4)[0].offer_key == t4.key != v100.key
    assert sent(rig)["guestAccelerators"] == [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}]


@pytest.mark.parametrize(
    ("name", "spot"), [("e2-standard-2", False), ("e2-standard-2", True), ("n4-standard-2", False)]
)
def test_each_family_gets_the_scheduling_and_boot_disk_that_it_takes(rig, user, name, spot):
    [machine] = user.launch(offer=rig.offer(rig.vm_types[name], spot=spot))
    assert (machine.instance_type, machine.spot) == (name, spot)


@pytest.mark.parametrize(
    ("quotas", "spot", "expected"),
    [
        ({"NVIDIA_T4_GPUS": (4, 3)}, False, "no-quota"),
        ({"NVIDIA_T4_GPUS": (4, 2)}, False, None),
        ({"NVIDIA_V100_GPUS": (0, 0)}, False, None),
        ({"GPUS_ALL_REGIONS": (1, 0)}, False, "no-quota"),
        ({"CPUS": (24, 20)}, False, "no-quota"),
        ({"NVIDIA_T4_GPUS": (0, 0), "PREEMPTIBLE_NVIDIA_T4_GPUS": (2, 0)}, True, None),
        ({"NVIDIA_T4_GPUS": (2, 0), "PREEMPTIBLE_NVIDIA_T4_GPUS": (0, 0)}, True, None),
        ({"NVIDIA_T4_GPUS": (2, 0), "PREEMPTIBLE_NVIDIA_T4_GPUS": (1, 0)}, True, "no-quota"),
    ],
)
def test_quotas(rig, cloud, quotas, spot, expected):
    rig.raw_quotas = quotas
    assert cloud.availability(rig.region, [replace(n1(rig, "T4", 2), spot=spot)])[0].unavailable == expected


def test_a_shared_reservation_is_found_in_every_zone_and_matched_in_full(rig, cloud, user):
    written = "projects/bank/reservations/t4s"
    gpus = [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}]
    properties = {"guestAccelerators": gpus, "localSsds": [{"interface": "NVME"}] * 2}
    for zone, assured in zip(rig.zones, (1, 3), strict=True):
        extra = {"properties": properties, "assured": assured}
        rig.add_reservation(
            rig.vm_types["n1-standard-8"], 5, zone=zone, used_by_others=1, extra=extra
        ).id = written
    full, roomy = cloud.reservations([written], rig.regions)
    assert [(r.zone, r.free, r.gpu_name, r.gpu_count) for r in (full, roomy)] == [
        (rig.zones[0], 0, "T4", 2),
        (rig.zones[1], 2, "T4", 2),
    ]
    rig.raw_quotas = {"NVIDIA_T4_GPUS": (10, 10)}  # taken by the reservation itself
    offers = cloud.availability(rig.region, [replace(n1(rig, "T4", 2), reservation=r) for r in (full, roomy)])
    assert [(o.zones, o.unavailable) for o in offers] == [
        (rig.zones[:1], "reservation-full"),
        (rig.zones[1:], None),
    ]
    assert user.launch(offer=offers[1], zone=rig.zones[1])[0].reservation == written
    assert sent(rig)["reservationAffinity"]["values"] == [written]


@pytest.mark.parametrize("kind", ["calendar", "dense"])
def test_bound_reservations_use_their_own_placement_and_never_ours(rig, user, kind):
    held = rig.add_reservation(rig.cluster_type, own_placement=True, extra={kind: True})
    offer = replace(user.reserved_offer(held), reservation_only=kind == "calendar")
    machines = user.launch(2, **user.cluster() | {"offer": offer})
    assert [machine.group for machine in machines] == [None, None] and offer.reservation.own_placement
    assert sent(rig)["resourcePolicies"] == [f"{held.id}-policy"]
    assert sent(rig)["scheduling"]["provisioningModel"] == "RESERVATION_BOUND"


def test_a_vanished_reservation_is_skipped_with_a_warning(rig, user, caplog):
    offer = user.reserved_offer(rig.add_reservation())
    rig.reservation_by_id.clear()
    with pytest.raises(NoCapacity):
        user.launch(offer=offer)
    assert offer.reservation.id in caplog.text and rig.changes() == []


@pytest.mark.parametrize("written", ["mine", "family/ours", f"{ROOT}projects/{PROJECT}/global/images/mine"])
def test_an_image_of_ones_own_sets_the_least_disk(rig, user, written):
    rig.add_image("mine", "ours", size_gb=200)
    assert user.launch(image=written)[0].disk_gb == 200


def test_an_image_that_does_not_exist_names_its_key(rig, user):
    with pytest.raises(CloudError, match=r"no image retired\. Set `image`"):
        user.launch(image="retired")
    assert rig.changes() == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user": "a b\nroot"}, "backends.gcp.user"),
        ({"networks": {"us-central1": Network(("typo",))}}, "has no subnet typo in us-central1"),
        (
            {"networks": {"us-central1": Network(("regions/us-west1/subnetworks/a",))}},
            "is not in us-central1",
        ),
        (
            {"networks": {"us-central1": Network(("projects/host/regions/us-central1/subnetworks/a",))}},
            "Shared VPC",
        ),
    ],
)
def test_bad_settings_name_their_key_and_change_nothing(rig, user, settings, message):
    rig.add_subnet("a", project="host")
    user.cloud = connect(rig.account(**settings))
    with pytest.raises(CloudError, match=message):
        user.launch()
    assert rig.changes() == []


def test_a_project_with_no_default_vpc_is_told_what_to_set(rig, user):
    rig.vpcs.clear()
    with pytest.raises(CloudError, match=r"Set backends\.gcp\.network"):
        user.launch()


def test_the_firewall_admits_ssh_and_the_stacks_own_nodes_only(rig, user):
    user.launch()
    rules = {rule.id.rpartition("-")[2]: rule.extra for rule in rig.helpers()}
    tags = set(sent(rig)["tags"]["items"])
    assert all(set(rule["targetTags"]) <= tags for rule in rules.values()) and len(rules) == 3
    assert rules["ssh"]["allowed"] == [{"IPProtocol": "tcp", "ports": ["22"]}]
    assert rules["peers"]["sourceTags"] == [f"gf-{OWNER}"] and "sourceRanges" not in rules["peers"]
    assert rules["rest"]["denied"] == [{"IPProtocol": "all"}] and 1000 < rules["rest"]["priority"] < 65534


def test_a_shared_vpc_works_with_its_own_rules_and_only_where_it_has_a_subnet(rig, user):
    network = Network((rig.add_subnet("a", project="host"),), security_groups=("allow-ssh",))
    user.cloud = connect(rig.account(networks={rig.region: network}))
    user.launch()
    assert sent(rig)["tags"]["items"] == ["allow-ssh"] and rig.helpers() == []
    assert user.cloud.availability(rig.regions[1], [rig.offer(region=rig.regions[1])])[0].zones == ()


def test_a_cluster_moves_on_from_a_zone_that_its_roce_vpc_is_not_in(rig, user):
    rdma = [rig.add_subnet(f"rdma{n}", "roce", roce_zone=rig.zones[1]) for n in range(8)]
    network = Network((rig.add_subnet("main"),), ("ssh",), (*rdma, rig.add_subnet("second")))
    user.cloud = connect(rig.account(networks={rig.region: network}))
    a4 = rig.vm_types["a4-highgpu-8g"]
    with pytest.raises(NoCapacity, match="RoCE"):
        user.launch(**user.cluster(a4))
    user.launch(**user.cluster(a4, rig.zones[1]))
    assert [nic["nicType"] for nic in sent(rig)["networkInterfaces"]] == ["GVNIC"] * 2 + ["MRDMA"] * 8


@pytest.mark.parametrize("has_docker", [False, True])
def test_logins_wait_for_docker_only_where_it_must_be_installed(rig, user, tmp_path, has_docker):
    metadata = launch_metadata(rig.account(), user.request())
    nologin, log = tmp_path / "nologin", tmp_path / "log"
    tools = ["apt-get", "nvidia-ctk", "systemctl", "google_metadata_script_runner", *["docker"] * has_docker]
    for name in tools:
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> {log}\n')
        (tmp_path / name).chmod(0o755)
    for name in ("grep", "rm", "timeout"):
        (tmp_path / name).symlink_to(shutil.which(name))
    log.touch()

    def run(script):
        script = script.replace("/etc/nologin", str(nologin))
        subprocess.run(["/bin/bash", "-c", script], env={"PATH": str(tmp_path)}, check=True)

    run(yaml.safe_load(metadata["user-data"])["bootcmd"][0])
    assert nologin.exists() != has_docker
    run(metadata["startup-script"])
    assert not nologin.exists()
    assert [word in log.read_text() for word in ("install docker.io", "runtime configure")] == [
        not has_docker
    ] * 2


@pytest.mark.parametrize(
    ("status", "errors", "expected"),
    [
        (503, {"VM_MIN_COUNT_NOT_REACHED": ""}, NoCapacity),
        (503, {"VM_MIN_COUNT_NOT_REACHED": "", "INTERNAL_ERROR": ""}, OutcomeUnknown),
        (400, {"VM_MIN_COUNT_NOT_REACHED": "", "IP_SPACE_EXHAUSTED": ""}, NoCapacity),
        (403, {"RESOURCE_OPERATION_RATE_EXCEEDED": ""}, Throttled),
        (
            412,
            {"CONDITION_NOT_MET": "Constraint constraints/compute.vmExternalIpAccess violated"},
            CloudError,
        ),
        (
            412,
            {"CONDITION_NOT_MET": "Labels fingerprint either invalid or resource labels have changed"},
            InUse,
        ),
    ],
)
def test_a_failed_operation_is_judged_by_its_cause(status, errors, expected):
    causes = [SimpleNamespace(code=code, message=message) for code, message in errors.items()]
    with pytest.raises(CloudError) as raised:
        check_operation(
            "call", SimpleNamespace(error=SimpleNamespace(errors=causes), http_error_status_code=status)
        )
    assert type(raised.value) is expected


def test_a_reservation_that_ends_during_the_launch_is_no_capacity(rig, user):
    offer, held = user.reserved_offer(rig.add_reservation()), rig.inject("hang-before", "launch")
    with ThreadPoolExecutor(1) as pool:
        launch = pool.submit(user.launch, offer=offer)
        held.reached.wait(60)
        rig.reservation_by_id.clear()
        held.release()
    assert type(launch.exception()) is NoCapacity and rig.machines() == []


def test_a_sweep_waits_for_a_bulk_insert_whose_vms_do_not_show_yet(rig, cloud, user):
    user.launch(2)
    (operation,) = (op for op in rig.operations.values() if op.fields["operationType"] == "bulkInsert")
    operation.until = lambda: len(rig.calls_to("zone_operations.get")) >= 2
    for machine in rig.machines():
        machine.visible_at_poll = float("inf")
    assert cloud.aux_resources(rig.region, STRANGER) == []

    def sleep(seconds):
        for machine in rig.machines() if operation.done else ():
            machine.visible_at_poll = 0

    clock = SimpleNamespace(now=time.time, sleep=sleep)
    teardown.sweep(with_retries(cloud, clock), rig.region, OWNER, Timeouts())
    assert rig.everything() == []
