"""Spreads jobs over the queues of the hosts that could run them.

A host could run a job if it has the job's volumes mounted, and has room for it once all has ended that ever
will. Its load is what runs there or waits ahead of the job that is being dealt. A full host counts as 1.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import Mount
from gpufleet.model.placement import Host, Problem
from gpufleet.scheduler.blocks import busy_blocks
from gpufleet.scheduler.solve import fitting_hosts

_ROUNDING = 1e-6


def lasting_room(jobs: Iterable[Job], hosts: Iterable[Host]) -> dict[str, dict[str, int]]:
    """Returns the blocks that each job would take of each host that will have room for it. Volumes aside."""
    jobs = (replace(job, volumes=()) if job.volumes else job for job in jobs)
    problem = Problem(tuple(jobs), tuple(map(_emptied, hosts)))
    return {job.name: fits for alike, fits in fitting_hosts(problem) for job in alike}


def _emptied(host: Host) -> Host:
    return replace(host, held=tuple(used for used in host.held if used.endless))


class HostLoads:
    """The hosts' queues as they fill up. `queued_on` has the host of each job that has been added."""

    def __init__(
        self,
        jobs: Iterable[Job],
        hosts: Sequence[Host],
        mounts: Iterable[Mount],
        foreign_loads: Mapping[str, float],
        elsewhere: Collection[str] = (),
    ) -> None:
        """`jobs` are all that may be added. The hosts in `elsewhere` get no new ones."""
        self._hosts, self._elsewhere = {host.name: host for host in hosts}, elsewhere
        self._mounts = {(mount.volume, mount.node): mount for mount in mounts}
        self._loads = {h.name: len(busy_blocks(h)) / h.blocks + foreign_loads.get(h.name, 0) for h in hosts}
        self._room = {h.name: h.blocks - len(busy_blocks(_emptied(h))) for h in hosts}  # less queued servers'
        self.blocks = lasting_room(jobs, hosts)
        self.queued_on: dict[str, str] = {}

    def may_stay(self, job: Job, host: str) -> bool:
        fits = host in self.blocks[job.name] and self.volumes(job, host) is not None
        return fits and job.priority >= self._hosts[host].kept_for

    def may_take(self, job: Job, host: str) -> bool:
        is_open = self.may_stay(job, host) and not self._hosts[host].closed and host not in self._elsewhere
        return is_open and self.blocks[job.name][host] <= self._room[host]

    def volumes(self, job: Job, host: str) -> tuple[str, ...] | None:
        """Returns a volume that is mounted on the host for each of the job's, or None if one has none."""
        chosen = []
        for use in job.volumes:
            mounts = (self._mounts.get((name, host)) for name in use.by_rank[0])
            mount = next((m for m in mounts if m and (use.read_only or not m.read_only)), None)
            if mount is None:
                return None
            chosen.append(mount.volume)
        return tuple(chosen)

    def spread(self, jobs: Sequence[Job], queued_on: Mapping[str, str]) -> None:
        """Adds the jobs by priority, and the largest first, each where the load is least.

        One that is queued stays, unless its host is unhealthy and another can take it.
        """
        for _, equals in groupby(sorted(jobs, key=lambda job: -job.priority), lambda job: job.priority):
            alike, endless = defaultdict[Hashable, list[Job]](list), list[Job]()
            for job in equals:
                host = queued_on.get(job.name, "")
                if self.may_stay(job, host) and not (self._hosts[host].closed and self._sizes(job)):
                    self._add(job, host)
                else:
                    (endless if job.restart_always else alike[job.needs, job.host_ports]).append(job)
            for job in endless:  # first, so that nothing is dealt behind one to wait for ever
                if sizes := self._sizes(job):
                    self._add(job, min(sizes, key=self._loads.__getitem__))
            sized = [(self._sizes(each[0]), each) for each in alike.values()]
            for sizes, each in sorted(sized, key=lambda pair: -min(pair[0].values(), default=0)):
                heap = sorted((self._loads[host] + sizes[host], n, host) for n, host in enumerate(sizes))
                for job in each if heap else ():
                    load, position, host = heap[0]
                    heapq.heapreplace(heap, (load + sizes[host], position, host))
                    self._add(job, host)

    def even_out(self, jobs: Sequence[Job]) -> None:
        """Moves jobs from the ends of the longest queues, for as long as each then has less ahead of it."""
        queues: dict[str, list[tuple[Hashable, Job]]] = defaultdict(list)
        for job in sorted(jobs, key=lambda job: -job.priority):
            if job.name in self.queued_on and not job.restart_always:
                queues[self.queued_on[job.name]].append(((job.needs, job.host_ports, job.priority), job))
        takers = {}
        while sources := [host for host in queues if queues[host]]:
            source = max(sources, key=self._loads.__getitem__)
            kind, job = queues[source].pop()
            if kind not in takers:
                takers[kind] = self._sizes(job)
            target = min(takers[kind], key=self._loads.__getitem__, default=source)
            if self._loads[target] < self._loads[source] - self._size(job, source) - _ROUNDING:
                self._loads[source] -= self._size(job, source)
                self._add(job, target)
            else:
                queues[source] = [pair for pair in queues[source] if pair[0] != kind]

    def _sizes(self, job: Job) -> dict[str, float]:
        """Returns the hosts that may take the job, each with what it adds to the load."""
        return {host: self._size(job, host) for host in self._hosts if self.may_take(job, host)}

    def _size(self, job: Job, host: str) -> float:
        return self.blocks[job.name][host] / self._hosts[host].blocks

    def _add(self, job: Job, host: str) -> None:
        self.queued_on[job.name] = host
        self._loads[host] += self._size(job, host)
        self._room[host] -= self.blocks[job.name][host] * job.restart_always
