"""Places waiting jobs on hosts and decides what to buy for them. See docs/scheduling.md."""

from gpufleet.model.placement import Problem, Solution
from gpufleet.scheduler.expansion import Answer
from gpufleet.scheduler.reasons import explain
from gpufleet.scheduler.reduction import Market
from gpufleet.scheduler.search import WORK, search

__all__ = ["solve"]


def solve(problem: Problem, work: int = WORK) -> Solution:
    """The best plan found within `work`, which counts solver steps. With 0 that is best fit."""
    market = Market(problem)
    found = search(market, work)
    answer = Answer(market, found.plan)
    return Solution(
        placements=answer.placements,
        unplaced=explain(market, answer),
        purchases=answer.purchases,
        optimal=found.optimal,
        gpu_bound=found.gpu_bound,
        cost_bound=found.cost_bound,
    )
