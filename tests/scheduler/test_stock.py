from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.model.placement import NodePool, Problem
from gpufleet.scheduler.search import WORK
from gpufleet.scheduler.solve import solve
from tests.scheduler.build import bought, job, offer, plan


def pool(*offers, **terms):
    return NodePool("f", offers, blocks="auto", **terms)


def jobs(count):
    return [job(f"job-{n}") for n in range(count)]


@pytest.mark.parametrize("work", [0, WORK])
@pytest.mark.parametrize(("count", "at_least"), [(1, 0), (0, 1)])
def test_what_is_sold_out_is_the_last_resort_and_unknown_stock_goes_by_its_price(count, at_least, work):
    offers = offer(1, in_stock=False), offer(3, in_stock=True), offer(2), offer(4)
    problem = Problem(tuple(jobs(count)), pools=(pool(*offers, at_least=at_least),))
    (purchase,) = solve(problem, work).purchases
    assert [each.price for each in (purchase.offer, *purchase.fallbacks)] == [2, 3, 4, 1]


def test_with_all_sold_out_the_cheapest_mix_is_still_ordered():
    offers = offer(1, 1, in_stock=False), offer(3, 4, in_stock=False), offer(7, 8, in_stock=False)
    assert bought(plan(jobs(5), pools=[pool(*offers)])) == ["h100.1", "h100.4"]


@pytest.mark.parametrize(("count", "at_least"), [(1, 0), (0, 1)])
def test_a_sold_out_offer_is_ordered_where_the_budget_allows_no_other(count, at_least):
    offers = offer(1, 1, in_stock=False), offer(7, 8, in_stock=True)
    assert bought(plan(jobs(count), pools=[pool(*offers, at_least=at_least)], budget=5)) == ["h100.1"]


def test_a_job_on_several_nodes_goes_to_the_cluster_that_is_in_stock():
    sold_out = NodePool("a", (offer(1, in_stock=False),), cluster=True)
    in_stock = NodePool("b", (offer(2, in_stock=True),), cluster=True)
    solution = solve(Problem((job("wide", nodes=2),), pools=(sold_out, in_stock)), work=0)
    assert [purchase.fleet for purchase in solution.purchases] == ["b", "b"]


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([True, False, None])), min_size=3, max_size=3),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_no_other_purchases_depend_less_on_what_is_sold_out_or_else_cost_less(terms, count, at_most):
    sizes = zip(terms, (1, 2, 8), strict=True)
    offers = [offer(price, gpus, in_stock=in_stock) for (price, in_stock), gpus in sizes]

    def score(chosen):
        return sum(o.price for o in chosen if o.in_stock is False), sum(o.price for o in chosen)

    choices = (chosen for nodes in range(at_most + 1) for chosen in product(offers, repeat=nodes))
    best = min(score(chosen) for chosen in choices if sum(len(o.shape.gpus) for o in chosen) >= count)
    solution = plan(jobs(count), pools=[pool(*offers, at_most=at_most)])
    assert (score([purchase.offer for purchase in solution.purchases]), solution.unplaced) == (best, {})
