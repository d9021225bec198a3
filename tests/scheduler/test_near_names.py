from dataclasses import replace

import pytest

from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet
from gpufleet.model.placement import NodePool, Problem
from gpufleet.model.requirements import Filters, Requirements
from gpufleet.planning.capacity.near_names import near_name_warnings
from gpufleet.planning.offers.filter import OfferSearch, cheaper_variant, near_offers
from gpufleet.scheduler.solve import solve
from tests.scheduler.build import host, job, offer, shape

HINT = "`H100` leaves out `H100NVL`: write `H100,H100NVL` to allow it."
LARGE, VARIANT, OTHER = offer(88, 8), offer(7, 1, "H100NVL"), offer(1, 1, "L4")


def warnings(jobs, found, fleets_names=None, hosts=()):
    problem = Problem(tuple(jobs), tuple(hosts), (NodePool("pool", found.offers, blocks="auto"),))
    return list(near_name_warnings(problem, solve(problem), [(fleets_names, found)]))


def test_a_plan_says_what_a_variant_would_save_whichever_key_leaves_it_out():
    expected = [f"The new nodes cost $88.00/h, and could cost $7.00/h. {HINT}"]
    assert warnings([job("j", 1, "H100")], OfferSearch((OTHER, VARIANT, LARGE), "")) == expected
    assert warnings([job("j", 1)], OfferSearch((LARGE,), "", near=(VARIANT,)), ("H100",)) == expected


def test_an_idle_host_with_the_variant_counts():
    hosts = [host("lab", hardware=shape(1, "H100NVL"))]
    (warning,) = warnings([job("j", 1, "H100")], OfferSearch((LARGE,), ""), hosts=hosts)
    assert "could cost $0.00/h" in warning


@pytest.mark.parametrize("jobs", [[job("j", 8, "H100")], [job(f"j{n}", 1, "H100") for n in range(8)]])
def test_nothing_is_said_where_it_would_not_do_or_save_little(jobs):
    assert warnings(jobs, OfferSearch((OTHER, VARIANT, LARGE), "")) == []


def test_variants_must_meet_the_rest_of_the_fleets_keys():
    fleet = CloudFleet("pool", requirements=Requirements(gpu_names=("H100",)), images={"*": "ami-1"})
    rows, accounts = (OTHER, VARIANT, LARGE), {"aws": Account("aws")}
    near = near_offers(rows, fleet, accounts)
    assert [each.instance_type for each in near] == ["h100nvl.1"]
    assert near_offers(rows, replace(fleet, filters=Filters(regions=("west",))), accounts) == ()
    assert cheaper_variant(OfferSearch((LARGE,), "", near=near), ("H100",)).startswith(HINT)
    assert cheaper_variant(OfferSearch((offer(8),), "", near=near), ("H100",)) is None
