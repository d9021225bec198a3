"""A plan's machines once they have names and jobs."""

from dataclasses import dataclass, field

from gpufleet.model.desired import Job
from gpufleet.scheduler.job_classes import Need
from gpufleet.scheduler.node_classes import Site
from gpufleet.scheduler.reduction import Supply


@dataclass(frozen=True)
class Tenant:
    """One rank of a job."""

    job: Job
    need: Need
    rank: int
    blocks: int
    volumes: tuple[str, ...]


@dataclass(eq=False)
class Node:
    name: str
    slot: int  # of a purchase
    site: Site
    supply: Supply
    tenants: list[Tenant] = field(default_factory=list)
