"""Computes bounds that need no solver. Where best fit reaches them all, it is optimal."""

from collections import Counter

from gpufleet.scheduler.limits import PurchaseLimits
from gpufleet.scheduler.packing import (
    FRAGMENTATION,
    ON_NEW,
    ON_RENTED,
    RESERVATION_ORDER,
    Goal,
    Packing,
    job_weights,
    jobs_placed,
    purchase_weights,
)
from gpufleet.scheduler.reduction import JobGroup, RankGroup, ReducedProblem


def quick_bound(goal: Goal, reduced: ReducedProblem, limits: PurchaseLimits, packing: Packing) -> int:
    """Returns a lower bound on the goal among packings as good as `packing` in the goals before it."""
    if goal.kind in ("gpus", "jobs"):
        weights = ((job_weights(group).get(goal), group) for group in reduced.job_groups)
        wanted = sum(weight * _most_jobs(group) for weight, group in weights if weight)
        return wanted if reduced.can_buy else max(wanted, -_capacity_left(goal, reduced, packing))
    if goal in FRAGMENTATION:
        return _least_shrink(FRAGMENTATION.index(goal), reduced, packing)
    required = _required_ranks(reduced, packing)
    if goal == ON_RENTED:
        return sum(ranks for group, ranks in required if all(g.is_rented for g in group.fits))
    on_new = [(group, ranks) for group, ranks in required if all(g.pool for g in group.fits)]
    if goal == ON_NEW:
        return sum(ranks for _, ranks in on_new)
    floor = _pool_minimums(goal, reduced, limits)
    return floor if goal == RESERVATION_ORDER else max(floor, _least_cost(goal, on_new))


def _most_jobs(job_group: JobGroup) -> int:
    """Returns how many of the group's jobs could be placed if there were no others."""
    first, ranks = job_group.rank_groups[0], 0
    for group, fit in first.fits.items():
        ranks += len(group.candidates) * group.room.times(fit)
        if group.pool or ranks >= len(job_group.jobs) * first.width:
            return len(job_group.jobs)
    return ranks // first.width


def _capacity_left(goal: Goal, reduced: ReducedProblem, packing: Packing) -> int:
    """Returns the GPUs, or for jobs the blocks, that higher priorities leave at most."""
    gpus = goal.kind == "gpus"
    free = reduced.free_gpus if gpus else sum(len(g.candidates) * g.free for g in reduced.host_groups)
    if not gpus:
        free += sum(
            len(g.jobs) for g in reduced.job_groups if g.may_take_no_block and g.priority >= goal.priority
        )
    higher = [(group, n) for group, n in jobs_placed(packing).items() if group.priority > goal.priority]
    return free - sum(count * (group.gpus if gpus else 1) for group, count in higher)


def _required_ranks(reduced: ReducedProblem, packing: Packing) -> list[tuple[RankGroup, int]]:
    """Returns the ranks that any packing as good must place: those of priorities served in full."""
    placed = jobs_placed(packing)
    short = {group.priority for group in reduced.job_groups if placed[group] < len(group.jobs)}
    served = [group for group in reduced.job_groups if group.priority not in short]
    return [
        (rank_group, rank_group.width * len(job_group.jobs))
        for job_group in served
        for rank_group in job_group.rank_groups
    ]


def _pool_minimums(goal: Goal, reduced: ReducedProblem, limits: PurchaseLimits) -> int:
    """Returns what the pools' minimums add to the goal, if no two pools wanted the same reservation."""
    total = 0
    for fleet, offers in reduced.offer_groups.items():
        missing = limits.least[fleet]
        each = [(purchase_weights(group)[goal], group.limit) for group in offers]
        for amount, limit in sorted(each, key=lambda pair: pair[0]):
            count = missing if limit is None else min(missing, limit)
            total += amount * count
            missing -= count
    return total


def _least_cost(goal: Goal, on_new: list[tuple[RankGroup, int]]) -> int:
    """Returns a lower bound on the cost, or the rent, of the ranks that fit only on new nodes.

    Each pays at least for its fraction of a node's blocks, CPUs or memory, and one job pays for whole nodes.
    """
    offers = {group for rank_group, _ in on_new for group in rank_group.fits}
    prices = {group: purchase_weights(group)[goal] for group in offers}
    by_fractions = (
        sum(
            min(
                ranks * prices[g] * fit.amounts[part] // max(1, g.room[part])
                for g, fit in rank_group.fits.items()
            )
            for rank_group, ranks in on_new
        )
        for part in range(3)
    )
    one_job = (rank_group.width * min(prices[g] for g in rank_group.fits) for rank_group, _ in on_new)
    return max([*by_fractions, *one_job])


def _least_shrink(unit: int, reduced: ReducedProblem, packing: Packing) -> int:
    """Returns a lower bound on fragmentation.

    It supposes that the jobs could be divided freely among the nodes that can take any of them, fullest
    first.
    """
    ranks = Counter(a.rank_group for node in packing for a in node.assignments)
    bought = Counter(node.node_group for node in packing if node.node_group.pool)
    usable = {g: bought[g] if g.pool else len(g.candidates) for group in ranks for g in group.fits}
    load = sum(
        count * min(fit.blocks * g.block[unit] for g, fit in rank_group.fits.items() if usable[g])
        for rank_group, count in ranks.items()
    )
    shrink = 0
    for free in sorted(g.free * g.block[unit] for g, count in usable.items() for _ in range(count)):
        filled = min(load, free)
        shrink += free**2 - (free - filled) ** 2
        load -= filled
    return shrink
