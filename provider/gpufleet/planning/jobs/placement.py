"""Places the waiting jobs on the nodes that the launches have left, and makes their runs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import JobInputs, Mount
from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Host, Placement, Problem, Unplaced, UsedShare
from gpufleet.model.runs import Allocation, Run, RunRecord
from gpufleet.planning.jobs.dealing import Dealer, Placements
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.planning.jobs.snapshot import mounts_of, multi_attach_volumes, volume_states
from gpufleet.planning.jobs.tasks import master_port, with_free_master_port
from gpufleet.scheduler.solve import solve, unschedulable_jobs


def place_waiting_jobs(
    state: Reconciliation,
    later: Collection[str],
    dealer: Dealer,
    mounts: Collection[Mount],
    inputs: JobInputs,
) -> tuple[Placements, dict[str, Unplaced]]:
    """Places the waiting jobs, but for those that a later Schedule serves."""
    jobs = [job for job in state.waiting if job.name not in later]
    hosts = dealer.hosts()
    names = {host.name for host in hosts}
    # Or a running job that is edited would lose its blocks to a queue of its equals.
    restarting = {
        job.name: [allocation.node for allocation in run.ranks]
        for job in (jobs if state.queued else ())
        if (run := state.record.started.get(job.name))
        if all(allocation.active and allocation.node in names for allocation in run.ranks)
    }
    placements, unplaced = _place(jobs, _open_hosts(hosts, inputs), mounts, inputs, restarting)
    if kept := dealer.hosts_to_keep(placements):
        placements, unplaced = _place(
            jobs, _open_hosts(dealer.hosts(kept), inputs), mounts, inputs, restarting
        )
    waiting = (job.name for job in state.waiting if job.name in later)
    return placements, unplaced | dict.fromkeys(
        waiting, Unplaced("pending", "its fleet is waiting for capacity")
    )


def _open_hosts(hosts: Sequence[Host], inputs: JobInputs) -> list[Host]:
    """Returns the hosts, closed where another Schedule of this operation sends them their tasks."""
    others = {*inputs.earlier_fleets, *inputs.later_fleets}
    return [replace(h, closed=h.closed or "full for now") if h.fleet in others else h for h in hosts]


def unschedulable_blocked_jobs(
    state: Reconciliation, dealer: Dealer, inputs: JobInputs
) -> dict[str, Unplaced]:
    """Returns the blocked jobs that nothing could ever run, by the capacity plan's word where it has one."""
    jobs = [job for job in inputs.jobs if job.name in state.held_back and job.name not in inputs.placements]
    verdicts = {job.name: inputs.unplaced.get(job.name) for job in jobs}
    if unjudged := [job for job in jobs if verdicts[job.name] is None]:
        verdicts |= unschedulable_jobs(Problem((), dealer.hosts()), unjudged)
    return {job: why for job, why in verdicts.items() if why and why.status == "unschedulable"}


def _place(
    jobs: Sequence[Job],
    hosts: Sequence[Host],
    mounts: Iterable[Mount],
    inputs: JobInputs,
    restarting: Mapping[str, Sequence[str]],
) -> tuple[Placements, dict[str, Unplaced]]:
    """Returns where the jobs go, and why the others don't.

    A job goes where the capacity plan put it, if those nodes have come and still have room. Only its share is
    chosen again, since a machine's topology is not known until it boots. The rest are solved for. Before
    any of them, each of `restarting` that the capacity plan did not place may have its own nodes back.
    """
    packing = _Packing(hosts, mounts, inputs)
    by_nodes: dict[tuple[str, ...], list[Job]] = defaultdict(list)
    for job in jobs:
        if job.name in restarting and job.name not in inputs.placements:
            packing.add([job], restarting[job.name], work=0)
        else:
            by_nodes[tuple(placement.node for placement in inputs.placements.get(job.name, ()))].append(job)
    for names, planned in by_nodes.items():
        if names and packing.hosts.keys() >= set(names):
            packing.add(planned, names, work=0)
    rest = [job for job in jobs if job.name not in packing.placements]
    return packing.placements, packing.add(rest, list(packing.hosts)) if rest else {}


class _Packing:
    """Hosts and volumes that fill up as jobs are placed on them."""

    def __init__(self, hosts: Sequence[Host], mounts: Iterable[Mount], inputs: JobInputs) -> None:
        self.hosts = {host.name: host for host in hosts}
        self.placements: Placements = {}
        self._mounts = list(mounts)
        # A writer whose mount doesn't stay is detached before anything is mounted.
        kept = {(mount.volume, mount.node) for mount in self._mounts}
        self._disks = {
            name: replace(disk, writers=tuple(node for node in disk.writers if (name, node) in kept))
            for name, disk in inputs.disks.items()
        }
        self._volumes = {volume.name: volume for volume in inputs.volumes}
        self._multi_attach = multi_attach_volumes(inputs.volumes, inputs.disks)

    def add(self, jobs: Sequence[Job], names: Sequence[str], **limits: int) -> dict[str, Unplaced]:
        """Places the jobs that fit on the named hosts, and returns why the others don't."""
        volumes = tuple(self._volumes.values()) if any(job.volumes for job in jobs) else ()
        states = volume_states(volumes, self._disks, self._mounts)
        solution = solve(
            Problem(tuple(jobs), tuple(self.hosts[name] for name in names), (), states), **limits
        )
        for job in jobs:
            if placements := solution.placements.get(job.name):
                self._hold(job, placements)
        return solution.unplaced

    def _hold(self, job: Job, placements: tuple[Placement, ...]) -> None:
        self.placements[job.name] = placements
        for placement in placements:
            host = self.hosts[placement.node]
            used = UsedShare.of(job, placement.share)
            self.hosts[host.name] = replace(host, held=(*host.held, used))
            for name in placement.volumes:
                self._volumes[name] = replace(self._volumes[name], zone=self._volumes[name].zone or host.zone)
        ranks = tuple(Allocation(p.node, p.node, p.share, p.volumes) for p in placements)
        self._mounts += mounts_of({job.name: Run(job.name, "", ranks)}, [job], self._multi_attach).values()


def new_runs(
    placements: Placements,
    record: RunRecord,
    standing: Mapping[str, Run],
    nodes: Iterable[Node],
    foreign: Mapping[str, Sequence[UsedShare]],
    inputs: JobInputs,
    queued: bool = False,
) -> dict[str, Run]:
    """Returns a run for each job that was placed, with the next serial and a port that is free.

    Runs that are `queued` get their shares and ports from their shims.
    """
    by_name = {node.name: node for node in nodes}
    ports: dict[str, set[int | None]] = defaultdict(set)  # by uid
    for uid, shares in foreign.items():
        ports[uid] = {used.master_port for used in shares}
    for run in standing.values():
        if not run.outcome and not run.queued:
            ports[run.ranks[0].place].add(master_port(run))
    runs = {}
    for job in inputs.jobs:
        if job.name not in placements:
            continue
        ranks = tuple(_allocation(p, by_name[p.node], inputs.fleet_envs) for p in placements[job.name])
        if queued:
            ranks = (replace(ranks[0], state="queued"),)
        before = record.started.get(job.name)
        run = Run(
            job.name,
            job.fingerprint,
            ranks,
            record.serial + 1,
            # An edit opens a new window for `retry`.
            first_failed_at=before.first_failed_at
            if before and before.fingerprint == job.fingerprint
            else None,
            key_digests=job.key_digests,
            files=inputs.files.get(base_name(job.name), ""),
        )
        if not run.queued:
            run = with_free_master_port(run, ports[ranks[0].place])
            ports[ranks[0].place].add(master_port(run))
        runs[job.name] = run
    return runs


def _allocation(placement: Placement, node: Node, fleet_envs: Mapping[str, str]) -> Allocation:
    env = fleet_envs.get(node.fleet, "")
    return Allocation(node.name, node.uid, placement.share, placement.volumes, node.internal_ip, env)
