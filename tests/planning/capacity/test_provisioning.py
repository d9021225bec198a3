"""Offers' decisions, carried out on a cloud in memory."""

from dataclasses import replace

import pytest

from gpufleet.clouds.catalog.fetch import Catalog
from gpufleet.clouds.catalog.search import find_offers
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan, Observation
from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet, DesiredState, Job, Volume
from gpufleet.model.requirements import Filters, Requirements, Retry, Span
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.capacity.regions import accounts_in_use, with_regions
from gpufleet.planning.capacity.termination import terminated_by_launch, terminated_by_offers, vacated_regions
from gpufleet.planning.nodes.discovery import bought_as, cloud_nodes
from tests.rigs.memory_cloud import OWNER, MemoryCloud, offer, reservation, shape

SMALL = offer("small", 1.0, shape=shape(count=1, cpus=8))
MEDIUM = offer("medium", 3.0, shape=shape("A100", count=1, cpus=8))
BIG = offer("big", 20.0)
ONE_GPU = Requirements(gpu_count=Span(1, 1))


class Stack:
    def __init__(self, *catalog):
        self.cloud, self.catalog, self.previous = MemoryCloud(), Catalog(catalog), CapacityPlan()

    def decide(self, *fleets, regions=("east", "west"), **more):
        self.wants = wants = DesiredState((Account("aws", regions),) if regions else (), fleets, **more)
        cloud, previous, now = self.cloud, self.previous, self.cloud.clock.now()
        machines = list(map(cloud.now_state, cloud.vms.values()))
        accounts = accounts_in_use(wants, previous)
        nodes = cloud_nodes(wants, accounts, machines, previous, lambda m: bought_as(m, self.catalog.offers))

        def search(fleet, freed):
            return find_offers(fleet, wants.accounts, self.catalog, {"aws": cloud}, now, freed=freed)

        decision = plan_capacity(
            CapacityInputs(wants, previous, Observation(tuple(nodes)), OWNER, {}, now), search
        )
        return with_regions(decision, wants, previous)

    def up(self, *fleets, **more):
        self.previous = decision = self.decide(*fleets, **more)
        self.cloud.terminate([node.ref for node in terminated_by_offers(decision, self.wants)])
        for order in decision.orders.values():
            self.cloud.run(order)
        self.cloud.terminate([node.ref for node in decision.leaving])
        return decision

    def types(self):
        return sorted(machine.instance_type for machine in self.cloud.live())


def fleet(least, most=None, **more):
    filters = Filters(spot_policy="on-demand", reservations=more.pop("reservations", None))
    more["target_given"] = "target" in more
    return CloudFleet("train", least, more.pop("target", least), most or least, filters=filters, **more)


def bare(*args, **more):
    return fleet(*args, shim=False, **more)


def jobs(count, prefix="job", requirements=ONE_GPU, **more):
    return tuple(Job(f"{prefix}{number}", requirements, **more) for number in range(count))


def sell_out(stack, *kinds):
    stack.cloud.capacity |= {(zone, kind): 0 for zone in ("east-a", "east-b") for kind in kinds}


@pytest.mark.parametrize(
    ("wanted", "work", "machines"),
    [
        (fleet(0, 20, blocks="auto"), jobs(3), 1),
        (fleet(0, 20, blocks="auto"), jobs(9), 2),
        (fleet(2, 20, blocks="auto"), jobs(5), 2),
        (fleet(0, 20), jobs(3), 3),
        (fleet(0, 20, blocks="auto"), jobs(3, host_ports=(80,)), 3),
    ],
)
def test_failover_to_larger_machines_buys_only_as_many_as_are_needed(wanted, work, machines):
    stack = Stack(SMALL, BIG)
    sell_out(stack, "small")
    any_number = Requirements(gpu_count=Span(1))
    decision = stack.up(wanted, jobs=tuple(replace(job, requirements=any_number) for job in work))
    assert len(decision.planned) == len(work) and stack.types() == ["big"] * machines
    assert not any("Fleet train got" in message for message in stack.cloud.messages)


@pytest.mark.parametrize(("most", "types"), [(20, ["small"] * 8), (4, [])])
def test_the_next_up_spreads_a_sold_out_machines_jobs_over_smaller_ones(most, types):
    stack = Stack(SMALL, replace(BIG, price=6.0))
    sell_out(stack, "big")
    wanted, work = fleet(0, most, blocks="auto"), jobs(8)
    assert len(stack.up(wanted, jobs=work).planned) == 1 and stack.types() == []
    assert any("buys smaller" in warning for warning in stack.up(wanted, jobs=work).warnings) == bool(types)
    assert stack.types() == types


def test_a_larger_machine_takes_over_from_a_partial_launch():
    stack = Stack(SMALL, BIG)
    stack.cloud.capacity = {("east-a", "small"): 2, ("east-b", "small"): 0}
    stack.up(fleet(0, 20, blocks="auto"), jobs=jobs(10))
    assert stack.types() == ["big", "small", "small"]


@pytest.mark.parametrize(
    ("sold_out", "types"), [((), ["small"] * 4), (("small",), ["big"] * 2 + ["medium"] * 2)]
)
def test_nodes_with_different_fallbacks_share_launches_and_keep_their_own(sold_out, types):
    stack = Stack(SMALL, MEDIUM, BIG)
    sell_out(stack, *sold_out)
    picky = jobs(2, "picky", Requirements(gpu_count=Span(1), gpu_names=("H100",)))
    decision = stack.up(fleet(0, 9), jobs=(*jobs(2), *picky))
    assert len(decision.orders["train"].batches) == 2 and stack.types() == types
    assert {request.slots for request in stack.cloud.requests if request.offer.price == 1} == {(0, 1, 2, 3)}


def test_the_budget_bounds_what_is_bought_for_jobs():
    decision = Stack(SMALL, BIG).decide(fleet(0, 9), jobs=jobs(5), budget=3.5)
    assert len(decision.planned) == 3
    assert ["budget" in why.reason for why in decision.unplaced.values()] == [True, True]


def test_a_launch_waits_as_long_as_its_most_patient_job():
    work = [Job(f"j{seconds}", ONE_GPU, retry=Retry(("no-capacity",), seconds)) for seconds in (60, 600, 6)]
    assert Stack(SMALL).decide(fleet(0, 9), jobs=tuple(work)).orders["train"].retry.duration == 600


def test_the_error_says_when_max_offers_hid_some():
    stack = Stack(SMALL, MEDIUM)
    sell_out(stack, "small")
    with pytest.raises(GpufleetError, match="beyond the fleet's max_offers"):
        stack.up(bare(1, max_offers=1))


@pytest.mark.parametrize(("slots", "first"), [(2, 2), (3, 1), (4, 0)])
def test_only_the_slots_that_are_short_are_released_first(slots, first):
    stack = Stack(BIG)
    stack.cloud.reserved = [reservation(total=slots, free=slots)]
    stack.up(bare(2, reservations=("cr-1",)))
    stack.cloud.reserved = [reservation(total=slots, free=slots - 2)]
    renamed = replace(bare(2, reservations=("cr-1",)), name="other")
    decision = stack.decide(renamed)
    assert len(decision.release_first) == first and len(decision.planned) == 2
    assert any("go first" in warning for warning in decision.warnings) == bool(first)


def test_a_slot_that_our_ending_node_still_holds_is_waited_for():
    stack, wanted = Stack(BIG), bare(1, reservations=("cr-1",))
    stack.cloud.reserved = [reservation(total=1, free=1)]
    stack.up(wanted)
    stack.cloud.reserved, stack.cloud.ending_seconds = [reservation(total=1, free=0)], 600
    stack.cloud.terminate([machine.ref for machine in stack.cloud.live()])
    [batch] = stack.decide(wanted).orders["train"].batches
    assert batch.offers[0].reservation.returning == 1


def test_a_reserved_node_that_no_order_accounts_for_is_kept():
    stack, wanted = Stack(BIG), bare(1, reservations=("cr-1",))
    stack.cloud.add_machine(sold=BIG, reservation="cr-1", disk_gb=100)
    decision = stack.decide(wanted)
    assert (len(decision.nodes), decision.leaving, decision.orders) == (1, (), {})


@pytest.mark.parametrize(("clusterable", "replaced"), [(True, 2), (False, 0)])
def test_a_fleet_that_becomes_a_cluster_gets_a_group(clusterable, replaced):
    stack = Stack(replace(BIG, clusterable=clusterable))
    stack.up(bare(2))
    assert len(stack.up(bare(2, cluster=True)).leaving) == replaced
    assert [bool(machine.group) for machine in stack.cloud.live()] == [clusterable] * 2
    assert stack.decide(bare(2)).leaving == stack.decide(bare(2, cluster=True)).leaving == ()


def test_a_smaller_target_acts_until_it_is_carried_out_and_no_longer():
    stack = Stack(SMALL)
    stack.up(bare(0, 9, target=3))
    stack.previous = stack.decide(bare(0, 9, target=1))  # and that run fails
    assert len(stack.up(bare(0, 9, target=1)).leaving) == 2
    stack.cloud.add_machine(slot=5, sold=SMALL)
    assert stack.decide(bare(0, 9, target=1)).leaving == ()


def regions(territories):
    return [region for territory in territories for region in territory.regions]


def test_a_removed_region_is_swept_only_once_its_nodes_have_successors():
    stack = Stack(SMALL, offer("small", 2.0, "west", shape=SMALL.shape))
    stack.up(bare(1))
    decision = stack.up(bare(1), regions=("west",))
    assert (regions(decision.retiring), decision.abandoned) == (["east"], ())
    assert terminated_by_offers(decision, stack.wants) == []
    assert vacated_regions(decision, terminated_by_launch(decision, "train")) == (("aws", "east"),)
    decision = stack.decide(bare(1), regions=("west",))
    assert (regions(decision.territories), regions(decision.abandoned)) == (["west"], ["east"])


def test_a_region_is_not_swept_while_it_has_a_volume():
    stack, volume = Stack(SMALL), Volume("data", "aws", "east", "east-a", 10, retain=False)
    stack.up(bare(1), volumes=(volume,))
    assert stack.up(volumes=(volume,)).abandoned == ()
    assert stack.up(regions=None).abandoned == ()
    assert regions(stack.up(regions=None).abandoned) == ["east"]


def test_a_cluster_grows_only_where_it_is():
    stack = Stack(BIG)
    stack.up(bare(2, cluster=True))
    stack.catalog = Catalog((offer("big", 1.0, zones="b"), SMALL))
    with pytest.raises(GpufleetError, match="can grow only by big in east-a"):
        stack.decide(bare(3, cluster=True))
    [warning] = stack.decide(bare(2, 3, target=3, cluster=True)).warnings
    assert "can grow only by big in east-a" in warning
