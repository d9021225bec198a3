"""The main failover paths, through the real SDKs and adapters."""

from dataclasses import replace

import pytest

from gpufleet.clouds.catalog.fetch import load_catalog
from gpufleet.clouds.catalog.search import find_offers
from gpufleet.clouds.errors import NoCapacity
from gpufleet.clouds.launch.order import launch
from gpufleet.clouds.retry import with_retries
from gpufleet.clouds.teardown import sweep
from gpufleet.model.cloud import Container
from gpufleet.model.desired import CloudFleet, Timeouts
from gpufleet.model.orders import Batch, Order
from gpufleet.model.requirements import Filters
from gpufleet.model.workloads import Workload
from tests.rigs.abilities import has
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_user import OWNER, public_key
from tests.rigs.memory_cloud import FakeClock

pytestmark = pytest.mark.slow
aws_only = pytest.mark.parametrize("backend", ["aws"])


class Shopper:
    def __init__(self, rig, folder):
        self.rig, self.clock = rig, FakeClock()
        rig.clock, self.said = self.clock, []
        self.accounts = {rig.backend: rig.account()}
        self.catalog = load_catalog([rig.backend], write_catalog(folder, rig))
        self.clouds = {rig.backend: with_retries(rig.connect(), self.clock)}

    def search(self, kind, **filters):
        fleet = CloudFleet(
            "train",
            filters=Filters(instance_types=(kind.sold_as or kind.name,), spot_policy="on-demand", **filters),
        )
        found = find_offers(fleet, self.accounts, self.catalog, self.clouds, self.clock.now())
        return replace(found, offers=tuple(o for o in found.offers if len(o.shape.gpus) == kind.gpu_count))

    def buy(self, found, count, **more):
        workloads = ()
        if has(self.rig.backend, "containers"):
            workloads = (Workload("ab12"),) * len(found.offers)
            more["containers"] = {"ab12": Container(self.rig.container_image, "reader", "of-the-registry")}
        batch = Batch(tuple(range(count)), found.offers, workloads=workloads)
        return launch(
            Order("train", (batch,), count, shim=False, **more),
            owner=OWNER,
            public_key=public_key(),
            accounts=self.accounts,
            clouds=self.clouds,
            timeouts=Timeouts(),
            max_offers=25,
            probe=None,
            clock=self.clock,
            log=self.said.append,
        )

    def assert_running(self, bought):
        assert {machine.id for machine in self.rig.machines()} == {item.machine.ref.id for item in bought}

    def sweep(self):
        self.rig.hidden_polls = 0
        for region in self.rig.regions:
            sweep(self.clouds[self.rig.backend], region, OWNER, Timeouts())
        assert self.rig.everything() == []


@pytest.fixture
def shopper(rig, shared_login, tmp_path):
    shopper = Shopper(rig, tmp_path)
    yield shopper
    shopper.sweep()


@aws_only
def test_64_nodes_take_few_calls(rig, shopper):
    rig.raise_quotas()
    bought = shopper.buy(shopper.search(rig.gpu_type), 64)
    assert len(bought) == 64 and len(rig.calls) <= 20, [call.action for call in rig.calls]
    shopper.assert_running(bought)


@aws_only
def test_nodes_spill_over_zones_and_regions_and_a_rerun_adopts_them(rig, shopper):
    rig.set_capacity(rig.zones[0], rig.gpu_type.name, 0)
    rig.set_capacity(rig.zones[1], rig.gpu_type.name, 1)
    found = shopper.search(rig.gpu_type)
    bought = shopper.buy(found, 3)
    assert [item.offer.region for item in bought] == [rig.region, rig.regions[1], rig.regions[1]]
    rig.capacity.clear()
    assert [item.machine.ref for item in shopper.buy(found, 3)] == [item.machine.ref for item in bought]
    shopper.assert_running(bought)


def test_a_lost_reply_with_late_listings_buys_once(rig, shopper):
    rig.hidden_polls = 3
    rig.inject("lose", "launch")
    shopper.assert_running(shopper.buy(shopper.search(rig.gpu_type), 2))
    assert len(rig.machine_by_id) == 2


@aws_only
def test_a_cluster_lands_whole_and_only_its_group_stays(rig, shopper):
    for zone in rig.zones:
        rig.set_capacity(zone, rig.cluster_type.name, 3)
    found = shopper.search(rig.cluster_type)
    bought = shopper.buy(found, 4, cluster=True)
    assert all(item.machine.public_ip for item in bought)
    assert [(group.region, group.id) for group in rig.groups()] == [
        (rig.regions[1], bought[0].machine.group.id)
    ]
    shopper.assert_running(shopper.buy(found, 4, cluster=True))
    shopper.assert_running(bought)
    rig.keep_groups_in_use(2)


@aws_only
def test_a_failed_launch_gives_back_and_can_be_run_again(rig, shopper):
    rig.set_capacity(rig.zones[0], rig.gpu_type.name, 1)
    rig.set_capacity(rig.zones[1], rig.gpu_type.name, 0)
    found = shopper.search(rig.gpu_type, regions=(rig.region,))
    rig.hidden_polls = 2
    with pytest.raises(NoCapacity, match=f"(?s){rig.zones[0]}.*{rig.zones[1]}"):
        shopper.buy(found, 2)
    assert not rig.machines()
    rig.capacity.clear()
    assert [item.machine.ref.zone for item in shopper.buy(found, 2)] == [rig.zones[0]] * 2


@aws_only
def test_reservations_fill_in_turn_and_never_overflow(rig, shopper):
    held = rig.add_reservation(count=1, zone=rig.zones[1]), rig.add_reservation(count=2)
    found = shopper.search(rig.gpu_type, reservations=tuple(item.id for item in held))
    with pytest.raises(NoCapacity):
        shopper.buy(found, 4)
    assert not rig.machine_by_id
    shopper.buy(found, 3)
    assert [machine.reservation for machine in rig.machines()] == [held[0].id, held[1].id, held[1].id]


@pytest.mark.needs(tokens=False)
def test_with_no_tokens_nodes_spill_over_regions_and_a_rerun_adopts_them(rig, shopper):
    found = shopper.search(rig.gpu_type)
    rig.set_capacity(rig.region, rig.gpu_type.name, 1)
    bought = shopper.buy(found, 3)
    assert [item.offer.region for item in bought] == [rig.region, rig.regions[1], rig.regions[1]]
    rig.capacity.clear()
    assert [item.machine.ref for item in shopper.buy(found, 3)] == [item.machine.ref for item in bought]
    shopper.assert_running(bought)


@pytest.mark.needs("live_stock")
def test_a_region_that_is_known_to_be_sold_out_is_not_tried_first(rig, shopper):
    rig.set_capacity(rig.region, rig.gpu_type.name, 0)
    [bought] = shopper.buy(shopper.search(rig.gpu_type), 1)
    assert (bought.offer.region, len(rig.calls_to("launch"))) == (rig.regions[1], 1)


@pytest.mark.needs(tokens=False)
def test_with_no_tokens_a_failed_launch_gives_back_its_machines(rig, shopper):
    found = shopper.search(rig.gpu_type, regions=(rig.region,))
    rig.set_capacity(rig.region, rig.gpu_type.name, 1)
    with pytest.raises(NoCapacity, match=rig.region):
        shopper.buy(found, 2)
    assert not rig.machines()


@pytest.mark.needs(tokens=False)
def test_a_machine_that_fails_late_is_removed_and_bought_elsewhere(rig, shopper):
    rig.fail_late()
    bought = shopper.buy(shopper.search(rig.gpu_type), 2)
    assert len(rig.calls_to("launch")) == 3
    shopper.assert_running(bought)


@pytest.mark.needs(tokens=False)
def test_a_machine_that_shows_only_after_its_slot_was_bought_again_is_ended(rig, shopper):
    found = shopper.search(rig.gpu_type)

    def show_all_at_the_second(machine_id, key):
        if rig.machine_by_id:
            rig.hidden_polls = 0
            rig.let_listings_catch_up()
        return rig.spare_address()

    rig.hidden_polls, rig.on_launch = 10_000, show_all_at_the_second
    rig.inject("lose", "launch")
    bought = shopper.buy(found, 1)
    assert len(rig.calls_to("launch")) == 2
    shopper.assert_running(bought)


@pytest.mark.needs("launch_seconds")
def test_launches_keep_to_their_clouds_pace_and_show_progress(rig, shopper):
    shopper.buy(shopper.search(rig.gpu_type), 4)
    assert [call.refused for call in rig.calls_to("launch")] == [None] * 4
    assert any("3 of 4 bought" in line for line in shopper.said), shopper.said
