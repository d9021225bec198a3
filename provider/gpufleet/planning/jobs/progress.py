"""Follows a job plan as it is carried out, and decides which tasks are removed and which runs forgotten.

The last run of a job keeps its log and files until a newer one has really started.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import STARTS, JobChange, JobPlan, Mount
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import Run
from gpufleet.model.tasks import HostTasks
from gpufleet.planning.jobs.record import record_reports
from gpufleet.planning.jobs.snapshot import layout_of
from gpufleet.shim import vacancy
from gpufleet.shim.rules import Json, conflict

_ONCE_STARTED: dict[JobChange, JobChange] = {"queue": "start", "move": "start", "stop and wait": "restart"}


@dataclass(frozen=True)
class Removals:
    """The tasks to delete from one host."""

    ids: tuple[str, ...] = ()
    after_start: dict[str, str] = field(default_factory=dict)  # those that go once this other one has started
    due: bool = False  # otherwise they wait until the host is called for something else


def starting_runs(plan: JobPlan) -> dict[str, Run]:
    """Returns the runs that this plan assigned, and that no host has reported yet."""
    return {job: run for job, run in plan.record.assigned.items() if plan.changes.get(job) in STARTS}


def new_runs_of(plan: JobPlan) -> dict[str, Run]:
    """Returns the runs that this plan has assigned to start now, or to wait in a queue."""
    assigned = plan.record.assigned.items()
    return {job: run for job, run in assigned if job in plan.changes and run != plan.withdrawn.get(job)}


def mounts_still_needed(plan: JobPlan, tasks: HostTasks, owner: str) -> list[Mount]:
    """Returns the releases that must not be made, since a job that was to be taken back may use the mount."""
    active = {(uid, task.id) for uid in tasks for task in tasks[uid] if task.owner == owner and task.active}
    taken_back = {task_id for ids in plan.take_backs.values() for task_id in ids}
    in_use = {
        (volume, rank.place)
        for run in plan.withdrawn.values()
        if (rank := run.ranks[0]).volumes and run.task_id(0) in taken_back
        if rank.place not in tasks or (rank.place, run.task_id(0)) in active
        for volume in rank.volumes
    }
    return [mount for mount in plan.releases if (mount.volume, mount.place) in in_use]


def after_withdrawals(plan: JobPlan, jobs: Sequence[Job], tasks: HostTasks, owner: str) -> JobPlan:
    """Returns the plan with what the hosts that it interrupted have reported since.

    A job gets its new run only once its host has confirmed that the queued one never started or is stopped.
    """
    listed = {(uid, task.id): task for uid in tasks for task in tasks[uid] if task.owner == owner}
    fingerprints = {job.name: job.fingerprint for job in jobs}
    restored, started, unplaced = {}, {}, dict(plan.unplaced)
    for job, run in plan.withdrawn.items():
        task = listed.get((run.ranks[0].place, run.task_id(0)))
        counts = task and task.stopped_by != "deploy" and run.fingerprint == fingerprints.get(job)
        if run.ranks[0].place not in tasks:
            restored[job] = run
        elif counts and not run.rerun:
            restored[job] = run
            unplaced.pop(job, None)
        elif task:
            started[job] = run
            if job in fingerprints and job not in plan.record.assigned:
                unplaced.setdefault(job, Unplaced("pending", "another run started as it left its queue"))
    record = replace(
        plan.record, started=plan.record.started | started, assigned=plan.record.assigned | restored
    )
    changes = {job: change for job, change in plan.changes.items() if job not in restored}
    plan = with_reports(replace(plan, record=record, unplaced=unplaced, changes=changes), jobs, tasks, owner)
    kept = mounts_still_needed(plan, tasks, owner)
    plan = without_volumes(plan, {mount.volume for mount in kept})
    plan = replace(plan, mounts=(*plan.mounts, *(replace(mount, ready=True) for mount in kept)))
    return _without_overtaken(plan, tasks)


def _without_overtaken(plan: JobPlan, tasks: HostTasks) -> JobPlan:
    """Returns the plan without the starts whose shares a queue took before it was paused.

    Such a job joins that queue, unless it has several nodes.
    """
    held = {
        uid: [vars(task.share) for task in tasks[uid] if task.active] for uid in plan.paused if uid in tasks
    }
    nodes = {node.uid: node for node in plan.nodes}
    overtaken = {}
    for job, run in starting_runs(plan).items():
        ranks = [(a.place, vars(a.share)) for a in run.ranks if a.place in held]
        if all(_has_room(nodes[uid], share, held[uid]) for uid, share in ranks):
            for uid, share in ranks:
                held[uid].append(share)
        else:
            overtaken[job] = run
    plan = without_starts(plan, dict.fromkeys(overtaken, "a queued job took its room"))
    queued = {
        job: replace(run, ranks=(replace(run.ranks[0], state="queued"),), master_port=None)
        for job, run in overtaken.items()
        if len(run.ranks) == 1
    }
    record = replace(plan.record, assigned=plan.record.assigned | queued)
    return replace(plan, record=record, changes=plan.changes | dict.fromkeys(queued, "queue"))


def _has_room(node: Node, share: Json, held: Sequence[Json]) -> bool:
    overlaps = any(conflict(share, other) for other in held)
    return not overlaps and vacancy.is_enough(layout_of(node).as_json(), share, held)


def with_reports(plan: JobPlan, jobs: Sequence[Job], tasks: HostTasks, owner: str) -> JobPlan:
    """Returns the plan with what its hosts have reported since it was made.

    A job that turns out to have finished before it could be stopped does not start again.
    """
    record = record_reports(plan.record, jobs, (*plan.departed, *plan.nodes), tasks, owner, plan.made_at)
    finished = {
        job.name
        for job in jobs
        if plan.changes.get(job.name) in ("restart", "stop and wait")
        and (run := record.started[job.name]).serial == plan.record.started[job.name].serial
        and (job.name in record.assigned or job.name in plan.unplaced)
        and (run.outcome == "done" or (run.outcome and len(run.ranks) == 1))
        and run.fingerprint == job.fingerprint
        and not run.rerun
    }
    running = {job for job in plan.queued if job not in record.assigned}
    settled = finished | (running - plan.changes.keys())
    return replace(
        plan,
        record=replace(record, assigned={j: run for j, run in record.assigned.items() if j not in finished}),
        restarts={job: why for job, why in plan.restarts.items() if job not in settled},
        unplaced={
            job: why for job, why in plan.unplaced.items() if job not in finished and job not in running
        },
        changes={
            job: _ONCE_STARTED.get(change, change) if job in running else change
            for job, change in plan.changes.items()
            if job not in finished
        },
    )


def without_starts(plan: JobPlan, reasons: Mapping[str, str]) -> JobPlan:
    """Returns the plan with these jobs pending. None of their new tasks may have been sent."""
    reasons = {job: reasons[job] for job in new_runs_of(plan) if job in reasons}
    assigned = {job: run for job, run in plan.record.assigned.items() if job not in reasons}
    return replace(
        plan,
        record=replace(plan.record, assigned=assigned),
        unplaced=plan.unplaced | {job: Unplaced("pending", reason) for job, reason in reasons.items()},
        changes={job: change for job, change in plan.changes.items() if job not in reasons},
    )


def after_failed_stops(plan: JobPlan, uids: Sequence[str]) -> JobPlan:
    """Returns the plan without the starts that had to wait for tasks on these nodes to stop."""
    names = {node.uid: node.name for node in (*plan.departed, *plan.nodes)}
    reasons = {}
    for job, run in new_runs_of(plan).items():
        old = plan.record.started.get(job)
        places = [a.place for a in (*run.ranks, *(a for a in (old.ranks if old else ()) if a.active))]
        if stuck := next((uid for uid in places if uid in uids), None):
            reasons[job] = f"what runs on {names[stuck]} could not be stopped"
    return without_starts(plan, reasons)


def without_volumes(plan: JobPlan, volumes: Collection[str]) -> JobPlan:
    """Returns the plan without the new mounts of these volumes, and the starts that need one of them."""
    lacking = {(m.volume, m.place) for m in plan.mounts if m.volume in volumes and not m.ready}
    mounts = tuple(mount for mount in plan.mounts if (mount.volume, mount.place) not in lacking)
    return after_failed_mounts(replace(plan, mounts=mounts), lacking)


def after_failed_mounts(plan: JobPlan, lacking: set[tuple[str, str]]) -> JobPlan:
    """Returns the plan without the starts that need one of these mounts, which are by volume and uid."""
    reasons = {
        job: f"volume {volume} could not be mounted on {allocation.node}"
        for job, run in new_runs_of(plan).items()
        for allocation in run.ranks
        for volume in allocation.volumes
        if (volume, allocation.place) in lacking
    }
    mounts = tuple(replace(m, failed=True) if (m.volume, m.place) in lacking else m for m in plan.mounts)
    return replace(without_starts(plan, reasons), mounts=mounts)


def removals(made: JobPlan, now: JobPlan, uid: str) -> Removals:
    """Returns the tasks to delete from a node, given the plan as it was made and as it is now."""
    leftovers = made.leftovers.get(uid, {})
    superseded, after_start = [], {}
    for job, new in new_runs_of(made).items():
        old = made.record.started.get(job)
        successor = next((i for i, a in zip(new.task_ids, new.ranks, strict=True) if a.place == uid), None)
        for task_id, allocation in zip(old.task_ids, old.ranks, strict=True) if old else ():
            if allocation.place == uid and now.record.started[job].serial == new.serial:
                superseded.append(task_id)
            elif allocation.place == uid and successor:
                after_start[task_id] = successor
    dropped = not set(leftovers.values()) <= set(made.jobs)
    return Removals((*leftovers, *superseded), after_start, due=dropped or bool(superseded))


def removals_from_empty_nodes(plan: JobPlan) -> dict[str, list[str]]:
    """Returns the ids of removed jobs' tasks on the nodes where no run stays, by uid.

    Such a node may have no Tasks resource to delete, if the `up` that sent them was killed.
    """
    empty = {node.uid for node in plan.nodes} - nodes_in_use(plan)
    declared = set(plan.jobs)
    removed = {uid: list(jobs) for uid, jobs in plan.leftovers.items() if {*jobs.values()} - declared}
    return {uid: ids for uid, ids in removed.items() if uid in empty}


def nodes_in_use(plan: JobPlan) -> set[str]:
    """Returns the uids of the nodes that have a task which stays."""
    return {allocation.place for run in without_removed_jobs(plan).record.runs for allocation in run.ranks}


def without_removed_jobs(plan: JobPlan) -> JobPlan:
    """Returns the plan without the runs of removed jobs, but for those on a node that gave no report."""
    declared, silent = set(plan.jobs), {node.uid for node in plan.nodes if node.reachable is False}

    def kept(runs: Mapping[str, Run]) -> dict[str, Run]:
        return {j: r for j, r in runs.items() if j in declared or any(a.place in silent for a in r.ranks)}

    record = replace(plan.record, started=kept(plan.record.started), assigned=kept(plan.record.assigned))
    return replace(plan, record=record)
