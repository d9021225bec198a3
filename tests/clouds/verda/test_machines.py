"""Verda's launches and deletes, and what they leave."""

import pytest

from gpufleet.clouds.errors import InUse, NoCapacity, NoQuota, OfferRefused, OutcomeUnknown, Throttled
from gpufleet.clouds.rest import Reply
from gpufleet.clouds.retry import with_retries
from gpufleet.clouds.teardown import sweep
from gpufleet.clouds.verda.api import error_of
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import STACK_TAG
from gpufleet.model.desired import Timeouts
from tests.rigs.cloud_user import OWNER, STRANGER


def sent(rig):
    return rig.calls_to("launch")[-1].params


def kinds(rig):
    return sorted(thing.kind for thing in rig.helpers())


def sweep_all(rig, cloud, clock=None):
    return sweep(with_retries(cloud, clock or rig.clock), rig.region, OWNER, Timeouts())


@pytest.mark.parametrize("quoted", [False, True])
def test_an_id_comes_bare_or_quoted(rig, user, quoted):
    rig.quotes_ids = quoted
    assert [machine.ref.id for machine in user.launch()] == [made.id for made in rig.machines()]


def test_the_longest_names_and_the_most_tags_fit_and_can_be_edited(rig, cloud, user):
    tags = {f"tag-{n}": "v" * 127 for n in range(capabilities("verda").tags.count)}
    [machine] = user.boot(fleet="f" * 41, slots=(9999,), tags={**tags, STACK_TAG: "s" * 200})
    assert (machine.name, len(rig.machines()[0].tags)) == ("f" * 41 + "-9999", 10)
    for _ in range(2):
        cloud.retag([machine.ref], {"tag-1": "", "new": "1", STACK_TAG: "s" * 200}, ["tag-0"])
    assert [rig.machines()[0].tags.get(key) for key in ("tag-0", "tag-1", "new")] == [None, "", "1"]
    assert len(rig.calls_to("retag")) == 4 and user.live() == [machine]


@pytest.mark.parametrize(("wanted", "bought"), [(20, 50), (None, 50), (300, 300)])
def test_an_os_disk_is_no_smaller_than_verda_allows(rig, user, wanted, bought):
    user.launch(offer=rig.offer(disk_gb=wanted))
    assert rig.machines()[0].disk_gb == bought


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (None, "24.04.cuda13.0.docker"),
        (
            ["ubuntu-22.04-cuda-12.4-docker", "ubuntu-24.04-cuda-12.10-open-docker"],
            "ubuntu-24.04-cuda-12.10-open-docker",
        ),
    ],
)
def test_the_image_is_the_types_newest_with_docker_and_is_looked_up_once(rig, user, names, chosen):
    rig.image_names = {rig.gpu_type.name: names} if names else {}
    user.launch(2)
    assert (sent(rig)["image"], len(rig.calls_to("images"))) == (chosen, 1)


def test_a_type_with_no_such_image_is_passed_over_unless_the_user_names_one(rig, cloud, user):
    rig.image_names[rig.gpu_type.name] = ["24.04.base", "jupyter"]
    with pytest.raises(OfferRefused, match=r"24\.04\.base, jupyter"):
        user.launch()
    [check] = cloud.check_region(rig.region, [user.request()], [])
    assert (check.outcome, rig.changes()) == ("failed", [])
    user.launch(image="24.04.base")
    assert sent(rig)["image"] == "24.04.base"


def test_a_users_volume_is_never_booted_as_an_os_disk(rig, user):
    with pytest.raises(OfferRefused, match="has no image"):
        user.launch(image=rig.add_disk(100).id)
    assert rig.changes() == []


@pytest.mark.parametrize("parameter", ["is_spot", "isSpot"])
def test_stock_has_spot_apart_and_is_read_once_for_all_regions(rig, cloud, parameter):
    def stock(region):
        offers = [rig.offer(region=region, spot=spot) for spot in (False, True)]
        return [offer.in_stock for offer in cloud.availability(region, offers)]

    rig.spot_parameter, rig.no_spot_stock = parameter, {rig.gpu_type.name}
    rig.set_capacity(rig.regions[1], rig.gpu_type.name, 0)
    assert list(map(stock, rig.regions)) == [[True, False], [False, False]]
    assert len(rig.calls_to("availability")) == 2
    rig.no_spot_stock = set()
    rig.clock.sleep(60)
    assert stock(rig.region) == [True, True]


def test_a_503_is_no_capacity_only_if_it_says_so(rig, user):
    rig.set_capacity(rig.region, rig.gpu_type.name, 1)
    rig.outage_after_launch = True
    with pytest.raises(OutcomeUnknown):
        user.launch()
    with pytest.raises(NoCapacity):
        user.launch()
    assert len(user.live()) == 1


def test_an_empty_balance_says_so_and_lets_the_fleet_go_elsewhere(rig, user):
    rig.balance = 0
    with pytest.raises(NoQuota, match="balance is too low"):
        user.launch()
    assert (
        type(error_of("POST /instances", Reply(403, {"code": "insufficient_funds", "message": ""})))
        is NoQuota
    )


def test_a_404_that_is_not_verdas_own_does_not_mean_gone():
    assert error_of("GET /instances/1", Reply(404, "<html>Not Found</html>")) is None


def test_a_lost_reply_before_the_create_is_no_unknown_launch_and_makes_no_second_key(rig, user):
    rig.inject("lose", "create_helper")
    with pytest.raises(Throttled):
        user.launch()
    user.launch(2)
    assert kinds(rig) == ["key", "os-disk", "os-disk"]


def test_a_key_and_a_script_serve_one_region_and_go_once_unused(rig, cloud, user):
    machines = user.boot(2, startup_script="echo 'hi'")
    user.launch(offer=rig.offer(region=rig.regions[1]))
    assert [made.extra["script"] for made in rig.machines()] == ["#!/bin/bash\necho 'hi'\n"] * 2 + [None]
    for machine in machines:
        listed = cloud.aux_resources(rig.region, OWNER)
        assert [(each.kind, each.in_use) for each in listed] == [("startup script", True), ("SSH key", True)]
        with pytest.raises(InUse):
            cloud.delete_aux_resource(listed[0])
        cloud.terminate([machine.ref])
    sweep_all(rig, cloud)
    assert kinds(rig) == ["key", "os-disk"]


@pytest.mark.parametrize("end", ["deleted", "deleted as spot", "evicted"])
def test_the_os_disk_goes_for_good_with_its_machine_and_no_volume_does(rig, cloud, user, end):
    volumes = user.disk().ref, cloud.find_disk(rig.region, rig.add_disk(30).id).ref
    [machine] = user.boot(offer=rig.offer(spot=end != "deleted"), disks=volumes)
    if end == "evicted":
        rig.preempt(machine.ref.id)
    else:
        cloud.terminate([machine.ref])
    assert (rig.machines(), kinds(rig), rig.trash) == ([], ["key"], {})
    assert [cloud.find_disk(rig.region, ref.id).attachments for ref in volumes] == [(), ()]


def test_a_machine_that_tells_no_os_disk_yet_keeps_its_volume_and_its_os_disk_is_swept(rig, cloud, user):
    volume = user.disk(owner=STRANGER)
    [machine] = user.boot(disks=(volume.ref,))
    rig.machines()[0].extra["status"] = "ordered"
    rig.os_disks()[0].extra["machine"] = None
    assert all(each.in_use for each in cloud.aux_resources(rig.region, OWNER))
    cloud.terminate([machine.ref])
    stray = cloud.aux_resources(rig.region, None)[0]
    assert (stray.kind, stray.owner, stray.in_use) == ("OS disk", OWNER, False)
    sweep_all(rig, cloud)
    assert [thing.id for thing in rig.everything()] == [volume.ref.id]


def test_an_os_disk_that_is_listed_before_its_machine_is_no_stray(rig, cloud, user):
    rig.hidden_polls = 100
    user.launch()
    rig.os_disks()[0].extra |= {"machine": None, "ready_at": rig.clock.now() + 60}
    disk = cloud.aux_resources(rig.region, OWNER)[0]
    assert (cloud.machines(rig.region, OWNER), disk.kind, disk.in_use) == ([], "OS disk", True)
    with pytest.raises(InUse):
        cloud.delete_aux_resource(disk)


def test_only_an_os_disk_that_gpufleet_named_is_swept(rig, cloud, user):
    user.boot(2)
    copied, _ = rig.os_disks()
    copied.extra["name"] += "-copy"
    for machine in rig.machines():
        rig.vanish(machine.id)
    sweep_all(rig, cloud)
    assert rig.everything() == [copied]


@pytest.mark.parametrize("reports_each_refusal", [True, False], ids=["207", "403"])
def test_a_delete_that_is_refused_while_one_provisions_ends_the_others(
    rig, cloud, user, reports_each_refusal
):
    rig.reports_each_refusal = reports_each_refusal
    running = user.boot()
    rig.boot_seconds = 3600
    booting = user.launch(slots=(1,))
    with pytest.raises(InUse, match="provisioning"):
        cloud.terminate([machine.ref for machine in booting + running])
    assert [made.id for made in rig.machines()] == [booting[0].ref.id]


def test_a_sweep_waits_until_a_provisioning_machine_can_be_deleted(rig, cloud, user):
    rig.boot_polls, rig.hidden_polls = 8, 0
    user.launch()
    sweep_all(rig, cloud)
    assert rig.everything() == [] and len(rig.calls_to("terminate")) > 1


@pytest.mark.parametrize("failure", ["no-capacity", "error", "installation-failed"])
def test_a_machine_that_fails_late_is_not_taken_for_gone(rig, cloud, user, failure):
    rig.fail_late(failure)
    [machine] = user.boot()
    assert (machine.state, machine.is_billed) == ("stopped", failure != "no-capacity") and machine.reason
    sweep_all(rig, cloud)
    assert rig.everything() == []


def test_a_machine_that_is_shut_down_bills_on_and_leaves_its_os_disk_in_the_trash(rig, cloud, user):
    [machine], [disk] = user.boot(), rig.os_disks()
    rig.power_off_from_guest(machine.ref.id)
    assert [(each.state, each.is_billed) for each in user.live()] == [("stopped", True)]
    sweep_all(rig, cloud)
    assert rig.everything() == [disk] == list(rig.trash.values())


def test_a_status_of_unknown_does_not_end_a_running_machine(rig, user):
    before = user.boot()
    rig.machines()[0].extra["status"] = "unknown"
    assert user.live() == before
