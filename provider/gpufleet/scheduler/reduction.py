"""Takes the symmetry out of the problem, by counting like jobs and like nodes in groups."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpufleet.model.desired import Job
from gpufleet.model.placement import NodePool, Problem
from gpufleet.scheduler.job_classes import JobClass, JobClassifier
from gpufleet.scheduler.node_classes import Candidate, NodeClass, node_classes_of
from gpufleet.scheduler.room import Fit, Room
from gpufleet.scheduler.topology import gpus_by_block
from gpufleet.text import natural_key

MICRO = 1_000_000  # prices are whole millionths of a dollar, so that sums do not depend on their order


@dataclass(eq=False)
class NodeGroup:
    """Interchangeable hosts with equal room, or an offer worth considering."""

    node_class: NodeClass  # of its first candidate
    candidates: list[Candidate]
    room: Room  # on each
    block: tuple[int, int]  # what a free block is worth keeping: its GPUs, or on a node with none, its CPUs
    price: int = 0
    reservation: Hashable | None = None  # equal for offers that draw on the same slots
    limit: int | None = None  # how many there are; None is plenty
    is_rented: bool = False  # they are hosts outside reservations, in a stack that has some inside
    sold_out: bool = False

    @property
    def free(self) -> int:
        return self.room.blocks

    @property
    def rent(self) -> int:
        """Returns what a purchase adds to the bill. A reservation's slots are paid for, used or not."""
        return 0 if self.reservation else self.price

    @property
    def sold_out_price(self) -> int:
        """Returns what a purchase adds to the price of those that their clouds are not likely to deliver."""
        return max(1, self.price) if self.sold_out else 0

    @property
    def pool(self) -> NodePool | None:
        return self.node_class.pool

    @property
    def fleet(self) -> str:
        return self.candidates[0].fleet

    @property
    def shared_zone(self) -> str | None:
        return self.node_class.shared_zone

    @property
    def reservation_index(self) -> int:
        return self.candidates[0].reservation_index


def _block_worth(node_class: NodeClass) -> tuple[int, int]:
    shape, blocks = node_class.hardware.shape, node_class.hardware.blocks
    # The fullest block, since the bounds count on none having more.
    gpus = max(map(len, gpus_by_block(shape.gpus, blocks, node_class.hardware.flexible)))
    return gpus, 0 if shape.gpus else shape.cpus // blocks


def dominates(a: NodeGroup, b: NodeGroup, mine: Mapping[Any, Fit], theirs: Mapping[Any, Fit]) -> bool:
    """Returns whether offer `a` can stand in for `b` in any packing: no job takes a larger fraction of it.

    `mine` and `theirs` have what each rank takes of them.
    """
    if a.price > b.price or a.sold_out > b.sold_out or a.reservation != b.reservation:
        return False
    if len(mine) < len(theirs):
        return False
    (blocks, cpus, memory, *_), (b_blocks, b_cpus, b_memory, *_) = a.room, b.room
    for rank_key, fit in theirs.items():
        other = mine.get(rank_key)
        if other is None or other.blocks * b_blocks > fit.blocks * blocks:
            return False
        if other.cpus * b_cpus > fit.cpus * cpus or other.memory_mib * b_memory > fit.memory_mib * memory:
            return False
        if fit.choices and (other.choices != fit.choices or a.shared_zone != b.shared_zone):
            return False
    return True


@dataclass(eq=False)
class JobGroup:
    """Interchangeable jobs. They may be of several classes that fit the node groups alike."""

    job_class: JobClass  # of its first job
    jobs: list[Job]
    rank_groups: list["RankGroup"] = field(default_factory=list)
    job_classes: list[JobClass] = field(default_factory=list)

    @property
    def priority(self) -> int:
        return self.job_class.job.priority

    @property
    def nodes(self) -> int:
        return self.job_class.job.nodes

    @property
    def gpus(self) -> int:
        return requested_gpus(self.job_class.job)

    @property
    def may_take_no_block(self) -> bool:
        """Returns whether its jobs have no GPUs, and fit a flexible node."""
        return any(not fit.blocks for group in self.rank_groups for fit in group.fits.values())


@dataclass(eq=False)
class RankGroup:
    """The interchangeable ranks of a job group's jobs: all of them, or for tied jobs one."""

    job_group: JobGroup
    job_class: JobClass  # that of `job_group`
    width: int  # ranks for each job
    fits: dict[NodeGroup, Fit]
    # Offers that may not be bought for it, but whose spare blocks it may have.
    spare_fits: dict[NodeGroup, Fit] = field(default_factory=dict)


def requested_gpus(job: Job) -> int:
    """Returns the fewest GPUs that the job takes on all its nodes together."""
    return (job.requirements.gpu_count.min or 0) * job.nodes


class ReducedProblem:
    """A problem as groups of jobs and groups of nodes, with what each rank takes of each."""

    def __init__(self, problem: Problem) -> None:
        self.node_classes = node_classes_of(problem)
        classifier = JobClassifier(problem, self.node_classes)
        self.volumes = classifier.volumes
        self.job_classes = classifier.job_classes()
        self.pools = sorted(problem.pools, key=lambda pool: pool.fleet)
        self.budget = None if problem.budget is None else round(problem.budget * MICRO)
        # For each node class, what each rank of each job class takes of it.
        self._fits: dict[NodeClass, dict[tuple[int, int], Fit]] = defaultdict(dict)
        for number, job_class in enumerate(self.job_classes):
            for rank, fits in enumerate(job_class.fits):
                for node_class, fit in fits.items():
                    self._fits[node_class][number, rank] = fit
        self.host_groups = self._group_hosts()
        self.offer_groups = {pool.fleet: self._group_offers(pool) for pool in self.pools}
        self._all_job_groups = list(self._group_jobs())
        self.job_groups = [
            group
            for group in self._all_job_groups
            if all(rank_group.fits for rank_group in group.rank_groups)
        ]

    @property
    def node_groups(self) -> list[NodeGroup]:
        return [*self.host_groups, *(group for offers in self.offer_groups.values() for group in offers)]

    @property
    def can_buy(self) -> bool:
        return any(self.offer_groups.values())

    @property
    def free_gpus(self) -> int:
        return sum(len(group.candidates) * group.free * group.block[0] for group in self.host_groups)

    @property
    def counts_blocks(self) -> bool:
        """Returns whether ranks fit on a node whenever their blocks do, as the integer program supposes."""
        hardware = ((group.node_class.hardware, group.node_class.is_uneven) for group in self.node_groups)
        return not any(each.flexible or (is_uneven and each.blocks > 1) for each, is_uneven in hardware)

    @property
    def rank_groups(self) -> list[RankGroup]:
        return [rank_group for job_group in self.job_groups for rank_group in job_group.rank_groups]

    def allow_spare_blocks(self) -> None:
        """Lets jobs that only reuse nodes go on the new ones too. Call it once the purchases are fixed."""
        self.job_groups = self._all_job_groups
        for rank_group in self.rank_groups:
            rank_group.fits |= rank_group.spare_fits

    def _group_hosts(self) -> list[NodeGroup]:
        """Returns the open hosts that some job fits, grouped by what fits them and by their free blocks."""
        node_groups: dict[Hashable, NodeGroup] = {}
        kinds: dict[Hashable, int] = {}
        offers = (c.offer for node_class in self.node_classes for c in node_class.candidates if c.host)
        has_reserved_hosts = any(offer and offer.reservation for offer in offers)
        for node_class in self.node_classes:
            if not node_class.sample.host or node_class.sample.host.closed or not self._fits[node_class]:
                continue
            cluster, block = node_class.sample.fleet if node_class.cluster else None, _block_worth(node_class)
            traits = (
                cluster,
                node_class.shared_zone,
                node_class if node_class.picks_gpus else None,
                node_class.hardware.blocks,
                block,
                *self._fits[node_class].items(),
            )
            kind = kinds.setdefault(traits, len(kinds))
            for candidate in node_class.candidates:
                if any((room := candidate.room)[:3]):
                    is_rented = bool(
                        has_reserved_hosts and candidate.offer and not candidate.offer.reservation
                    )
                    empty = NodeGroup(node_class, [], room, block, is_rented=is_rented)
                    node_groups.setdefault((kind, room, is_rented), empty).candidates.append(candidate)
        for node_group in node_groups.values():
            node_group.candidates.sort(key=lambda c: natural_key(c.host.name if c.host else ""))
            node_group.limit = len(node_group.candidates)
        return list(node_groups.values())

    def _group_offers(self, pool: NodePool) -> list[NodeGroup]:
        """Returns the pool's offers in the order to buy, less those that an earlier one dominates."""
        kept: list[NodeGroup] = []
        for node_class in self.node_classes if pool.at_most != 0 else ():
            offer = node_class.sample.offer
            if node_class.pool is not pool or not offer or offer.unavailable:
                continue
            sample, price = node_class.sample, round(offer.price * MICRO)
            group = NodeGroup(node_class, [sample], sample.room, _block_worth(node_class), price)
            group.sold_out = offer.sold_out
            if slots := offer.reservation:
                group.reservation = (slots.id, slots.backend, slots.region, slots.zone, slots.instance_type)
                group.limit = slots.free
            fits = self._fits[node_class]
            if group.limit != 0 and not any(
                dominates(k, group, self._fits[k.node_class], fits) for k in kept
            ):
                kept.append(group)
        return kept

    def _group_jobs(self) -> Iterator[JobGroup]:
        by_class: dict[NodeClass, list[NodeGroup]] = defaultdict(list)
        for node_group in self.node_groups:
            by_class[node_group.node_class].append(node_group)
        job_groups: dict[Hashable, JobGroup] = {}
        for job_class in self.job_classes:
            job = job_class.job
            ranks = [
                {
                    group: fit
                    for node_class, fit in fits.items()
                    for group in by_class.get(node_class, ())
                    if group.room.holds(fit)
                }
                for fits in job_class.fits
            ]
            if not all(ranks):
                continue
            ties = (job_class.ports, job.volumes) if job_class.tied else None
            terms = (job.priority, requested_gpus(job), job.nodes, job.reuse_only, ties)
            key = (terms, *(tuple(fits.items()) for fits in ranks))
            if key not in job_groups:
                job_group = job_groups[key] = JobGroup(job_class, [])
                for fits in ranks:
                    spare_fits = {
                        group: fits.pop(group) for group in list(fits) if group.pool and job.reuse_only
                    }
                    job_group.rank_groups.append(
                        RankGroup(job_group, job_class, job.nodes // len(ranks), fits, spare_fits)
                    )
            job_groups[key].jobs += job_class.jobs
            job_groups[key].job_classes.append(job_class)
        for job_group in job_groups.values():
            job_group.jobs.sort(key=lambda job: natural_key(job.name))
            yield job_group
