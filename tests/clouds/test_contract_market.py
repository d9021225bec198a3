"""What every adapter promises about offers and reservations."""

from dataclasses import replace
from unittest.mock import ANY

import pytest

from gpufleet.clouds.errors import NoCapacity


def test_connecting_makes_no_call(rig):
    rig.connect()
    assert rig.calls == []


def test_regions_are_those_of_the_account(rig, cloud):
    assert set(rig.regions) <= set(cloud.regions())


@pytest.mark.needs("zones")
def test_availability_fills_in_the_zones_that_sell_a_type(rig, cloud):
    rig.stop_selling(rig.zones[0], rig.gpu_type.name)
    for zone in rig.zones:
        rig.stop_selling(zone, rig.dear_gpu_type.name)
    offers = [rig.offer(kind) for kind in (rig.cluster_type, rig.gpu_type, rig.dear_gpu_type)]
    checked = cloud.availability(rig.region, offers)
    assert [offer.zones for offer in checked] == [rig.zones, rig.zones[1:], ()]
    assert [(offer.key, offer.price) for offer in checked] == [(offer.key, offer.price) for offer in offers]
    assert checked[0].clusterable and checked[0].unavailable is None
    assert rig.changes() == []


@pytest.mark.needs("zones")
def test_availability_never_widens_an_offers_zones(rig, cloud):
    [offer] = cloud.availability(rig.region, [rig.offer(zones=rig.zones[1:])])
    assert offer.zones == rig.zones[1:]


@pytest.mark.needs(zones=False)
def test_availability_tells_the_stock_of_each_region_and_has_one_nameless_zone(rig, cloud):
    rig.set_capacity(rig.region, rig.gpu_type.name, 0)
    for region, stock in zip(rig.regions, ([False, True], [True, True]), strict=True):
        offers = [rig.offer(kind, region) for kind in (rig.gpu_type, rig.cluster_type)]
        assert cloud.availability(region, offers) == [
            replace(offer, zones=("",), in_stock=is_there, clusterable=ANY, disk_types=ANY)
            for offer, is_there in zip(offers, stock, strict=True)
        ]
    assert rig.changes() == []


def test_availability_takes_a_few_calls_for_many_offers(rig, cloud):
    offers = [rig.offer(kind, disk_gb=size) for kind in rig.types.values() for size in range(100, 150)]
    assert len(cloud.availability(rig.region, offers)) == len(offers)
    assert len([call for call in rig.calls if call.op != "auth"]) <= 8


@pytest.mark.needs("Quotas")
def test_a_quota_of_nothing_marks_only_its_own_offers(rig, cloud):
    rig.set_quota(rig.region, rig.gpu_type.name, 0)
    checked = cloud.availability(rig.region, [rig.offer(), rig.offer(rig.cpu_type)])
    assert [offer.unavailable for offer in checked] == ["no-quota", None]


@pytest.mark.needs("Quotas")
def test_a_quota_that_cannot_be_read_is_not_zero(rig, cloud):
    rig.set_quota(rig.region, rig.gpu_type.name, 0)
    rig.quotas_readable = False
    [offer] = cloud.availability(rig.region, [rig.offer()])
    assert (offer.unavailable, offer.zones) == (None, rig.zones)


@pytest.mark.needs("reservations")
def test_a_reservation_is_found_in_whichever_region_has_it(rig, cloud):
    held = rig.add_reservation(count=3, region=rig.regions[1], used_by_others=1)
    [found] = cloud.reservations([held.id], rig.regions)
    assert (found.id, found.backend, found.region, found.zone) == (
        held.id,
        rig.backend,
        held.region,
        held.zone,
    )
    assert (found.instance_type, found.state, found.total, found.free) == (rig.gpu_type.name, "active", 3, 2)


@pytest.mark.parametrize("state", ["not-started", "expired", "unusable"])
@pytest.mark.needs("reservations")
def test_a_reservation_that_cannot_be_used_is_still_reported(rig, cloud, state):
    held = rig.add_reservation(state=state)
    [found] = cloud.reservations([held.id], rig.regions)
    assert found.state == state
    told = {"not-started": found.starts_at == held.starts_at, "expired": found.ends_at == held.ends_at}
    assert told.get(state, found.detail)


@pytest.mark.needs("reservations")
def test_unknown_and_foreign_reservations_give_nothing(rig, cloud):
    held, gone = rig.add_reservation(), rig.add_reservation()
    del rig.reservation_by_id[gone.id]
    others = ["cr-0ffffffffffffffff", "projects/elsewhere/reservations/none", "/subscriptions/0/none"]
    assert [found.id for found in cloud.reservations([gone.id, *others, held.id], rig.regions)] == [held.id]


@pytest.mark.needs("reservations")
def test_machines_bought_in_a_reservation_use_it_and_say_so(rig, cloud, user):
    held = rig.add_reservation(count=3)
    rig.set_capacity(held.zone, held.instance_type, 0)
    machines = user.boot(2, offer=user.reserved_offer(held))
    assert [machine.reservation for machine in machines] == [held.id] * 2
    assert [machine.reservation for machine in rig.machines()] == [held.id] * 2
    assert cloud.reservations([held.id], rig.regions)[0].free == 1


@pytest.mark.needs("reservations")
def test_a_full_reservation_never_falls_back_to_on_demand(rig, user):
    held = rig.add_reservation(count=1)
    offer = user.reserved_offer(held)
    held.used_by_others = 1
    with pytest.raises(NoCapacity):
        user.launch(offer=offer)
    assert rig.machines() == []


@pytest.mark.needs("reservations")
def test_a_reservation_gives_no_more_than_it_holds(rig, user):
    held = rig.add_reservation(count=2)
    assert len(user.launch(3, offer=user.reserved_offer(held))) == len(rig.machines()) == 2


@pytest.mark.needs("reservations")
def test_a_vanished_reservation_is_no_capacity(rig, user):
    offer = user.reserved_offer(rig.add_reservation())
    rig.reservation_by_id.clear()
    with pytest.raises(NoCapacity):
        user.launch(offer=offer)
    assert rig.machines() == []


@pytest.mark.needs("reservations")
def test_an_offer_keeps_its_reservation_and_its_mark(rig, cloud, user):
    offer = replace(user.reserved_offer(rig.add_reservation()), unavailable="reservation-full")
    [checked] = cloud.availability(rig.region, [offer])
    assert (checked.reservation, checked.unavailable) == (offer.reservation, "reservation-full")


@pytest.mark.needs("Identity")
def test_the_account_has_an_identity_that_needs_no_region(rig, cloud):
    assert cloud.identity() and cloud.identity() == rig.connect(regions=None).identity()
