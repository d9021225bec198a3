"""The problem with its symmetry taken out: counts of like jobs, and counts of like machines."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from gpufleet.model.desired import Job
from gpufleet.model.placement import NodePool, Problem
from gpufleet.scheduler.job_classes import Fit, Need, Survey
from gpufleet.scheduler.node_classes import Lot, Site, lots_of, name_order

MICRO = 1_000_000  # prices are whole millionths of a dollar, so that sums do not depend on their order


@dataclass(eq=False)
class Supply:
    """Interchangeable hosts with equal room, or an offer worth considering."""

    lot: Lot  # of its first site
    sites: list[Site]
    free: int  # blocks on each
    price: int = 0
    reservation: Hashable | None = None  # equal for offers that draw on the same slots
    limit: int | None = None  # how many there are; None is plenty

    @property
    def pool(self) -> NodePool | None:
        return self.lot.pool

    @property
    def fleet(self) -> str:
        return self.sites[0].fleet

    @property
    def turn(self) -> int:
        return self.sites[0].turn

    @property
    def block(self) -> tuple[int, int]:
        """What a free block is worth keeping: its GPUs, or on a machine with none, its CPUs."""
        shape, blocks = self.lot.shape, self.lot.blocks
        return len(shape.gpus) // blocks, 0 if shape.gpus else shape.cpus // blocks


@dataclass(eq=False)
class Demand:
    """Interchangeable jobs."""

    need: Need  # of its first job
    jobs: list[Job]
    parts: list["Part"] = field(default_factory=list)

    @property
    def priority(self) -> int:
        return self.need.job.priority

    @property
    def nodes(self) -> int:
        return self.need.job.nodes

    @property
    def gpus(self) -> int:
        return requested_gpus(self.need.job)


@dataclass(eq=False)
class Part:
    """The interchangeable ranks of a demand's jobs: all of them, or for tied jobs one."""

    demand: Demand
    width: int  # ranks for each job
    fits: dict[Supply, Fit]
    # Offers that may not be bought for it, but whose spare blocks it may have.
    aux_resources: dict[Supply, Fit] = field(default_factory=dict)


def requested_gpus(job: Job) -> int:
    return (job.requirements.gpu_count.min or 0) * job.nodes


class Market:
    def __init__(self, problem: Problem) -> None:
        self.lots = lots_of(problem)
        survey = Survey(problem, self.lots)
        self.volumes = survey.volumes
        self.needs = survey.needs()
        self.pools = sorted(problem.pools, key=lambda pool: pool.fleet)
        self.budget = None if problem.budget is None else round(problem.budget * MICRO)
        # For each lot, what each rank of each need takes of it.
        self._takers: dict[Lot, dict[tuple[int, int], Fit]] = defaultdict(dict)
        for number, need in enumerate(self.needs):
            for rank, fits in enumerate(need.fits):
                for lot, fit in fits.items():
                    self._takers[lot][number, rank] = fit
        self.hosts = self._host_supplies()
        self.offers = {pool.fleet: self._offer_supplies(pool) for pool in self.pools}
        self.supplies = [*self.hosts, *(supply for offers in self.offers.values() for supply in offers)]
        self.free_gpus = sum(len(supply.sites) * supply.free * supply.block[0] for supply in self.hosts)
        self._all_demands = list(self._demands())
        self.demands = [demand for demand in self._all_demands if all(part.fits for part in demand.parts)]

    def release_leftovers(self) -> None:
        """Once the purchases are settled, jobs that only reuse machines may go on the new ones too."""
        self.demands = self._all_demands
        for part in (part for demand in self.demands for part in demand.parts):
            part.fits |= part.aux_resources

    def _host_supplies(self) -> list[Supply]:
        supplies: dict[Hashable, Supply] = {}
        kinds: dict[Hashable, int] = {}
        for lot in self.lots:
            if not lot.sample.host or lot.sample.host.closed or not self._takers[lot]:
                continue
            cluster = lot.sample.fleet if lot.cluster else None
            traits = (
                cluster,
                lot.shared_zone,
                lot.blocks,
                Supply(lot, [], 0).block,
                *self._takers[lot].items(),
            )
            kind = kinds.setdefault(traits, len(kinds))
            for site in lot.sites:
                if free := lot.blocks - len(site.busy):
                    supplies.setdefault((kind, free), Supply(lot, [], free)).sites.append(site)
        for supply in supplies.values():
            supply.sites.sort(key=lambda site: name_order(site.host.name if site.host else ""))
            supply.limit = len(supply.sites)
        return list(supplies.values())

    def _offer_supplies(self, pool: NodePool) -> list[Supply]:
        """The pool's offers in the order to buy, less those that an earlier one beats in every way."""
        kept: list[Supply] = []
        for lot in self.lots if pool.at_most != 0 else ():
            offer = lot.sample.offer
            if lot.pool is not pool or not offer or offer.unavailable:
                continue
            supply = Supply(lot, [lot.sample], lot.blocks, round(offer.price * MICRO))
            if slots := offer.reservation:
                supply.reservation = (slots.id, slots.backend, slots.region, slots.zone, slots.instance_type)
                supply.limit = slots.free
            if supply.limit != 0 and not any(self._beats(other, supply) for other in kept):
                kept.append(supply)
        return kept

    def _beats(self, a: Supply, b: Supply) -> bool:
        """Whether `a` can stand in for `b` in any plan: no job takes a larger fraction of it."""
        if a.price > b.price or a.reservation not in (None, b.reservation):
            return False
        mine, theirs = self._takers[a.lot], self._takers[b.lot]
        if len(mine) < len(theirs):
            return False
        for taker, fit in theirs.items():
            other = mine.get(taker)
            if other is None or other.blocks * b.free > fit.blocks * a.free:
                return False
            if fit.choices and (other.choices != fit.choices or a.lot.shared_zone != b.lot.shared_zone):
                return False
        return True

    def _demands(self) -> Iterator[Demand]:
        in_lot: dict[Lot, list[Supply]] = defaultdict(list)
        for supply in self.supplies:
            in_lot[supply.lot].append(supply)
        demands: dict[Hashable, Demand] = {}
        for need in self.needs:
            job = need.job
            ranks = [
                {s: fit for lot, fit in fits.items() for s in in_lot.get(lot, ()) if fit.blocks <= s.free}
                for fits in need.fits
            ]
            if not all(ranks):
                continue
            ties = (need.ports, job.volumes) if need.tied else None
            terms = (job.priority, requested_gpus(job), job.nodes, job.reuse_only, ties)
            key = (terms, *(tuple(fits.items()) for fits in ranks))
            if key not in demands:
                demand = demands[key] = Demand(need, [])
                for fits in ranks:
                    aux_resources = {s: fits.pop(s) for s in list(fits) if s.pool and job.reuse_only}
                    demand.parts.append(Part(demand, job.nodes // len(ranks), fits, aux_resources))
            demands[key].jobs += need.jobs
        for demand in demands.values():
            demand.jobs.sort(key=lambda job: name_order(job.name))
            yield demand
