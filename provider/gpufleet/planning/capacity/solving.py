"""Runs the scheduler for a capacity plan, on the kept nodes alone or with what the fleets may buy."""

from collections.abc import Sequence
from dataclasses import replace

from gpufleet.model.cloud import Machine
from gpufleet.model.offers import Offer
from gpufleet.model.placement import Problem, Solution
from gpufleet.planning.capacity import provisioning
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.near_names import near_name_warnings
from gpufleet.planning.capacity.provisioning import FleetDemand
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.planning.offers.reservations import first_to_start
from gpufleet.scheduler.solve import solve

_Solved = tuple[Solution, list[str], dict[str, Offer]]  # with the `warnings` and `awaited` of its draft


def solve_without_buying(problem: Problem, demands: Sequence[FleetDemand]) -> Solution | None:
    """Returns the solution on the kept nodes alone, or None if the offers could change it.

    Most operations buy nothing, and need neither the catalog nor a cloud's offers.
    """
    if any(demand.missing for demand in demands):
        return None
    solution = solve(problem)
    fits_nothing = any(why.status == "unschedulable" for why in solution.unplaced.values())
    could_buy = any(demand.fleet.shim and (demand.room != 0 or fits_nothing) for demand in demands)
    return None if solution.unplaced and could_buy else solution


def solve_with_offers(
    problem: Problem,
    demands: Sequence[FleetDemand],
    freed: Sequence[Machine],
    search: SearchOffers,
    inputs: CapacityInputs,
) -> _Solved:
    """Returns the solution in which fleets may buy. Raises if one can't reach its `min`."""
    buyers = [d for d in demands if not d.blocked and (d.missing or (problem.jobs and d.fleet.shim))]
    searches = [search(demand.fleet, freed) for demand in buyers]
    problem = replace(problem, pools=tuple(map(provisioning.pool_of, buyers, searches)))
    solution = solve(problem)
    gpu_names = (demand.fleet.requirements.gpu_names for demand in buyers)
    warnings = list(near_name_warnings(problem, solution, list(zip(gpu_names, searches, strict=True))))
    awaited = {}
    if elsewhere := _solve_without_refused_slots(problem, solution, inputs):
        solution, names = elsewhere
        warnings.append(f"The last `up` got no machine in reservation {names}, so this one buys elsewhere.")
    elif smaller := _solve_with_smaller_machines(problem, solution, inputs):
        solution = smaller
        warnings.append("The last `up` did not get the cheapest machines, so this one buys smaller ones.")
    for demand, found, pool in zip(buyers, searches, problem.pools, strict=True):
        purchases = [purchase for purchase in solution.purchases if purchase.fleet == pool.fleet]
        provisioning.check_minimum(demand, pool, purchases)
        needs_nodes = demand.missing or (solution.unplaced and demand.room != 0)
        has_nothing = needs_nodes and all(offer.unavailable for offer in pool.offers)
        if (has_nothing or len(purchases) < demand.missing) and (later := first_to_start(pool.offers)):
            awaited[pool.fleet] = later
        warnings += found.warnings
        # A fleet that waits, or that leaves out what has failed it, has a warning of its own.
        if has_nothing and not any(
            offer.unavailable in ("not-started", "unhealthy") for offer in pool.offers
        ):
            warnings.append(provisioning.nothing_to_buy_message(demand, found))
    return solution, warnings, awaited


def _solve_without_refused_slots(
    problem: Problem, cheapest: Solution, inputs: CapacityInputs
) -> tuple[Solution, str] | None:
    """Returns a solution that places jobs for which the last `up` got no slot, and the reservations' names.

    Failover stays within a fleet, so it would ask a reservation that refuses every launch for ever.
    """
    orders, nodes = inputs.previous.orders, inputs.observation.nodes
    pools = tuple(provisioning.with_slots_refused(p, orders.get(p.fleet), nodes) for p in problem.pools)
    refused = {offer.reservation for pool in pools for offer in pool.offers if offer.unavailable == "refused"}
    ids = {p.name: r.id for p in cheapest.purchases if (r := p.offer.reservation) and r in refused}
    stuck = {job for job, ranks in cheapest.placements.items() if any(rank.node in ids for rank in ranks)}
    if stuck and not stuck.isdisjoint((other := solve(replace(problem, pools=pools))).placements):
        return replace(other, optimal=False), ", ".join(sorted({*ids.values()}))
    return None


def _solve_with_smaller_machines(
    problem: Problem, cheapest: Solution, inputs: CapacityInputs
) -> Solution | None:
    """Returns a solution that places the same jobs on more machines, if the last `up` got none of its own.

    Failover keeps a node's jobs together, so it would ask for a sold-out large machine for ever.
    """
    orders, nodes = inputs.previous.orders, inputs.observation.nodes
    pools = tuple(
        provisioning.without_undelivered(pool, orders.get(pool.fleet), nodes) for pool in problem.pools
    )
    if pools == problem.pools:
        return None
    other = solve(replace(problem, pools=pools))
    if len(other.purchases) > len(cheapest.purchases) and other.unplaced.keys() <= cheapest.unplaced.keys():
        return replace(other, unplaced={job: cheapest.unplaced[job] for job in other.unplaced}, optimal=False)
    return None
