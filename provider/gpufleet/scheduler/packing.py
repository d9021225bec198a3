"""A packing, which solves the reduced problem, and the goals by which packings are compared."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpufleet.scheduler.job_classes import JobClass
from gpufleet.scheduler.reduction import JobGroup, NodeGroup, RankGroup, ReducedProblem
from gpufleet.scheduler.room import Fit


class Assignment(NamedTuple):
    """One rank of a rank group on a node, before it is known which job it belongs to."""

    rank_group: RankGroup
    volumes: tuple[str, ...] = ()  # chosen only for tied jobs

    @property
    def job_group(self) -> JobGroup:
        return self.rank_group.job_group

    @property
    def job_class(self) -> JobClass:
        return self.rank_group.job_class


@dataclass(eq=False)
class PackedNode:
    """One of a node group's hosts, or one purchase of its offer, with the ranks that are assigned to it."""

    node_group: NodeGroup
    assignments: list[Assignment] = field(default_factory=list)

    @property
    def free(self) -> int:
        return self.node_group.free - sum(a.rank_group.fits[self.node_group].blocks for a in self.assignments)

    @property
    def has_rank(self) -> bool:
        """Returns whether a job on several nodes is on it. Two never are, as their start orders may clash."""
        return any(assignment.job_group.nodes > 1 for assignment in self.assignments)

    @property
    def fits(self) -> list[Fit]:
        return [assignment.rank_group.fits[self.node_group] for assignment in self.assignments]


Packing = list[PackedNode]  # the hosts that get a job, and every purchase
# Where another packing has put ranks, with their volumes. Rank groups that it took as one share a list.
Draft = dict[RankGroup, list[tuple[PackedNode, tuple[str, ...]]]]


class Goal(NamedTuple):
    """A quantity to minimize. What we want most of counts as negative."""

    kind: Literal[
        "gpus", "jobs", "sold-out", "rent", "reservation-order", "cost", "on-new", "on-rented",
        "gpu-fragmentation", "cpu-fragmentation",
    ]  # fmt: skip
    priority: int = 0


SOLD_OUT = Goal("sold-out")  # the price of the purchases that their clouds say they have none of
RENT = Goal("rent")  # the price of the purchases outside reservations
RESERVATION_ORDER = Goal("reservation-order")  # purchases in reservations that their fleet lists later
COST = Goal("cost")  # the price of all purchases
ON_NEW = Goal("on-new")  # ranks on nodes that do not exist yet
ON_RENTED = Goal("on-rented")  # ranks that keep a rented host from going, beside hosts that are paid for
# How much the squares of the nodes' free GPUs, or CPUs, shrink. It is least where jobs crowd together.
FRAGMENTATION = (Goal("gpu-fragmentation"), Goal("cpu-fragmentation"))
SECONDARY_GOALS = (ON_NEW, ON_RENTED, *FRAGMENTATION)  # a solution is optimal without them


def goals_of(reduced: ReducedProblem) -> list[Goal]:
    """Returns the problem's goals in order of importance."""
    priorities = sorted({group.priority for group in reduced.job_groups}, reverse=True)
    has_slots = any(group.reservation for group in reduced.node_groups)  # or else rent is cost
    return [
        *(goal for p in priorities for goal in (Goal("gpus", p), Goal("jobs", p))),
        *([SOLD_OUT] if any(group.sold_out for group in reduced.node_groups) else []),
        *([RENT] if has_slots else []),
        RESERVATION_ORDER,
        COST,
        *SECONDARY_GOALS,
    ]


def job_weights(job_group: JobGroup) -> dict[Goal, int]:
    """Returns what placing one of the group's jobs adds to each goal."""
    return {Goal("gpus", job_group.priority): -job_group.gpus, Goal("jobs", job_group.priority): -1}


def purchase_weights(node_group: NodeGroup) -> dict[Goal, int]:
    """Returns what buying one of the group's nodes adds to each goal."""
    return {
        SOLD_OUT: node_group.sold_out_price,
        RENT: node_group.rent,
        RESERVATION_ORDER: node_group.reservation_index,
        COST: node_group.price,
    }


def fragmentation_weights(node_group: NodeGroup, free: int) -> dict[Goal, int]:
    """Returns the squares of the GPUs and CPUs in `free` blocks, by goal."""
    return {goal: (size * free) ** 2 for goal, size in zip(FRAGMENTATION, node_group.block, strict=True)}


def jobs_placed(packing: Packing) -> Counter[JobGroup]:
    """Returns how many jobs of each group the packing places."""
    ranks = Counter(a.rank_group.job_group for node in packing for a in node.assignments)
    return Counter({group: count // group.nodes for group, count in ranks.items()})


def score(packing: Packing) -> Counter[Goal]:
    """Returns the packing's value for each goal."""
    totals: Counter[Goal] = Counter()
    for job_group, count in jobs_placed(packing).items():
        totals.update({goal: weight * count for goal, weight in job_weights(job_group).items()})
    for node in packing:
        node_group = node.node_group
        if node_group.pool:
            totals.update(purchase_weights(node_group))
            totals[ON_NEW] += len(node.assignments)
        elif node_group.is_rented:
            totals[ON_RENTED] += len(node.assignments)
        totals.update(fragmentation_weights(node_group, node_group.free))
        totals.subtract(fragmentation_weights(node_group, node.free))
    return totals
