"""Improves on best fit one goal at a time, never giving up what an earlier goal has reached."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from gpufleet.scheduler.best_fit import best_fit
from gpufleet.scheduler.bounds import quick_bound
from gpufleet.scheduler.limits import Limits
from gpufleet.scheduler.milp.model import Program
from gpufleet.scheduler.milp.solver import TooLarge
from gpufleet.scheduler.packing import COST, TIDINESS, Goal, Plan, goals_of, score
from gpufleet.scheduler.reduction import MICRO, Market

# Work is a program's variables times its branch-and-bound nodes. It never depends on the clock.
WORK = 8_000_000
_ROOT_NODES = 50  # what a run is charged before it branches
_MOST_NODES = 500  # for one goal
_TIDY_NODES = 20
_TIDY_CPU_VARIABLES = 2_000  # hosts with hundreds of CPU blocks make the least goal the slowest


@dataclass(frozen=True)
class Found:
    plan: Plan
    optimal: bool
    gpu_bound: int
    cost_bound: float


def search(market: Market, work: int) -> Found:
    return _Search(market, work).run()


class _Search:
    def __init__(self, market: Market, work: int) -> None:
        self._market = market
        self._work = work
        self._limits = Limits(market)
        self._goals = goals_of(market)
        self._plan = best_fit(market, self._limits, [])
        self._score = score(self._plan)

    def run(self) -> Found:
        bounds = {}
        for goal in self._goals:
            bounds[goal] = quick_bound(goal, self._market, self._limits, self._plan)
            if self._score[goal] > bounds[goal] and not (goal in TIDINESS and self._has_no_choice()):
                proved = self._improve(goal)
                bounds[goal] = bounds[goal] if proved is None else max(bounds[goal], proved)
        if any(need.job.reuse_only for need in self._market.needs):
            self._market.release_leftovers()
            self._plan = best_fit(self._market, self._limits, self._plan)
        final = score(self._plan)
        tiers = [goal for goal in goals_of(self._market) if goal.kind == "gpus"]
        gpus = -sum(min(bounds.get(goal, 0), final[goal]) for goal in tiers)
        return Found(
            self._plan,
            optimal=all(self._score[goal] <= bounds[goal] for goal in self._goals if goal not in TIDINESS),
            gpu_bound=gpus if any(self._market.offers.values()) else min(gpus, self._market.free_gpus),
            cost_bound=min(bounds[COST], self._score[COST]) / MICRO,
        )

    def _has_no_choice(self) -> bool:
        """Best fit is as tidy as can be with one job, or with one machine."""
        hosts = sum(len(supply.sites) for supply in self._market.hosts)
        bought = sum(machine.supply.pool is not None for machine in self._plan)
        return hosts + bought <= 1 or sum(len(demand.jobs) for demand in self._market.demands) <= 1

    def _improve(self, goal: Goal) -> int | None:
        """Runs the solver, keeps its plan if that is better, and returns the bound that it proved."""
        program = self._work > 0 and (self._exact or self._build(settled=self._plan))
        if not program or self._work <= program.size * _ROOT_NODES:
            self._work = 0
            return None
        if goal.kind == "cpu-runs" and program.size > _TIDY_CPU_VARIABLES:
            return None
        tidying = goal in TIDINESS
        nodes = min(self._work // program.size - _ROOT_NODES + 1, _TIDY_NODES if tidying else _MOST_NODES)
        reached = {earlier: self._score[earlier] for earlier in self._goals[: self._goals.index(goal)]}
        plan, bound, used = program.minimize(goal, reached, self._plan, nodes, same_purchases=tidying)
        self._work -= program.size * (_ROOT_NODES + used)
        if plan is not None:
            self._consider(plan, goal)
        return bound if program is self._exact else None

    def _consider(self, plan: Plan, goal: Goal) -> None:
        """The solver counts in floating point, so its plan is checked and scored again in whole numbers."""
        cart = Counter(machine.supply for machine in plan if machine.supply.pool)
        if score(plan)[goal] < self._score[goal] and self._limits.allow(cart):
            plan = best_fit(self._market, self._limits, plan)
            totals = score(plan)
            if [totals[g] for g in self._goals] < [self._score[g] for g in self._goals]:
                self._plan, self._score = plan, totals

    @cached_property
    def _exact(self) -> Program | None:
        return self._build(settled=None)

    def _build(self, settled: Plan | None) -> Program | None:
        try:
            return Program(self._market, self._limits, settled)
        except TooLarge:
            return None
