"""Quotas, subnets and spot prices."""

import pytest

from gpufleet.clouds.aws.adapter import AwsCloud, connect
from gpufleet.clouds.aws.api import FRESH_SECONDS, Api
from gpufleet.clouds.errors import NoCapacity
from gpufleet.model.cloud import Network
from tests.rigs.cloud_state import MachineType
from tests.rigs.cloud_user import STRANGER
from tests.rigs.memory_cloud import FakeClock

P4 = MachineType("p4d.24xlarge", 96, 1152, 30.0, 8, "A100", 40.0)


def room(cloud, offer, zone, cluster=False):
    return [(limit.free, limit.per_machine) for limit in cloud.limits(offer, zone, cluster)]


@pytest.mark.parametrize(
    ("own_quota", "p4", "p5", "unavailable"),
    [(True, 0, 1, None), (True, 2, 0, None), (True, 1, 0, "no-quota"), (False, 2, 1, None)],
)
def test_a_spot_p5_has_the_larger_of_two_quotas(rig, cloud, own_quota, p4, p5, unavailable):
    rig.has_p5_spot_quota = own_quota
    rig.set_quota(rig.region, P4.name, p4, spot=True)
    rig.set_quota(rig.region, rig.cluster_type.name, p5, spot=True)
    rig.set_quota(rig.region, rig.gpu_type.name, 0, spot=True)
    offers = [rig.offer(rig.cluster_type, spot=True), rig.offer(spot=True)]
    assert [each.unavailable for each in cloud.availability(rig.region, offers)] == [unavailable, "no-quota"]


def test_only_running_machines_of_the_same_family_and_market_use_a_quota(rig, cloud, user):
    rig.hidden_polls = 0
    rig.set_quota(rig.region, rig.gpu_type.name, 5)
    assert room(cloud, rig.offer(), rig.zones[0])[0] == (20, 4)
    rig.stop(user.launch(2, owner=STRANGER)[0].ref.id)
    user.launch(offer=rig.offer(MachineType("g5.2xlarge", 8, 32, 1.2, 1, "A10G", 24.0)))
    user.launch(offer=rig.offer(spot=True))
    user.launch(offer=rig.offer(rig.dear_gpu_type))
    assert room(cloud, rig.offer(), rig.zones[0])[0] == (20 - 4 - 8, 4)


def test_a_public_cluster_draws_on_the_address_quota_and_on_both_subnets(rig, user):
    zone, offer = rig.zones[0], rig.offer(rig.cluster_type)
    network = Network((rig.add_subnet(zone, size=16),), (), (rig.add_subnet(zone, size=32),))
    user.cloud = cloud = connect(rig.account(networks={rig.region: network}))
    user.boot(**user.cluster())
    assert room(cloud, offer, zone, True)[1:] == [(4, 1), (11 - 1, 1), (27 - 7, 7)]
    assert room(cloud, offer, zone)[1:] == [(10, 1)]
    private = connect(rig.account(networks={rig.region: network}, public_ips=False))
    assert room(private, offer, zone, True)[1:] == [(10, 1), (20, 7)]


def test_limits_reuse_what_availability_read_for_a_minute(rig):
    cloud = AwsCloud(Api(rig.account(), clock := FakeClock()))
    cloud.availability(rig.region, [rig.offer()])
    rig.calls.clear()
    for zone in rig.zones:
        cloud.limits(rig.offer(), zone, True)
    assert [call.action for call in rig.calls] == ["DescribeInstances"]
    rig.set_quota(rig.region, rig.gpu_type.name, 1)
    clock.sleep(FRESH_SECONDS)
    assert room(cloud, rig.offer(), rig.zones[0])[0] == (4, 4)


def test_one_call_gives_the_zones_that_sell_spot_and_their_prices(rig, cloud):
    name, (first, second) = rig.gpu_type.name, rig.zones
    rig.spot_price_by_zone[first, name] = 0.75
    rig.stop_selling(second, rig.cpu_type.name)
    offers = cloud.availability(rig.region, [rig.offer(spot=True), rig.offer(rig.cpu_type, spot=True)])
    assert [offer.zones for offer in offers] == [rig.zones, (first,)]
    assert cloud.spot_prices(rig.region, [name]) == {name: {first: 0.75, second: 0.32}}
    assert len(rig.calls_to("DescribeSpotPriceHistory")) == 1
    assert rig.calls_to("DescribeInstanceTypeOfferings") == []


def test_on_demand_keeps_a_zone_that_has_no_spot_price(rig, cloud):
    offers = [rig.offer(kind, spot=spot) for kind in (rig.gpu_type, rig.cpu_type) for spot in (False, True)]
    rig.spot_price_by_zone[rig.zones[0], rig.cpu_type.name] = None
    assert [offer.zones for offer in cloud.availability(rig.region, offers)] == [rig.zones] * 4
    [call] = rig.calls_to("DescribeInstanceTypeOfferings")
    assert call.params["Filters"][0]["Values"] == [rig.cpu_type.name]


def test_max_price_keeps_spot_out_of_a_dearer_zone(rig, user):
    rig.spot_price_by_zone[rig.zones[0], rig.gpu_type.name] = 0.75
    for most in (0.5, 0.0001):
        with pytest.raises(NoCapacity, match="SpotMaxPriceTooLow"):
            user.launch(2, offer=rig.offer(spot=True), max_price=most)
    assert len(user.launch(offer=rig.offer(spot=True), max_price=0.32, zone=rig.zones[1])) == 1
    assert len(rig.calls_to("launch")) == 3
