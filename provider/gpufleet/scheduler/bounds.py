"""Bounds that need no solver. Where best fit reaches them all, it is optimal."""

from collections import Counter

from gpufleet.scheduler.limits import Limits
from gpufleet.scheduler.packing import COST, ON_NEW, RUNS, TURN, Goal, Plan, job_worth, jobs_placed
from gpufleet.scheduler.reduction import Market, Part


def quick_bound(goal: Goal, market: Market, limits: Limits, plan: Plan) -> int:
    """No plan that is as good as `plan` in the goals before this one has less of it."""
    if goal.kind in ("gpus", "jobs"):
        wanted = sum(job_worth(demand).get(goal, 0) * len(demand.jobs) for demand in market.demands)
        return wanted if any(market.offers.values()) else max(wanted, -_room(goal, market, plan))
    if goal in RUNS:
        return _least_shrink(RUNS.index(goal), market, plan)
    homeless = [(part, ranks) for part, ranks in _certain(market, plan) if all(s.pool for s in part.fits)]
    if goal == ON_NEW:
        return sum(ranks for _, ranks in homeless)
    floor = _floor(goal, market, limits)
    return floor if goal == TURN else max(floor, _least_cost(homeless))


def _room(goal: Goal, market: Market, plan: Plan) -> int:
    """The GPUs, or for jobs the blocks, that higher priorities leave at most."""
    gpus = goal.kind == "gpus"
    free = market.free_gpus if gpus else sum(len(supply.sites) * supply.free for supply in market.hosts)
    higher = [(demand, n) for demand, n in jobs_placed(plan).items() if demand.priority > goal.priority]
    return free - sum(count * (demand.gpus if gpus else 1) for demand, count in higher)


def _certain(market: Market, plan: Plan) -> list[tuple[Part, int]]:
    """The ranks that any plan as good must place: those of priorities that are served in full."""
    placed = jobs_placed(plan)
    short = {demand.priority for demand in market.demands if placed[demand] < len(demand.jobs)}
    served = [demand for demand in market.demands if demand.priority not in short]
    return [(part, part.width * len(demand.jobs)) for demand in served for part in demand.parts]


def _floor(goal: Goal, market: Market, limits: Limits) -> int:
    """What the pools' minimums take, if no two pools wanted the same reservation."""
    total = 0
    for fleet, offers in market.offers.items():
        missing = limits.least[fleet]
        each = [(supply.price if goal == COST else supply.turn, supply.limit) for supply in offers]
        for amount, limit in sorted(each, key=lambda pair: pair[0]):
            count = missing if limit is None else min(missing, limit)
            total += amount * count
            missing -= count
    return total


def _least_cost(homeless: list[tuple[Part, int]]) -> int:
    """Each rank pays at least for its part of a machine, and at least one job's machines are paid in full."""
    by_parts = sum(
        min(ranks * supply.price * fit.blocks // supply.free for supply, fit in part.fits.items())
        for part, ranks in homeless
    )
    return max([by_parts, *(part.width * min(supply.price for supply in part.fits) for part, _ in homeless)])


def _least_shrink(unit: int, market: Market, plan: Plan) -> int:
    """As if the jobs could be poured into the machines that can take any of them, fullest first."""
    ranks = Counter(seat.part for machine in plan for seat in machine.seats)
    bought = Counter(machine.supply for machine in plan if machine.supply.pool)
    usable = {s: bought[s] if s.pool else len(s.sites) for part in ranks for s in part.fits}
    load = sum(
        count * min(fit.blocks * supply.block[unit] for supply, fit in part.fits.items() if usable[supply])
        for part, count in ranks.items()
    )
    shrink = 0
    for free in sorted(s.free * s.block[unit] for s, count in usable.items() for _ in range(count)):
        poured = min(load, free)
        shrink += free**2 - (free - poured) ** 2
        load -= poured
    return shrink
