"""Tells how far jobs have got between deploys."""

from collections.abc import Mapping, Sequence

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import JobPlan
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Problem
from gpufleet.model.runs import Run
from gpufleet.model.tasks import HostReport, TaskReport
from gpufleet.planning.jobs.predecessors import members_in_order
from gpufleet.planning.jobs.snapshot import hosts_of
from gpufleet.scheduler.solve import fitting_hosts


def run_seconds(run: Run, reports: Mapping[str, HostReport]) -> float | None:
    """Returns how long the run's latest attempt has taken, by its hosts' clocks. `reports` are by uid."""
    spans = []
    for rank in run.ranks:
        end = reports[rank.place].now if rank.state == "running" and rank.place in reports else rank.ended_at
        if rank.started_at and end:
            spans.append(max(0.0, end - rank.started_at))
    return max(spans, default=None)


def queue_places(plan: JobPlan, reports: Mapping[str, HostReport], owner: str) -> dict[str, int]:
    """Returns each queued job's place among the owner's on its host, from 1. Blocked ones come last."""
    places: dict[str, int] = {}
    for report in reports.values():
        queued = [task for task in report.tasks if task.state == "queued" and task.owner == owner]
        places |= {task.id: n for n, task in enumerate(sorted(queued, key=lambda task: task.blocked), 1)}
    skipped = {job for job, why in plan.unplaced.items() if why.status == "skipped"}
    ids = {job: run.task_id(0) for job, run in plan.queued.items() if job not in skipped}
    return {job: places[task_id] for job, task_id in ids.items() if task_id in places}


def jobs_needing_a_deploy(
    plan: JobPlan, jobs: Sequence[Job], reports: Mapping[str, HostReport], owner: str
) -> set[str]:
    """Returns the jobs for which waiting is no use: no queue will start them, or a predecessor is stuck so.

    A blocked job is not among them while its predecessors can still go on by themselves.
    """
    held_up = {
        task.id
        for report in reports.values()
        for task in report.tasks
        if task.owner == owner and task.state == "queued" and (task.blocked or _cannot_start(report, task))
    }
    moving = {job for job, run in plan.queued.items() if run.task_id(0) not in held_up}
    unread = {job for job, run in plan.runs.items() if any(a.state == "ended" for a in run.ranks)}
    queued, stuck, stuck_names = plan.queued, set[str](), set[str]()
    for name, members in members_in_order(jobs).items():
        for job in members:
            why = plan.unplaced.get(job.name)
            if why and why.blocked:
                is_stuck = why.status == "pending" and not stuck_names.isdisjoint(job.after)
            else:
                is_stuck = job.name not in moving and bool(
                    why or job.name in queued or job.name in plan.restarts or job.name in unread
                )
            if is_stuck:
                stuck.add(job.name)
                stuck_names.add(name)
    return stuck


def _cannot_start(report: HostReport, task: TaskReport) -> bool:
    """Returns whether the host is closed, or has too few GPUs left that work for a queued task."""
    health, gpus = report.health, report.facts.shape.gpus
    if report.drain or (health.level == "failure" and not health.failed_gpus):
        return True
    return bool(health.failed_gpus) and len(task.share.gpus) > len(gpus) - len(health.failed_gpus)


def jobs_with_room_elsewhere(plan: JobPlan, jobs: Sequence[Job], nodes: Sequence[Node]) -> set[str]:
    """Returns the queued jobs that fit now on a host whose own queue has nothing ready."""
    queued, blocked = plan.queued, {job for job, why in plan.unplaced.items() if why.blocked}
    waiting = [
        job for job in jobs if job.name not in blocked and (job.name in queued or job.name in plan.unplaced)
    ]
    # Hosts may be kept for a job on several nodes.
    least = max((job.priority for job in waiting if job.nodes > 1), default=0)
    ready = [job for job in waiting if job.name in queued and job.priority >= least and not job.volumes]
    has_queue = {queued[job.name].ranks[0].place for job in waiting if job.name in queued}
    hosts = hosts_of([node for node in nodes if node.uid not in has_queue], plan.runs, jobs, plan.foreign)
    problem = Problem(tuple(ready), tuple(host for host in hosts if not host.closed))
    return {job.name for alike, room in fitting_hosts(problem) if room for job in alike} if hosts else set()
