"""Decides in which host's queue each job waits, and which hosts keep their free blocks for it.

- A job on one node goes to the host with the least load (host_loads.py), and stays while that may have it.
- A job leaves a closed host, or one where it waits for outside processes, if a better one can take it.
- When a plan starts a queued job on another host, it also evens out the queues. No other job moves.
- A blocked job goes only behind its unfinished predecessors, if those are all on one host.
- A job on several nodes is in no queue. The hosts that it waits for get no job of a lower priority.
- No job starts on a host where one of a higher priority waits, or where another stack's is ready.
- A job with volumes waits only where those are mounted, and gives way to any job that starts with one of them
  elsewhere, and to one of a higher priority that waits for one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import Mount
from gpufleet.model.placement import Host, Placement, UsedShare
from gpufleet.planning.jobs.host_loads import HostLoads, lasting_room
from gpufleet.planning.jobs.predecessors import members_in_order, not_done
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.planning.jobs.snapshot import ForeignLoad
from gpufleet.scheduler.blocks import busy_blocks

Placements = dict[str, tuple[Placement, ...]]  # by job, in rank order
ABOVE_ANY_PRIORITY = 101


class Dealer:
    """The jobs that have no run, and the hosts that could queue them."""

    def __init__(
        self,
        jobs: Sequence[Job],
        state: Reconciliation,
        hosts: Sequence[Host],
        foreign_loads: Mapping[str, ForeignLoad],
        mounts: Iterable[Mount],
    ) -> None:
        """`foreign_loads` has what other stacks have ready in each host's queue, by its name.

        `mounts` are those of the standing runs and of the queued ones.
        """
        self._jobs, self._state, self._hosts = {job.name: job for job in jobs}, state, hosts
        self._foreign_loads = {host: load.size for host, load in foreign_loads.items()}
        self._foreign_jobs = {host: load.jobs for host, load in foreign_loads.items()}
        self._mounts = list(mounts)

    def hosts(self, priorities: Mapping[str, int] | None = None) -> tuple[Host, ...]:
        """Returns the hosts, with their free blocks kept for what is in their queues and for `priorities`."""
        kept, queued_on = defaultdict(int, priorities or {}), self._state.queued_on
        urgent = [job for job in self._state.waiting if job.priority and job.name in queued_on]
        for job, room in lasting_room(urgent, self._hosts).items() if urgent else ():
            if (host := queued_on[job]) in room:
                kept[host] = max(kept[host], self._jobs[job].priority)
        kept.update(dict.fromkeys(self._foreign_loads, ABOVE_ANY_PRIORITY))
        return tuple(
            replace(host, kept_for=kept[host.name], kept_by=self._foreign_jobs.get(host.name, ()))
            for host in self._hosts
        )

    def hosts_to_keep(self, placements: Placements) -> dict[str, int]:
        """Returns the priorities for which to keep hosts, if a placement would overtake a waiting job."""
        priorities = {job: self._jobs[job].priority for job in placements}
        lowest = min(priorities.values(), default=ABOVE_ANY_PRIORITY)
        higher = [job for job in self._state.waiting if job.priority > lowest and job.name not in placements]
        if not higher:
            return {}
        hosts = self._hosts_after(
            {job: ranks for job, ranks in placements.items() if priorities[job] > lowest}
        )
        loads = HostLoads(higher, hosts, self._mounts, self._foreign_loads)
        loads.spread([job for job in higher if job.nodes == 1], self._state.queued_on)
        kept = {host.name: host.kept_for for host in hosts}
        for job, host in loads.queued_on.items():
            if loads.is_sure(job, host):
                kept[host] = max(kept[host], self._jobs[job].priority)
        overtakes = any(priorities[job] < kept.get(p.node, 0) for job in placements for p in placements[job])
        return kept if overtakes else {}

    def deal(
        self,
        placements: Placements,
        mounts: Iterable[Mount],
        elsewhere: Collection[str],
        later: Collection[str],
    ) -> Placements:
        """Returns where each job is queued once the placements have started, with a share of its size.

        `mounts` are the placements'. Another Schedule serves the hosts `elsewhere`, and the jobs in `later`.
        """
        state = self._state
        jobs = [job for job in self._jobs.values() if job.name not in state.runs and job.nodes == 1]
        if all(job.name in placements and job.name not in state.queued for job in jobs):
            return {}
        mounts = list(mounts)
        fixed = {host.name for host in self._hosts if host.workload}  # their volumes never move
        mounts += [m for m in self._mounts if m.node in fixed or all(_can_coexist(m, new) for new in mounts)]
        loads = HostLoads(jobs, self._hosts_after(placements), mounts, self._foreign_loads, elsewhere)
        placed_on = {job: ranks[0].node for job, ranks in placements.items()}

        def is_left_alone(job: str, host: str) -> bool:
            """Returns whether a job stays in its queue: it has room there, or a later Schedule decides."""
            has_volumes = loads.volumes(self._jobs[job], host) is not None
            return has_volumes and (placed_on.get(job) == host or job in later)

        left_alone = {job: host for job, host in state.queued_on.items() if is_left_alone(job, host)}
        settled = {*placements, *later, *state.held_back}
        ready = [job for job in jobs if job.name not in settled]
        loads.spread(ready, state.queued_on)
        moves = any(placed_on.get(job, host) != host for job, host in state.queued_on.items())
        if moves or (placements and elsewhere):  # or else the first Schedule's hosts would have all the jobs
            loads.even_out(ready)

        def placement(job: str, host: str) -> Placement:
            share = loads.queued_share(job, host) or state.queued[job].ranks[0].share
            return Placement(host, share, loads.volumes(self._jobs[job], host) or ())

        queued_on = self._without_lower_volume_users(loads.queued_on, placements) | left_alone
        queued_on = self._with_held_back_jobs(queued_on, placements, loads)
        return {job: (placement(job, host),) for job, host in queued_on.items()}

    def _hosts_after(self, placements: Placements) -> list[Host]:
        """Returns the hosts with the placements on them, and kept for the jobs on several nodes that wait."""
        placed = defaultdict(list)
        for name, ranks in placements.items():
            for rank in ranks:
                placed[rank.node].append(UsedShare.of(self._jobs[name], rank.share))
        hosts = {host.name: replace(host, held=(*host.held, *placed[host.name])) for host in self._hosts}
        wide = [
            job
            for job in self._state.waiting
            if job.nodes > 1 and job.priority and job.name not in placements
        ]
        room = lasting_room(wide, hosts.values()) if wide else {}
        for job in sorted(wide, key=lambda job: -job.priority):
            for host in self._hosts_to_wait_for(job, [hosts[name] for name in room[job.name]]):
                hosts[host] = replace(hosts[host], kept_for=max(hosts[host].kept_for, job.priority))
        return list(hosts.values())

    def _hosts_to_wait_for(self, job: Job, fitting: Sequence[Host]) -> list[str]:
        """Returns hosts of one fleet for each of the job's ranks, or none if no fleet has enough.

        Idle hosts come first, and then those with nothing to take back, so that later plans choose the same.
        """
        queued_on = self._state.queued_on
        with_lower = {host for name, host in queued_on.items() if self._jobs[name].priority < job.priority}
        by_fleet = defaultdict(list)
        for host in fitting:
            if not host.closed:
                cost = bool(host.held), not host.kept_for, host.name in with_lower, len(busy_blocks(host))
                by_fleet[host.fleet].append((cost, host.name))
        choices = [sorted(hosts)[: job.nodes] for hosts in by_fleet.values() if len(hosts) >= job.nodes]
        return [name for _, name in min(choices, key=lambda choice: choice[::-1], default=[])]

    def _without_lower_volume_users(
        self, queued_on: dict[str, str], placements: Placements
    ) -> dict[str, str]:
        """Leaves out the jobs that would keep a volume from a higher one, which is in no queue."""
        wanted: dict[str, int] = {}
        for job in self._state.waiting:
            if job.name not in queued_on and job.name not in placements:
                wanted |= {name: max(job.priority, wanted.get(name, 0)) for name in _volume_names(job)}
        return {
            name: host
            for name, host in queued_on.items()
            if all(wanted.get(v, 0) <= self._jobs[name].priority for v in _volume_names(self._jobs[name]))
        }

    def _with_held_back_jobs(
        self, queued_on: dict[str, str], placements: Placements, loads: HostLoads
    ) -> dict[str, str]:
        """Adds the blocked jobs that can wait behind their predecessors, and those that lack their files."""
        state, members = self._state, members_in_order(list(self._jobs.values()))
        runs = state.current_runs

        def host_of(job: str) -> str | None:
            ranks = [each.node for each in placements.get(job) or (runs[job].ranks if job in runs else ())]
            return queued_on.get(job) or (ranks[0] if len(ranks) == 1 else None)

        for alike in members.values():
            held_back = [job for job in alike if job.name in state.held_back and job.nodes == 1]
            hosts = set(map(host_of, not_done(alike[0].after, members, runs))) if held_back else set()
            behind = next(iter(hosts)) if len(hosts) == 1 else None
            for job in held_back:
                is_skipped, host = (
                    state.held_back[job.name].status == "skipped",
                    state.queued_on.get(job.name),
                )
                # A skipped job stays, so that a failure makes no change, unless it would hold a volume.
                if (
                    host
                    and hosts <= {host}
                    and loads.may_stay(job, host)
                    and not (is_skipped and job.volumes)
                ):
                    queued_on[job.name] = host
                elif behind and not (is_skipped or job.files_error) and loads.may_take(job, behind):
                    queued_on[job.name] = behind
        return queued_on


def _volume_names(job: Job) -> set[str]:
    return {name for use in job.volumes for names in use.by_rank for name in names}


def _can_coexist(one: Mount, other: Mount) -> bool:
    return one.volume != other.volume or (one.read_only and other.read_only and one.node != other.node)
