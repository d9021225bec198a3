"""The way into the scheduler: reduces a problem, packs it and expands the result."""

from gpufleet.model.placement import Problem, Solution
from gpufleet.scheduler.expansion import ExpandedPacking
from gpufleet.scheduler.reasons import explain
from gpufleet.scheduler.reduction import ReducedProblem
from gpufleet.scheduler.search import WORK, search


def solve(problem: Problem, work: int = WORK) -> Solution:
    """Returns the best solution found within `work`, which counts solver steps. With 0 that is best fit."""
    reduced = ReducedProblem(problem)
    result = search(reduced, work)
    expanded = ExpandedPacking(reduced, result.packing)
    return Solution(
        placements=expanded.placements,
        unplaced=explain(reduced, expanded),
        purchases=expanded.purchases,
        optimal=result.optimal,
        gpu_bound=result.gpu_bound,
        cost_bound=result.cost_bound,
    )
