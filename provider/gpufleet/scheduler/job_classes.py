"""What one kind of job would take of each lot."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from gpufleet.model.desired import Job
from gpufleet.model.placement import Problem
from gpufleet.model.requirements import Filters
from gpufleet.scheduler import volumes
from gpufleet.scheduler.blocks import blocks_needed
from gpufleet.scheduler.matching import Mismatch
from gpufleet.scheduler.node_classes import Lot, candidate_mismatch, name_order


class Fit(NamedTuple):
    blocks: int
    choices: volumes.Choices = ()  # only for tied jobs; the others take the first that serves


class Need:
    """Jobs that differ in nothing that placement looks at.

    They are *tied* if where one goes limits another job or rank through a volume or a port.
    """

    def __init__(self, jobs: list[Job], survey: "Survey") -> None:
        self.jobs = jobs
        self.job = jobs[0]
        self._volumes = survey.volumes
        self._sizes: dict[int, int | Mismatch] = {}
        self._filtered = self.job.filters != Filters()
        self.ports = survey.contested_ports.intersection(self.job.host_ports if self.job.nodes == 1 else ())
        self.tied = bool(self.ports) or survey.tied_by_volumes(self.job)
        self.anchor = volumes.anchor(self.job, survey.volumes) if self.tied else None
        self.lots = survey.lots_for(self.job)
        # The ranks of a job that is not tied are interchangeable, so the first stands for all.
        self.fits = [self._fits(rank) for rank in range(self.job.nodes if self.tied else 1)]

    def size(self, lot: Lot, rank: int = 0) -> int | Mismatch:
        """The blocks that it would take here if the machine were empty, open and for sale."""
        job, site = self.job, lot.sample
        if job.fleets is not None and site.fleet not in job.fleets:
            return Mismatch("fleet", "are in another fleet")
        if lot.pool and not lot.pool.runs_jobs:
            return Mismatch("shim", "are for a fleet with `shim: false`")
        if self._filtered and (mismatch := candidate_mismatch(job.filters, site)):
            return mismatch
        if job.volumes and (mismatch := volumes.reach_mismatch(job, rank, site, self._volumes)):
            return mismatch
        if lot.hardware not in self._sizes:
            self._sizes[lot.hardware] = blocks_needed(job.requirements, lot.shape, lot.blocks, job.nodes > 1)
        size = self._sizes[lot.hardware]
        if isinstance(size, Mismatch):
            return size
        if job.nodes > 1 and not lot.cluster:
            return Mismatch("cluster", "are not in a fleet with `placement: cluster`")
        if job.container and site.host and site.host.facts and not site.host.facts.container_runtime:
            return Mismatch("runtime", "have neither Docker nor Podman")
        return size

    def _fits(self, rank: int) -> dict[Lot, Fit]:
        fits = {}
        for lot in self.lots:
            size = self.size(lot, rank)
            if isinstance(size, Mismatch) or (self.job.host_ports and self._port_is_held(lot)):
                continue
            choices = volumes.choices(self.job, rank, lot.sample, self._volumes) if self.job.volumes else ()
            if all(choices):
                fits[lot] = Fit(size, choices if self.tied else ())
        return fits

    def _port_is_held(self, lot: Lot) -> bool:
        held = lot.sample.host.held if lot.sample.host else ()
        return any(port in self.job.host_ports for task in held for port in task.host_ports)


class Survey:
    """What sorting jobs into needs has to know of the whole problem."""

    def __init__(self, problem: Problem, lots: list[Lot]) -> None:
        self._jobs = problem.jobs
        self._lots = lots
        self.volumes = {volume.name: volume for volume in problem.volumes}
        self._contested = volumes.contested(problem.jobs, self.volumes)
        ports = Counter(port for job in problem.jobs if job.nodes == 1 for port in set(job.host_ports))
        self.contested_ports = frozenset(port for port, jobs in ports.items() if jobs > 1)
        self._named: dict[str | None, list[int]] = defaultdict(list)
        for number, lot in enumerate(lots):
            if host := lot.sample.host:
                self._named[host.name].append(number)
                self._named[host.hostname].append(number)

    def needs(self) -> list[Need]:
        alike: dict[Job, list[Job]] = defaultdict(list)
        for job in sorted(self._jobs, key=lambda job: name_order(job.name)):
            alike[replace(job, name="", fingerprint="", retry=None)].append(job)
        return [Need(jobs, self) for jobs in alike.values()]

    def lots_for(self, job: Job) -> list[Lot]:
        if job.instances is None:
            return self._lots
        return [self._lots[n] for n in sorted({n for name in job.instances for n in self._named[name]})]

    def tied_by_volumes(self, job: Job) -> bool:
        for use in job.volumes:
            by_rank = [volumes.alternatives(use, rank) for rank in range(job.nodes)]
            if any(self._contested.intersection(names) for names in by_rank):
                return True
            if len({frozenset(replace(self.volumes[n], name="") for n in names) for names in by_rank}) > 1:
                return True
        return False
