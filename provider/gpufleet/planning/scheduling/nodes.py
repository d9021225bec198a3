"""A plan's machines once they have names and jobs."""

from dataclasses import dataclass, field

from gpufleet.planning.model.wants import Job
from gpufleet.planning.scheduling.market import Supply
from gpufleet.planning.scheduling.needs import Need
from gpufleet.planning.scheduling.sites import Site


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
