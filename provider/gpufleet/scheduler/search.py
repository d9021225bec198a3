"""Improves on best fit one goal at a time, never giving up what an earlier goal has reached.

Where counting blocks does not tell what fits, it improves `projections` that do, and follows their drafts.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from gpufleet.scheduler.best_fit import best_fit, follow_draft
from gpufleet.scheduler.bounds import quick_bound
from gpufleet.scheduler.limits import PurchaseLimits
from gpufleet.scheduler.milp.model import MilpModel
from gpufleet.scheduler.milp.solver import MAX_VARIABLES, ModelTooLarge
from gpufleet.scheduler.packing import COST, FRAGMENTATION, SECONDARY_GOALS, Goal, Packing, goals_of, score
from gpufleet.scheduler.projections import Projection, relaxed, rounded_up
from gpufleet.scheduler.reduction import MICRO, ReducedProblem

# Work is a model's variables times its branch-and-bound nodes. It never depends on the clock.
WORK = 8_000_000
_ROOT_NODES = 50  # what a solve is charged before it branches
_MAX_NODES = 500  # for one goal
_SECONDARY_MAX_NODES = 20
# The largest models for the goals that are the slowest and gain the least.
_MINOR_GOAL_MAX_VARIABLES = 2_000  # for CPU fragmentation, and a draft's secondary goals
_DRAFT_MAX_VARIABLES = 8_000  # for the other goals of a draft that proves nothing


@dataclass(frozen=True)
class SearchResult:
    """The best packing found, and what is proved about it. See `Solution` for the bounds."""

    packing: Packing
    optimal: bool
    gpu_bound: int
    cost_bound: float


def search(reduced: ReducedProblem, work: int) -> SearchResult:
    """Returns the best packing that can be found within `work`."""
    limits = PurchaseLimits(reduced)
    if reduced.counts_blocks:
        found = _Search(reduced, limits, work, {FRAGMENTATION[1]: _MINOR_GOAL_MAX_VARIABLES}).run()
    else:
        found = _search_projections(reduced, limits, work)
    packing = found.packing
    if any(job_class.job.reuse_only for job_class in reduced.job_classes):
        reduced.allow_spare_blocks()
        packing = best_fit(reduced, limits, packing)
    final = score(packing)
    tiers = [goal for goal in goals_of(reduced) if goal.kind == "gpus"]
    gpus = -sum(min(found.bounds.get(goal, 0), final[goal]) for goal in tiers)
    return SearchResult(
        packing,
        optimal=found.is_optimal,
        gpu_bound=gpus if reduced.can_buy else min(gpus, reduced.free_gpus),
        cost_bound=min(found.bounds[COST], found.score[COST]) / MICRO,
    )


@dataclass(frozen=True)
class _Found:
    packing: Packing
    score: Counter[Goal]
    bounds: dict[Goal, int]  # each among the packings that are as good in the goals before it

    @property
    def is_optimal(self) -> bool:
        primary = (goal for goal in self.bounds if goal not in SECONDARY_GOALS)
        return all(self.score[goal] <= self.bounds[goal] for goal in primary)

    def plus(self, amounts: Counter[Goal]) -> "_Found":
        """Returns it with the amounts added to its score and its bounds."""
        totals, bounds = self.score.copy(), Counter(self.bounds)
        totals.update(amounts)
        bounds.update(amounts)
        return _Found(self.packing, totals, bounds)


def _search_projections(reduced: ReducedProblem, limits: PurchaseLimits, work: int) -> _Found:
    """Returns the best of best fit and the projections' drafts. Only the relaxed one proves anything."""
    packings = [best_fit(reduced, limits, [])]
    if work <= 0:
        return _best_of(packings, reduced, limits)

    def follow(projection: Projection, max_variables: int = _DRAFT_MAX_VARIABLES) -> _Found:
        problem = projection.problem
        sizes = dict.fromkeys(goals_of(problem), max_variables)
        sizes |= dict.fromkeys(SECONDARY_GOALS, _MINOR_GOAL_MAX_VARIABLES)
        found = _Search(problem, PurchaseLimits(problem), work, sizes).run()
        packings.append(follow_draft(reduced, limits, projection.draft(found.packing)))
        return found

    by_gpus = relaxed(reduced)
    loose = follow(by_gpus, MAX_VARIABLES).plus(by_gpus.left_out)
    if (best := _best_of(packings, reduced, limits, loose)).is_optimal:
        return best
    follow(rounded_up(reduced))
    if any(group.may_take_no_block for group in reduced.job_groups):
        # Such jobs may fit in what the others leave, and then need no part of their own.
        follow(rounded_up(reduced, only_with_gpus=True))
    return _best_of(packings, reduced, limits, loose)


def _best_of(
    packings: list[Packing], reduced: ReducedProblem, limits: PurchaseLimits, loose: _Found | None = None
) -> _Found:
    """Returns the first of the best packings, with its bounds. `loose` is the relaxed problem's result."""
    goals = goals_of(reduced)
    scored = ((score(packing), packing) for packing in packings)
    totals, packing = min(scored, key=lambda pair: [pair[0][goal] for goal in goals])
    bounds = {}
    for goal in (goal for goal in goals if goal not in SECONDARY_GOALS):
        bounds[goal] = quick_bound(goal, reduced, limits, packing)
        if loose:
            bounds[goal] = max(bounds[goal], loose.bounds.get(goal, 0))
            if totals[goal] > loose.score[goal]:
                loose = None  # its later bounds hold only for packings that do as well as it does
    return _Found(packing, totals, bounds)


class _Search:
    """Improves each goal in turn, but for those whose `max_variables` the model passes."""

    def __init__(
        self, reduced: ReducedProblem, limits: PurchaseLimits, work: int, max_variables: dict[Goal, int]
    ) -> None:
        self._max_variables = max_variables
        self._reduced = reduced
        self._work = work
        self._limits = limits
        self._goals = goals_of(reduced)
        self._packing = best_fit(reduced, self._limits, [])
        self._score = score(self._packing)

    def run(self) -> _Found:
        bounds = {}
        for goal in self._goals:
            bounds[goal] = quick_bound(goal, self._reduced, self._limits, self._packing)
            if self._score[goal] > bounds[goal] and not (goal in SECONDARY_GOALS and self._has_no_choice()):
                proved = self._improve(goal)
                bounds[goal] = bounds[goal] if proved is None else max(bounds[goal], proved)
        return _Found(self._packing, self._score, bounds)

    def _has_no_choice(self) -> bool:
        """Returns whether there is only one job or one node, so that best fit packs as tightly as can be."""
        hosts = sum(len(group.candidates) for group in self._reduced.host_groups)
        bought = sum(node.node_group.pool is not None for node in self._packing)
        return hosts + bought <= 1 or sum(len(group.jobs) for group in self._reduced.job_groups) <= 1

    def _improve(self, goal: Goal) -> int | None:
        """Runs the solver, keeps its packing if that is better, and returns the bound that it proved."""
        model = self._work > 0 and (self._exact_model or self._build_model(fixed=self._packing))
        if not model or self._work <= model.size * _ROOT_NODES:
            self._work = 0
            return None
        if model.size > self._max_variables.get(goal, MAX_VARIABLES):
            return None
        secondary = goal in SECONDARY_GOALS
        max_nodes = min(
            self._work // model.size - _ROOT_NODES + 1, _SECONDARY_MAX_NODES if secondary else _MAX_NODES
        )
        reached = {earlier: self._score[earlier] for earlier in self._goals[: self._goals.index(goal)]}
        packing, bound, used = model.minimize(
            goal, reached, self._packing, max_nodes, same_purchases=secondary
        )
        self._work -= model.size * (_ROOT_NODES + used)
        if packing is not None:
            self._consider(packing, goal)
        return bound if model is self._exact_model else None

    def _consider(self, packing: Packing, goal: Goal) -> None:
        """Keeps the solver's packing if it is within the limits and better.

        The solver counts in floating point, so its packing is checked and scored again in whole numbers.
        """
        counts = Counter(node.node_group for node in packing if node.node_group.pool)
        if score(packing)[goal] < self._score[goal] and self._limits.allow(counts):
            packing = best_fit(self._reduced, self._limits, packing)
            totals = score(packing)
            if [totals[g] for g in self._goals] < [self._score[g] for g in self._goals]:
                self._packing, self._score = packing, totals

    @cached_property
    def _exact_model(self) -> MilpModel | None:
        return self._build_model(fixed=None)

    def _build_model(self, fixed: Packing | None) -> MilpModel | None:
        """Returns the model, or None if it is too large. With `fixed`, tied jobs keep their nodes in that."""
        try:
            return MilpModel(self._reduced, self._limits, fixed)
        except ModelTooLarge:
            return None
