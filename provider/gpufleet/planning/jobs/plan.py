"""Makes the job plan: which jobs start where, and what must be stopped and detached first.

`plan_jobs` takes these steps:

1. It enters the hosts' reports in the record (record.py), those of leaving nodes too.
2. It finds which runs stand, and which jobs wait to start or restart (reconcile.py).
3. It places the waiting jobs around the runs and mounts that stay (placement.py).
4. A run that would be stopped for a node that has not come stands after all, and step 3 is taken again.
5. It deals the jobs that are left to the hosts' queues (dealing.py), and withdraws the queued runs that don't
   stay where they are.
6. It stops each active task of the stack's that is not an active allocation of an unfinished, standing run.
7. It decides which volumes are released and mounted (volumes/attachments.py).
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import JobChange, JobInputs, JobPlan
from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk, Probes
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import Run, RunRecord
from gpufleet.model.tasks import HostTasks
from gpufleet.planning.jobs.dealing import Dealer
from gpufleet.planning.jobs.placement import new_runs, place_waiting_jobs, unschedulable_blocked_jobs
from gpufleet.planning.jobs.queued_runs import hosts_to_pause, ids_by_uid, staying_runs, with_files_kept
from gpufleet.planning.jobs.reconcile import Hosts, Reconciliation, reconcile, unreadable_files
from gpufleet.planning.jobs.record import record_reports, still_queued, tasks_of
from gpufleet.planning.jobs.runs import Runs, is_intact
from gpufleet.planning.jobs.snapshot import (
    foreign_loads,
    foreign_shares,
    hosts_of,
    mounts_of,
    multi_attach_volumes,
    pending_while_hosts_unknown,
)
from gpufleet.planning.nodes.routes import with_earlier_pin
from gpufleet.planning.nodes.status import apply_report
from gpufleet.planning.volumes.attachments import Mounts, MountState
from gpufleet.planning.volumes.zones import disk_locations


def nodes_of(inputs: JobInputs, previous: JobPlan) -> tuple[list[Node], list[Node]]:
    """Returns the current nodes, and those that are leaving or have left with a run or a mount.

    Machines keep the host keys that were pinned at their launch.
    """
    before = {node.uid: node for node in (*previous.departed, *previous.nodes)}

    def pinned(node: Node) -> Node:
        old = before.pop(node.uid, None)
        return replace(node, route=with_earlier_pin(node.route, old.route)) if old and node.machine else node

    current, leaving = list(map(pinned, inputs.nodes)), list(map(pinned, inputs.leaving))
    active = {a.place for run in previous.record.runs for a in run.ranks if a.active}
    in_use = {mount.place for mount in previous.mounts} | (active & {node.uid for node in previous.nodes})
    dropped = [node for node in before.values() if node.uid in in_use]
    unlisted = [node for node in dropped if node.backend in inputs.failed_backends]
    current += [replace(node, reachable=False) for node in unlisted]
    return current, [*leaving, *(node for node in dropped if node not in unlisted)]


def nodes_to_probe(inputs: JobInputs, previous: JobPlan) -> list[Node]:
    """Returns the nodes to ask for a report. What Offers could not reach a moment ago is not waited for."""
    current, departed = nodes_of(inputs, previous)
    return [node for node in (*current, *departed) if node.reachable and node.uid not in inputs.ended]


def plan_jobs(inputs: JobInputs, previous: JobPlan, probes: Probes, now: float) -> JobPlan:
    """Returns the job plan, given the probes of `nodes_to_probe`. The caller judges unschedulable jobs."""
    jobs, owner = inputs.jobs, inputs.owner
    current, departed = nodes_of(inputs, previous)
    nodes = [_apply_probe(node, probes, owner) for node in current]
    tasks = tasks_of([*nodes, *departed], probes)
    record = record_reports(previous.record, jobs, [*departed, *nodes], tasks, owner, now)
    # A leaving machine that gives no report may run its jobs until it is terminated.
    leaving = {node.uid for node in inputs.leaving if node.machine} - {*inputs.ended}
    silent = [node for node in departed if node.uid in leaving and node.uid not in tasks]
    hosts = Hosts([*nodes, *silent], tasks, inputs.failed_backends)
    state = reconcile(jobs, _with_files(record, inputs.files), hosts, inputs.fleet_envs, now, inputs.starting)
    faults = unreadable_files(jobs, state)

    foreign, loads = foreign_shares(nodes, probes, [owner]), foreign_loads(nodes, probes, owner)
    mount_state = MountState(previous.mounts, inputs.disks, nodes, departed, probes, owner, leaving)
    multi_attach = multi_attach_volumes(inputs.volumes, inputs.disks)
    later = {job.name for job in state.waiting if _planned_fleets(job, inputs) & {*inputs.later_fleets}}

    def kept(runs: Runs) -> Mounts:
        return mount_state.kept(mounts_of(runs, jobs, multi_attach), inputs.volumes, {n.uid for n in silent})

    while True:
        queue_mounts = kept(state.runs | state.queued).values()
        dealer = Dealer(jobs, state, hosts_of(nodes, state.runs, jobs, foreign), loads, queue_mounts)
        placements, unplaced = place_waiting_jobs(state, later, dealer, kept(state.runs).values(), inputs)
        if not _keep_running(state, unplaced, [*nodes, *(n for n in departed if n.machine)], tasks, inputs):
            break
    unplaced |= unschedulable_blocked_jobs(state, dealer, inputs)

    starting = {j: p for j, p in placements.items() if state.queued_on.get(j) != p[0].node}
    assigned = new_runs(starting, state.record, state.runs, nodes, foreign, inputs)
    new_mounts = mounts_of(assigned, jobs, multi_attach)
    others = {node.name for node in nodes if node.fleet in (*inputs.earlier_fleets, *inputs.later_fleets)}
    deals = dealer.deal(placements, new_mounts.values(), others, later)
    staying = staying_runs(deals, state.queued)
    dealt = new_runs(
        {j: deals[j] for j in deals if j not in staying}, state.record, {}, nodes, {}, inputs, queued=True
    )
    assigned = with_files_kept(assigned | dealt, state.queued, nodes, probes)
    listed = still_queued(record, tasks) | state.queued
    withdrawn = {j: run for j, run in listed.items() if j not in staying and j not in state.record.assigned}
    record = replace(
        state.record,
        assigned=state.record.assigned | staying | assigned,
        serial=record.serial + bool(assigned),
    )

    stops = _tasks_to_stop(state.runs | state.queued, tasks, owner)
    kept_mounts = {k: m for k, m in kept(staying | dealt).items() if k not in new_mounts} | kept(state.runs)
    mounts, releases = mount_state.changes(kept_mounts, new_mounts)
    by_uid = {node.uid: node for node in (*departed, *nodes)}
    node_by_volume = {mount.volume: by_uid[mount.place] for mount in mounts}
    dropped = {mount.volume for mount in releases} - {volume.name for volume in inputs.volumes}
    sent = set(inputs.starting)
    changes = _changes(jobs, state.record, assigned, withdrawn, stops, hosts)
    return JobPlan(
        made_at=now,
        jobs=tuple(job.name for job in jobs),
        record=record,
        restarts=state.restarts,
        unplaced=state.held_back | _explain_unplaced(inputs, pending_while_hosts_unknown(unplaced, nodes)),
        changes={job: change for job, change in changes if job not in sent or job in withdrawn},
        nodes=tuple(nodes),
        departed=tuple(departed),
        foreign=foreign,
        stops=stops,
        withdrawn=withdrawn,
        take_backs=ids_by_uid(run for job, run in withdrawn.items() if job in state.queued),
        paused=hosts_to_pause(assigned, stops, tasks),
        leftovers=_leftovers(jobs, record, tasks, owner),
        mounts=mounts,
        releases=releases,
        disks=disk_locations(
            inputs.volumes, inputs.disks, node_by_volume, inputs.spare_zones, previous.disks
        ),
        volumes=(*inputs.volumes, *(volume for volume in previous.volumes if volume.name in dropped)),
        notes=tuple(mount_state.notes(kept_mounts, mounts, releases)),
        faults=(*faults, *_lockouts(nodes, probes)),
    )


def _lockouts(nodes: Sequence[Node], probes: Probes) -> Iterator[str]:
    for node in nodes:
        if isinstance(probe := probes.get(node.uid), ProbeFailed) and probe.locked_out:
            yield f"{node.name}: {probe.reason}"


def _apply_probe(node: Node, probes: Probes, owner: str) -> Node:
    """Returns the node as its probe shows it. A new node that does not answer counts as unreachable."""
    probe = probes.get(node.uid)
    if isinstance(probe, ProbeOk):
        return apply_report(node, probe, owner=owner, version=probe.report.shim_version or "")
    if probe is None or node.stopped:
        return node
    status = "idle" if node.status == "provisioning" else node.status
    return replace(node, status=status, reachable=False, reason=probe.reason)


def _with_files(record: RunRecord, files: Mapping[str, str]) -> RunRecord:
    """Returns the record with today's files taken as those of each run that has no digest of its own."""
    started = {
        job: replace(run, files=run.files or files.get(base_name(job), ""))
        for job, run in record.started.items()
    }
    return replace(record, started=started)


def _planned_fleets(job: Job, inputs: JobInputs) -> set[str]:
    """Returns the fleet in which the capacity plan put the job, if it did."""
    return {placement.node.rpartition("-")[0] for placement in inputs.placements.get(job.name, ())}


def _keep_running(
    state: Reconciliation,
    unplaced: Collection[str],
    nodes: Sequence[Node],
    tasks: HostTasks,
    inputs: JobInputs,
) -> bool:
    """Lets the runs stand that would be stopped with nowhere to go, for a drain or a lack of nodes.

    Returns whether there were any. Only those on `nodes` can, since a host that was removed is forgotten.
    """
    fleets = {node.uid: node.fleet for node in nodes}
    short = {*inputs.short_fleets, *inputs.later_fleets}
    drained = {node.uid for node in nodes if node.drain}
    answering = Hosts(nodes, tasks)
    kept = {}
    for job in state.waiting:
        run = state.record.started.get(job.name)
        if job.name not in unplaced or not run or not is_intact(run):
            continue
        active = [(task_id, a.place) for task_id, a in zip(run.task_ids, run.ranks, strict=True) if a.active]
        running = all(answering.has(uid, task_id) for task_id, uid in active)
        uids = {uid for _, uid in active}
        if running and (short & (_planned_fleets(job, inputs) | {fleets[u] for u in uids}) or uids & drained):
            kept[job.name] = run
            state.restarts[job.name] = replace(state.restarts[job.name], lacks_node=True)
    state.runs |= kept
    state.waiting = [job for job in state.waiting if job.name not in kept]
    return bool(kept)


def _tasks_to_stop(standing: Runs, tasks: HostTasks, owner: str) -> dict[str, tuple[str, ...]]:
    """Returns the ids of the owner's active and queued tasks that none of these runs needs, by uid."""
    needed = {task_id for run in standing.values() if not run.outcome for task_id in run.task_ids}
    stops = {
        uid: tuple(
            task.id
            for task in listed
            if task.owner == owner and (task.active or task.state == "queued") and task.id not in needed
        )
        for uid, listed in tasks.items()
    }
    return {uid: ids for uid, ids in stops.items() if ids}


def _leftovers(
    jobs: Sequence[Job], record: RunRecord, tasks: HostTasks, owner: str
) -> dict[str, dict[str, str]]:
    """Returns the owner's tasks that are not of a declared job's last run, by uid."""
    needed = {i for job in jobs if (run := record.started.get(job.name)) for i in run.task_ids}
    leftovers = {
        uid: {
            task.id: task.job
            for task in listed
            if task.owner == owner and task.state != "queued" and task.id not in needed
        }
        for uid, listed in tasks.items()
    }
    return {uid: found for uid, found in leftovers.items() if found}


def _changes(
    jobs: Sequence[Job],
    record: RunRecord,
    assigned: Mapping[str, Run],
    withdrawn: Collection[str],
    stops: Mapping[str, Sequence[str]],
    hosts: Hosts,
) -> Iterator[tuple[str, JobChange]]:
    """Yields each job that the plan starts, stops, queues or forgets."""
    declared = {job.name for job in jobs}
    stopped = {task_id for ids in stops.values() for task_id in ids}
    for job in sorted({*assigned, *withdrawn, *record.started}):
        before = record.started.get(job)
        is_stopped = before and not before.outcome and not stopped.isdisjoint(before.task_ids)
        if job in assigned and not assigned[job].queued:
            yield job, "restart" if is_stopped else "start again" if before else "start"
        elif is_stopped:
            yield job, "stop and wait" if job in declared else "stop"
        elif job in assigned:
            yield job, "move" if job in withdrawn else "queue"
        elif before and job not in declared and not any(hosts.gave_no_report(a.place) for a in before.ranks):
            yield job, "forget"
        elif job in withdrawn:
            yield job, "dequeue"


def _explain_unplaced(inputs: JobInputs, unplaced: Mapping[str, Unplaced]) -> dict[str, Unplaced]:
    """Returns why each job has no placement, in the capacity plan's words where that plan has any.

    Only that plan counts what the stack may buy. A job that it placed, or that a fleet lacking nodes may yet
    take, is never unschedulable.
    """
    allowed = {job.name: job.fleets for job in inputs.jobs} if inputs.waits else {}

    def explain(job: str, why: Unplaced) -> Unplaced:
        if job in inputs.unplaced and not inputs.unplaced[job].blocked:
            return inputs.unplaced[job]
        if job in inputs.unplaced:  # its predecessors have ended since
            return replace(why, status="pending")
        if job in inputs.placements:
            now = f", and it fits none now: {why.reason}" if inputs.nodes else ""
            return Unplaced("pending", f"no node could be bought for it{now}", why.holders)
        if waits := [text for name, text in inputs.waits.items() if name in (allowed[job] or inputs.waits)]:
            return replace(why, status="pending", reason="; ".join([*waits, why.reason]))
        return replace(why, status="pending") if inputs.short_fleets or inputs.later_fleets else why

    return {job: explain(job, why) for job, why in unplaced.items()}
