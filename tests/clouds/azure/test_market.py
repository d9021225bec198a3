"""What is left of a subscription's quotas and subnets, and when its reservations start."""

import time
from types import SimpleNamespace

import pytest

from gpufleet.clouds.azure.adapter import AzureCloud
from gpufleet.clouds.azure.api import Api
from gpufleet.clouds.errors import NoQuota
from gpufleet.model.cloud import Network

DAY = 86400


def room(cloud, offer):
    return {limit.name: (limit.free, limit.per_machine) for limit in cloud.limits(offer, "1", False)}


def test_limits_are_what_is_left_after_all_machines(scene, rig):
    subnets = rig.subnet(rig.region, "a"), rig.subnet(rig.region, "b")
    cloud = scene.reconnect(networks={rig.region: Network(subnets)})
    rig.subnet_sizes, rig.regional_cores = {"a": 2, "b": 3}, 10
    rig.set_quota(rig.region, rig.gpu_type.name, 3, spot=True)
    room(cloud, rig.offer())
    scene.launch()
    scene.launch(1, rig.offer(rig.cpu_type))
    scene.launch(1, rig.offer(rig.cpu_type, spot=True))
    shared = {
        "Azure's quota of public IP addresses in eastus": (17, 1),
        "the subnet a and b in eastus": (2, 1),
    }
    assert room(cloud, rig.offer()) == {
        "Azure's quota of vCPUs of standardNC4as_T4_v3Family in eastus": (28, 4),
        "Azure's quota of all vCPUs in eastus": (4, 4),
        **shared,
    }
    assert room(cloud, rig.offer(spot=True)) == {"Azure's quota of spot vCPUs in eastus": (10, 4), **shared}
    assert room(cloud, scene.reserved(rig.add_reservation())) == shared
    assert [limit.of_machines for limit in cloud.limits(rig.offer(), "1", False)] == [
        True,
        True,
        False,
        False,
    ]


def test_the_regional_total_rules_out_a_size_whose_family_has_room(scene, rig):
    rig.regional_cores = 10
    offers = [rig.offer(), rig.offer(rig.dear_gpu_type), rig.offer(rig.dear_gpu_type, spot=True)]
    assert [o.unavailable for o in scene.cloud.availability(rig.region, offers)] == [None, "no-quota", None]
    with pytest.raises(NoQuota):
        scene.launch(1, offers[1])


def test_limits_leave_out_what_does_not_apply_or_may_not_be_read(scene, rig):
    assert len(room(scene.reconnect(public_ips=False, networks=None), rig.offer())) == 2
    rig.quotas_readable = False
    assert room(scene.reconnect(), rig.offer()) == {}


def test_a_region_is_asked_once_a_minute_however_many_offers_there_are(scene, rig):
    clock = SimpleNamespace(now=lambda: 0)
    cloud, offers = AzureCloud(Api(rig.account(), clock)), [rig.offer(kind) for kind in rig.types.values()]
    cloud.availability(rig.region, offers)
    rig.calls.clear()
    for offer in offers:
        room(cloud, offer)
    assert [call.action for call in rig.calls] == ["list_network_usages", "list_subnet_usages"]
    rig.address_quota, clock.now = 7, lambda: 61
    assert room(cloud, offers[0])["Azure's quota of public IP addresses in eastus"] == (7, 1)


@pytest.mark.parametrize("days", [0, 3])
def test_a_block_has_its_size_and_dates_until_azure_delivers_it(scene, rig, days):
    start = (time.time() // DAY + days) * DAY
    block = rig.add_reservation(
        count=4, state="not-started", starts_at=start, ends_at=start + 7 * DAY, extra={"by_day": True}
    )
    found = scene.reserved(block).reservation
    assert (found.state, found.total, found.free) == ("not-started", 4, 4)
    assert (found.starts_at, found.ends_at) == (start, start + 7 * DAY)


@pytest.mark.parametrize(("azures", "ours"), [("Approved", "not-started"), ("Declined", "unusable")])
def test_a_future_reservation_that_azure_has_turned_down_is_not_waited_for(scene, rig, azures, ours):
    future = rig.add_reservation(state="not-started", ends_at=None, extra={"future_state": azures})
    found = scene.reserved(future).reservation
    assert (found.state, azures in found.detail) == (ours, ours == "unusable")
