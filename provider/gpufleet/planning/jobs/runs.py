"""Reads runs from the tasks that hosts report, and finds the nodes that runs hold.

A run's status follows from its allocations, by the first of these that applies:

- done: all are done, or the first is and `stop_criteria` is master-done.
- failed: one has failed, was lost or was stopped.
- running: one has started.
- assigned: none has been seen yet.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Allocation, Run
from gpufleet.model.tasks import TaskReport
from gpufleet.planning.jobs.tasks import task_volumes

TasksByRank = dict[int, tuple[Node, TaskReport]]  # the reported tasks of one run, each with its node


def unfinished_allocations(runs: Iterable[Run]) -> Iterator[tuple[Run, Allocation]]:
    """Yields every allocation of the unfinished runs. One that has ended holds its node until its run has."""
    return ((run, allocation) for run in runs if not run.finished for allocation in run.ranks)


def active_allocations(runs: Iterable[Run]) -> Iterator[tuple[Run, Allocation]]:
    """Yields the allocations of unfinished runs that have not ended, and so hold a share and volumes."""
    return ((run, allocation) for run, allocation in unfinished_allocations(runs) if allocation.active)


def jobs_by_uid(runs: Iterable[Run]) -> dict[str, list[str]]:
    """Returns the names of the unfinished jobs that hold each node."""
    jobs: dict[str, list[str]] = {}
    for run, allocation in unfinished_allocations(runs):
        jobs.setdefault(allocation.place, []).append(run.job)
    return jobs


def reported_tasks(nodes: Sequence[Node], probes: Probes, owner: str) -> dict[str, dict[int, TasksByRank]]:
    """Returns the owner's tasks that the nodes report, by job and serial."""
    tasks: dict[str, dict[int, TasksByRank]] = defaultdict(lambda: defaultdict(dict))
    for node in nodes:
        report = report_of(node, probes)
        for task in report.tasks if report else ():
            if task.owner == owner:
                tasks[task.job][int(task.labels["serial"])][int(task.labels["rank"])] = (node, task)
    return tasks


def latest_run(
    job: Job, remembered: Run | None, by_serial: Mapping[int, TasksByRank], nodes_by_name: Mapping[str, Node]
) -> Run | None:
    """Returns the job's remembered run, or a later one that hosts report, or None if it has neither."""
    if remembered and remembered.forecast:
        # It was made before its nodes were bought, when they had no lasting uid.
        allocations = (
            replace(a, place=nodes_by_name[a.node].uid) if a.node in nodes_by_name else a
            for a in remembered.ranks
        )
        remembered = replace(remembered, ranks=tuple(allocations))
    if not by_serial:
        return remembered
    serial = max(by_serial)
    tasks = by_serial[serial]
    if remembered and not _supersedes(serial, tasks, remembered, job):
        return remembered
    if not remembered and all(task.state == "stopped" for _, task in tasks.values()):
        return None  # what an interrupted removal of this job left
    return _rebuild_run(job, serial, tasks, remembered)


def update_run(run: Run, job: Job, tasks: TasksByRank, now: float) -> Run:
    """Returns the run with the allocations and the status that its tasks show.

    A finished run keeps its outcome while its other allocations are stopped.
    """
    allocations = tuple(
        # An address stays as the task was told it.
        replace(_allocation_of(*tasks[rank]), address=old.address) if rank in tasks else old
        for rank, old in enumerate(run.ranks)
    )
    run = replace(run, ranks=allocations)
    # The shim itself may start a lone task again, after a reboot.
    if run.finished and not (len(allocations) == 1 and tasks):
        return run
    if all(a.state == "done" for a in allocations) or (
        job.stop_criteria == "master-done" and allocations[0].state == "done"
    ):
        return replace(run, status="done", reason="")
    if failed := next((a for a in allocations if a.state in ("failed", "lost", "stopped")), None):
        where = f"on {failed.node}: " if len(allocations) > 1 else ""
        reason = where + (failed.reason or failed.state)
        return replace(run, status="failed", reason=reason, first_failed_at=run.first_failed_at or now)
    if any(a.state != "assigned" for a in allocations):
        return replace(run, status="running", reason=next((a.reason for a in allocations if a.active), ""))
    return replace(run, status="assigned", reason="")


def _supersedes(serial: int, tasks: TasksByRank, remembered: Run, job: Job) -> bool:
    """Returns whether the reported run with this serial counts in place of the remembered one."""
    if serial != remembered.serial or not remembered.forecast:
        return serial > remembered.serial
    # The `up` that was to replace this run failed first, and the edit may have been undone since.
    return any(
        task.labels["fingerprint"] == job.fingerprint
        and (task.active or remembered.fingerprint != job.fingerprint)
        for _, task in tasks.values()
    )


def _rebuild_run(job: Job, serial: int, tasks: TasksByRank, remembered: Run | None) -> Run:
    """Returns a run made from its tasks' labels. A rank that no host reports is taken from `remembered`."""
    _, sample = next(iter(tasks.values()))
    count = int(sample.labels["ranks"])
    if remembered and len(remembered.ranks) == count:
        expected = remembered.ranks
    else:
        expected = (Allocation(node="an unknown node", place="", share=sample.share),) * count
    allocations = tuple(
        _allocation_of(*tasks[rank]) if rank in tasks else expected[rank] for rank in range(count)
    )
    failed_at = remembered.first_failed_at if remembered else None
    return Run(job.name, sample.labels["fingerprint"], allocations, serial, first_failed_at=failed_at)


def _allocation_of(node: Node, task: TaskReport) -> Allocation:
    return Allocation(
        node=node.name,
        place=node.uid,
        share=task.share,
        volumes=task_volumes(task),
        address=node.internal_ip,
        fleet_env=task.labels["fleet_env"],
        state="running" if task.state == "starting" else task.state,
        reason=task.reason,
        exit_code=task.exit_code,
        ports=task.ports,
    )
