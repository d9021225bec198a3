"""A plan in the market's terms, and the goals by which plans are compared."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpufleet.scheduler.reduction import Demand, Market, Part, Supply


class Seat(NamedTuple):
    part: Part
    volumes: tuple[str, ...] = ()  # chosen only for tied jobs


@dataclass(eq=False)
class Machine:
    """One of a supply's hosts, or one purchase of its offer."""

    supply: Supply
    seats: list[Seat] = field(default_factory=list)

    @property
    def free(self) -> int:
        return self.supply.free - sum(seat.part.fits[self.supply].blocks for seat in self.seats)


Plan = list[Machine]  # the hosts that get a job, and every purchase


class Goal(NamedTuple):
    """Something to have least of. What we want most of counts as negative."""

    kind: Literal["gpus", "jobs", "turn", "cost", "on-new", "gpu-runs", "cpu-runs"]
    priority: int = 0


TURN = Goal("turn")  # purchases in reservations that their fleet lists later
COST = Goal("cost")
ON_NEW = Goal("on-new")  # ranks on machines that do not exist yet
# How much the squares of the machines' free GPUs, or CPUs, shrink. It is least where jobs crowd together.
RUNS = (Goal("gpu-runs"), Goal("cpu-runs"))
TIDINESS = (ON_NEW, *RUNS)


def goals_of(market: Market) -> list[Goal]:
    """In order of importance."""
    priorities = sorted({demand.priority for demand in market.demands}, reverse=True)
    return [*(goal for p in priorities for goal in (Goal("gpus", p), Goal("jobs", p))), TURN, COST, *TIDINESS]


def job_worth(demand: Demand) -> dict[Goal, int]:
    return {Goal("gpus", demand.priority): -demand.gpus, Goal("jobs", demand.priority): -1}


def runs_worth(supply: Supply, free: int) -> dict[Goal, int]:
    return {goal: (size * free) ** 2 for goal, size in zip(RUNS, supply.block, strict=True)}


def jobs_placed(plan: Plan) -> Counter[Demand]:
    ranks = Counter(seat.part.demand for machine in plan for seat in machine.seats)
    return Counter({demand: count // demand.nodes for demand, count in ranks.items()})


def score(plan: Plan) -> Counter[Goal]:
    totals: Counter[Goal] = Counter()
    for demand, count in jobs_placed(plan).items():
        totals.update({goal: worth * count for goal, worth in job_worth(demand).items()})
    for machine in plan:
        supply = machine.supply
        if supply.pool:
            totals.update({TURN: supply.turn, COST: supply.price, ON_NEW: len(machine.seats)})
        totals.update(runs_worth(supply, supply.free))
        totals.subtract(runs_worth(supply, machine.free))
    return totals
