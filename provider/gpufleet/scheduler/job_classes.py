"""Sorts jobs into classes, and finds what a job of each would take of each node class."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.placement import Problem
from gpufleet.model.queues import ShareRequest
from gpufleet.model.requirements import Filters
from gpufleet.scheduler import volumes
from gpufleet.scheduler.matching import Mismatch
from gpufleet.scheduler.node_classes import NodeClass, candidate_mismatch
from gpufleet.scheduler.requests import request_of
from gpufleet.scheduler.room import Fit, fit_of, has_rank, has_tasks, held_shares
from gpufleet.scheduler.workloads import container_mismatch
from gpufleet.shim.shares import pick_share
from gpufleet.text import natural_key


class JobClass:
    """Jobs that differ in nothing that placement looks at.

    They are *tied* if where one goes limits another job or rank through a volume or a port.
    """

    def __init__(self, jobs: list[Job], classifier: "JobClassifier") -> None:
        self.jobs = jobs
        self.job = jobs[0]
        self._volumes = classifier.volumes
        self._requests: dict[int, ShareRequest | Mismatch] = {}  # by `NodeClass.kind`
        self._sizes: dict[int, Fit | Mismatch] = {}
        self._filtered = self.job.filters != Filters()
        self.ports = classifier.contested_ports.intersection(classifier.shared_ports(self.job))
        self.tied = bool(self.ports) or classifier.tied_by_volumes(self.job)
        self.anchor = volumes.anchor(self.job, classifier.volumes) if self.tied else None
        self.node_classes = classifier.node_classes_for(self.job)
        # The ranks of a job that is not tied are interchangeable, so the first stands for all.
        self.fits = [self._fits(rank) for rank in range(self.job.nodes if self.tied else 1)]

    def size(self, node_class: NodeClass, rank: int = 0) -> Fit | Mismatch:
        """Returns what a rank would take if the node were empty, open and for sale, or why not."""
        job, candidate = self.job, node_class.sample
        if job.fleets is not None and candidate.fleet not in job.fleets:
            return Mismatch("fleet", "are in another fleet")
        if node_class.pool and not node_class.pool.runs_jobs:
            return Mismatch("shim", "are for a fleet with `shim: false`")
        if self._filtered and (mismatch := candidate_mismatch(job.filters, candidate)):
            return mismatch
        if candidate.is_container and (mismatch := container_mismatch(job, candidate)):
            return mismatch
        if job.volumes and (mismatch := volumes.reach_mismatch(job, rank, candidate, self._volumes)):
            return mismatch
        if node_class.kind not in self._sizes:
            asked = self._requests[node_class.kind] = request_of(job, node_class.hardware)
            self._sizes[node_class.kind] = (
                asked if isinstance(asked, Mismatch) else fit_of(job, asked, node_class.hardware)
            )
        size = self._sizes[node_class.kind]
        if isinstance(size, Mismatch):
            return size
        if job.nodes > 1 and not node_class.cluster:
            return Mismatch("cluster", "are not in a fleet with `placement: cluster`")
        facts = candidate.host.facts if candidate.host else None
        if job.container and facts and not (facts.container_runtime or candidate.is_container):
            return Mismatch("runtime", "have neither Docker nor Podman")
        return size

    def may_use(self, node_class: NodeClass) -> bool:
        """Returns whether the job's `instances` allows the node class."""
        return self.job.instances is None or node_class in self.node_classes

    def request(self, node_class: NodeClass) -> ShareRequest:
        """Returns what a rank asks of a node class that it fits."""
        request = self._requests[node_class.kind]
        assert isinstance(request, ShareRequest)
        return request

    def is_shut_out(self, node_class: NodeClass) -> bool:
        """Returns whether what is held of a host leaves no share for a rank, whatever the amounts say."""
        host = node_class.sample.host
        is_rank = self.job.nodes > 1 and node_class.hardware.flexible
        if is_rank and (has_tasks(host) if self.request(node_class).whole else has_rank(host)):
            return True
        if node_class.is_uneven:
            return pick_share(node_class.layout, vars(self.request(node_class)), held_shares(host)) is None
        return False

    def _fits(self, rank: int) -> dict[NodeClass, Fit]:
        fits = {}
        for node_class in self.node_classes:
            size = self.size(node_class, rank)
            if isinstance(size, Mismatch) or (self.job.host_ports and self._port_is_taken(node_class)):
                continue
            if node_class.sample.host and self.job.priority < node_class.sample.host.kept_for:
                continue
            choices = (
                volumes.choices(self.job, rank, node_class.sample, self._volumes) if self.job.volumes else ()
            )
            if not all(choices) or self.is_shut_out(node_class):
                continue
            if node_class.is_uneven and node_class.hardware.blocks > 1:
                size = size._replace(request=self.request(node_class))
            fits[node_class] = size._replace(choices=choices) if self.tied else size
        return fits

    def _port_is_taken(self, node_class: NodeClass) -> bool:
        used = node_class.sample.host.held if node_class.sample.host else ()
        return any(port in self.job.host_ports for share in used for port in share.host_ports)


def room_to_leave(waiting: Iterable[JobClass], node_class: NodeClass, priority: int) -> Fit:
    """Returns the CPUs and memory that jobs with no GPUs must leave of a flexible node.

    That is enough for any one of the `waiting` jobs that could have its GPUs, unless its priority is lower.
    """
    rivals = (each for each in waiting if each.job.priority >= priority and each.job.nodes == 1)
    sizes = (each.size(node_class) for each in rivals if each.may_use(node_class))
    fits = [Fit(0), *(size for size in sizes if isinstance(size, Fit) and size.blocks)]
    return Fit(0, max(fit.cpus for fit in fits), max(fit.memory_mib for fit in fits))


class JobClassifier:
    """Sorts jobs into classes, with what those have to know of the whole problem."""

    def __init__(self, problem: Problem, node_classes: list[NodeClass]) -> None:
        self._jobs = problem.jobs
        self._node_classes = node_classes
        self.volumes = {volume.name: volume for volume in problem.volumes}
        self._contested = volumes.contested_volumes(problem.jobs, self.volumes)
        self._has_flexible_nodes = any(node_class.hardware.flexible for node_class in node_classes)
        ports = Counter(port for job in problem.jobs for port in set(self.shared_ports(job)))
        self.contested_ports = frozenset(port for port, jobs in ports.items() if jobs > 1)
        self._named: dict[str | None, list[int]] = defaultdict(list)
        for number, node_class in enumerate(node_classes):
            if host := node_class.sample.host:
                self._named[host.name].append(number)
                self._named[host.hostname].append(number)

    def job_classes(self) -> list[JobClass]:
        alike: dict[Hashable, list[Job]] = defaultdict(list)
        for job in sorted(self._jobs, key=lambda job: natural_key(job.name)):
            alike[job.needs, job.priority, job.host_ports].append(job)
        return [JobClass(jobs, self) for jobs in alike.values()]

    def shared_ports(self, job: Job) -> tuple[int, ...]:
        """Returns the job's ports, unless it has each of its hosts to itself."""
        may_share = job.nodes == 1 or (self._has_flexible_nodes and not job.requirements.needs_gpus)
        return job.host_ports if may_share else ()

    def node_classes_for(self, job: Job) -> list[NodeClass]:
        """Returns the node classes that the job's `instances` allows."""
        if job.instances is None:
            return self._node_classes
        return [
            self._node_classes[n] for n in sorted({n for name in job.instances for n in self._named[name]})
        ]

    def tied_by_volumes(self, job: Job) -> bool:
        """Returns whether the job has a contested volume, or its ranks' volumes are not alike."""
        for use in job.volumes:
            by_rank = [volumes.alternatives(use, rank) for rank in range(job.nodes)]
            if any(self._contested.intersection(names) for names in by_rank):
                return True
            if len({frozenset(replace(self.volumes[n], name="") for n in names) for names in by_rank}) > 1:
                return True
        return False
