"""Places waiting jobs on hosts and decides what to buy for them. See docs/scheduling.md.

1. Reduce. `node_classes` and `job_classes` classify the hosts, offers and jobs, and `reduction` counts the
   interchangeable ones in groups.
2. Pack. `best_fit` makes a first `packing` within the purchase `limits`. Unless `bounds` proves it optimal,
   `search` improves it one goal at a time with the integer program in `milp`.
3. Expand. `expansion` turns the counts back into `named_nodes` and placements, `purchases` lists the offers
   for each new node, and `reasons` says why the other jobs wait.

The rules that these steps share are in `matching`, `blocks`, `topology` and `volumes`.
"""

from gpufleet.model.placement import Problem, Solution
from gpufleet.scheduler.expansion import ExpandedPacking
from gpufleet.scheduler.reasons import explain
from gpufleet.scheduler.reduction import ReducedProblem
from gpufleet.scheduler.search import WORK, search

__all__ = ["solve"]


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
