"""A packing's nodes once they have names and jobs."""

from dataclasses import dataclass, field

from gpufleet.model.desired import Job
from gpufleet.scheduler.job_classes import JobClass
from gpufleet.scheduler.node_classes import Candidate
from gpufleet.scheduler.reduction import NodeGroup
from gpufleet.scheduler.room import Fit


@dataclass(frozen=True)
class PlacedRank:
    """One rank of a job, with what it takes of its node."""

    job: Job
    job_class: JobClass
    rank: int
    fit: Fit
    volumes: tuple[str, ...]


@dataclass(eq=False)
class NamedNode:
    """A certain host, or a purchase with its slot, and the ranks that go on it."""

    name: str
    slot: int  # of a purchase
    candidate: Candidate
    node_group: NodeGroup
    placed_ranks: list[PlacedRank] = field(default_factory=list)
