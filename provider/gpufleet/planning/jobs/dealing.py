"""Decides in which host's queue each job waits, and which hosts keep their free blocks for it.

A job on one node may be dealt to a host that has its volumes, and room for it once all has ended that ever
will. Among those it goes to the one with the least load, which is the number of hostfuls that run there or
wait ahead of it.

- A job stays in its queue while that host may still have it.
- When a plan starts a queued job on another host, it also evens out the queues. Otherwise no job moves.
- A blocked job goes only behind its unfinished predecessors, if those are all on one host.
- A job on several nodes is in no queue. Its hosts take no job of a lower priority meanwhile.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import Mount
from gpufleet.model.placement import Host, Placement, Problem
from gpufleet.planning.jobs.predecessors import members_in_order, not_done
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.scheduler.blocks import busy_blocks
from gpufleet.scheduler.solve import fitting_hosts

Placements = dict[str, tuple[Placement, ...]]  # by job, in rank order
Deals = dict[str, str]  # the name of each queued job's host
ABOVE_ANY_PRIORITY = 101


class Dealer:
    """The jobs that have no run, and the hosts that could queue them."""

    def __init__(
        self,
        jobs: Sequence[Job],
        state: Reconciliation,
        hosts: Sequence[Host],
        foreign_loads: Mapping[str, float],
        mounts: Iterable[Mount],
    ) -> None:
        """`foreign_loads` has what other stacks have ready in each host's queue, by its name."""
        self._all_jobs, self._state, self._foreign_loads = jobs, state, foreign_loads
        self._jobs = {job.name: job for job in jobs}
        self._hosts = {host.name: host for host in hosts}
        self._mounts = {(mount.volume, mount.node): mount for mount in mounts}
        self._queued = state.queued_on

    def hosts(self, kept: Mapping[str, int] | None = None) -> tuple[Host, ...]:
        """Returns the hosts, with their free blocks kept for what is in their queues, and as `kept` says."""
        priorities = defaultdict(int, kept or {})
        for job in self._state.waiting:
            if job.priority and (host := self._queued.get(job.name)) in self._fits[job.name]:
                priorities[host] = max(priorities[host], job.priority)
        priorities.update(dict.fromkeys(self._foreign_loads, ABOVE_ANY_PRIORITY))  # it must take its turn
        return tuple(replace(host, kept_for=priorities[name]) for name, host in self._hosts.items())

    def hosts_to_keep(self, placements: Placements) -> dict[str, int]:
        """Returns the priorities for which to keep hosts, if a placement would overtake a waiting job."""
        lowest = min((self._jobs[job].priority for job in placements), default=ABOVE_ANY_PRIORITY)
        higher = [job for job in self._state.waiting if job.priority > lowest and job.name not in placements]
        if not higher:
            return {}
        kept = self._kept_for_several_nodes(placements)
        queues = _Queues(self, {j: p for j, p in placements.items() if self._jobs[j].priority > lowest}, kept)
        queues.deal([job for job in higher if job.nodes == 1], self._queued)
        for job, host in queues.deals.items():
            kept[host] = max(kept.get(host, 0), self._jobs[job].priority)
        ranks = ((job, placement.node) for job in placements for placement in placements[job])
        return kept if any(self._jobs[job].priority < kept.get(node, 0) for job, node in ranks) else {}

    def deal(self, placements: Placements, mounts: Iterable[Mount], elsewhere: Collection[str]) -> Deals:
        """Returns the host of each job that is in a queue once the placements have started.

        `mounts` are theirs. `elsewhere` has the hosts and the jobs that another Schedule serves.
        """
        state = self._state
        self._mounts = {(mount.volume, mount.node): mount for mount in mounts} | self._mounts
        moves = any(
            self._queued.get(job, ranks[0].node) != ranks[0].node for job, ranks in placements.items()
        )
        # The shim starts a job that has room where it is.
        fixed = {
            job: host
            for job, host in self._queued.items()
            if (
                placements[job][0].node == host
                if job in placements
                else host in elsewhere or job in elsewhere
            )
        }
        queues = _Queues(self, placements, self._kept_for_several_nodes(placements), elsewhere)
        ready = [
            job
            for job in state.waiting
            if job.nodes == 1 and not (job.name in placements or job.name in fixed or job.name in elsewhere)
        ]
        queues.deal(ready, self._queued)
        if moves:
            queues.even_out(ready)
        deals = queues.deals | {job: host for job, host in fixed.items() if job not in state.held_back}
        return self._with_held_back_jobs(deals, placements, queues)

    def blocks(self, job: str, host: str) -> int | None:
        """Returns how many blocks the job takes of the host, or None if it never has room there."""
        return self._fits[job].get(host)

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

    @cached_property
    def _fits(self) -> dict[str, dict[str, int]]:
        """The blocks that each job with no run would take of each host. Like jobs share one map."""
        state = self._state
        jobs = [*state.waiting, *(self._jobs[job] for job in state.held_back)]
        hosts = [
            replace(host, held=tuple(used for used in host.held if used.endless))
            for host in self._hosts.values()
        ]
        # A volume that is mounted on a host can be attached to it.
        problem = Problem(
            tuple(replace(job, volumes=()) if job.volumes else job for job in jobs), tuple(hosts)
        )
        return {job.name: fits for alike, fits in fitting_hosts(problem) for job in alike}

    def _kept_for_several_nodes(self, placements: Placements) -> dict[str, int]:
        """Returns the hosts that jobs on several nodes wait for, each with the priority of its job.

        Idle hosts come first, and then those with nothing to take back, so that later plans choose the same.
        """
        waiting = [j for j in self._state.waiting if j.nodes > 1 and j.priority and j.name not in placements]
        kept: dict[str, int] = {}
        for job in sorted(waiting, key=lambda job: -job.priority):
            lower = {host for name, host in self._queued.items() if self._jobs[name].priority < job.priority}
            by_fleet = defaultdict(list)
            for host in map(self._hosts.__getitem__, self._fits[job.name]):
                if not host.closed:
                    cost = (
                        bool(host.held),
                        host.name not in kept,
                        host.name in lower,
                        len(busy_blocks(host)),
                    )
                    by_fleet[host.fleet].append((cost, host.name))
            choices = [sorted(hosts)[: job.nodes] for hosts in by_fleet.values() if len(hosts) >= job.nodes]
            for _, name in min(choices, key=lambda choice: choice[::-1], default=[]):
                kept.setdefault(name, job.priority)
        return kept

    def _with_held_back_jobs(self, deals: Deals, placements: Placements, queues: "_Queues") -> Deals:
        """Adds the blocked jobs that can wait behind their predecessors, and those that lack their files."""
        state, members = self._state, members_in_order(self._all_jobs)
        runs = {job: run for job, run in state.runs.items() if job not in state.restarts}

        def host_of(job: str) -> str | None:
            ranks = [each.node for each in placements.get(job) or (runs[job].ranks if job in runs else ())]
            return deals.get(job) or (ranks[0] if len(ranks) == 1 else None)

        for alike in members.values():
            held_back = [job for job in alike if job.name in state.held_back and job.nodes == 1]
            hosts = set(map(host_of, not_done(alike[0].after, members, runs))) if held_back else set()
            behind = next(iter(hosts)) if len(hosts) == 1 else None
            for job in held_back:
                why, host = state.held_back[job.name], self._queued.get(job.name)
                # A skipped job stays, so that its predecessor's failure makes no change. It holds no volume.
                if host and hosts <= {host} and queues.may_stay(job, host):
                    deals |= {} if why.status == "skipped" and job.volumes else {job.name: host}
                elif (
                    behind
                    and why.status == "pending"
                    and not job.files_error
                    and queues.may_take(job, behind)
                ):
                    deals[job.name] = behind
        return deals


class _Queues:
    """The hosts' loads, as jobs are dealt to them."""

    def __init__(
        self, dealer: Dealer, placements: Placements, kept: Mapping[str, int], elsewhere: Collection[str] = ()
    ) -> None:
        self._dealer, self._kept, self._elsewhere = dealer, kept, elsewhere
        self._hosts = hosts = dealer._hosts
        self._loads = {
            name: len(busy_blocks(host)) / host.blocks + dealer._foreign_loads.get(name, 0)
            for name, host in hosts.items()
        }
        for placement in (each for ranks in placements.values() for each in ranks if each.node in hosts):
            self._loads[placement.node] += len(placement.share.blocks) / hosts[placement.node].blocks
        self.deals: Deals = {}

    def may_stay(self, job: Job, host: str) -> bool:
        return bool(self._dealer.blocks(job.name, host)) and job.priority >= self._kept.get(host, 0)

    def may_take(self, job: Job, host: str) -> bool:
        is_open = self.may_stay(job, host) and not self._hosts[host].closed and host not in self._elsewhere
        return is_open and self._dealer.volumes(job, host) is not None

    def deal(self, jobs: Sequence[Job], queued: Deals) -> None:
        """Deals the jobs by priority, and the largest first. `queued` has where some of them are now."""
        for _, same_priority in groupby(
            sorted(jobs, key=lambda job: -job.priority), lambda job: job.priority
        ):
            alike = defaultdict(list)
            for job in same_priority:
                host = queued.get(job.name)
                stays = host and self.may_stay(job, host)
                if host and stays and not (self._hosts[host].closed and self._takers(job)):
                    self._add(job, host)
                else:
                    alike[job.needs].append(job)
            takers = [(self._takers(each[0]), each) for each in alike.values()]
            for sizes, each in sorted(takers, key=lambda pair: -min(pair[0].values(), default=0)):
                heap = sorted((self._loads[host] + sizes[host], n, host) for n, host in enumerate(sizes))
                for job in each if heap else ():
                    load, position, host = heap[0]
                    heapq.heapreplace(heap, (load + sizes[host], position, host))
                    self._add(job, host)

    def even_out(self, jobs: Sequence[Job]) -> None:
        """Moves jobs from the ends of the longest queues, for as long as each has less ahead of it then."""
        queues = defaultdict(list)
        for job in sorted(jobs, key=lambda job: -job.priority):
            if job.name in self.deals:
                queues[self.deals[job.name]].append(job)
        takers = {}
        while sources := [host for host in queues if queues[host]]:
            source = max(sources, key=self._loads.__getitem__)
            job = queues[source].pop()
            if (kind := (job.needs, job.priority)) not in takers:
                takers[kind] = self._takers(job)
            target = min(takers[kind], key=self._loads.__getitem__, default=source)
            if self._loads[target] < self._loads[source] - self._size(job, source) - _ROUNDING:
                self._loads[source] -= self._size(job, source)
                self._add(job, target)
            else:
                queues[source] = [each for each in queues[source] if (each.needs, each.priority) != kind]

    def _takers(self, job: Job) -> dict[str, float]:
        """Returns the hosts that may take the job, each with what it adds to the load."""
        return {host: self._size(job, host) for host in self._hosts if self.may_take(job, host)}

    def _size(self, job: Job, host: str) -> float:
        return (self._dealer.blocks(job.name, host) or 0) / self._hosts[host].blocks

    def _add(self, job: Job, host: str) -> None:
        self.deals[job.name] = host
        self._loads[host] += self._size(job, host)


_ROUNDING = 1e-6
