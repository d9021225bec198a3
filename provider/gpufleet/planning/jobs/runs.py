"""Reads runs from the tasks that hosts report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Allocation, Run
from gpufleet.model.tasks import TaskReport
from gpufleet.planning.jobs.tasks import task_volumes

# The tasks of one run that were seen, by rank.
TasksByRank = dict[int, tuple[Node, TaskReport]]


def reported_tasks(nodes: Sequence[Node], probes: Probes, owner: str) -> dict[str, dict[int, TasksByRank]]:
    """The owner's tasks by job and serial."""
    seen: dict[str, dict[int, TasksByRank]] = defaultdict(lambda: defaultdict(dict))
    for node in nodes:
        report = report_of(node, probes)
        for task in report.tasks if report else ():
            if task.owner == owner:
                seen[task.job][int(task.labels["serial"])][int(task.labels["rank"])] = (node, task)
    return seen


def update_run(run: Run, job: Job, tasks: TasksByRank, now: float) -> Run:
    """The run as its tasks show it. A finished run keeps its outcome while its other ranks are stopped."""
    ranks = tuple(
        _allocation_of(*tasks[number]) if number in tasks else rank for number, rank in enumerate(run.ranks)
    )
    # An address stays as the task was told it.
    ranks = tuple(replace(new, address=old.address) for old, new in zip(run.ranks, ranks, strict=True))
    run = replace(run, ranks=ranks)
    # The shim itself may start a lone task again, after a reboot.
    if run.finished and not (len(ranks) == 1 and tasks):
        return run
    if all(rank.state == "done" for rank in ranks) or (
        job.stop_criteria == "master-done" and ranks[0].state == "done"
    ):
        return replace(run, status="done", reason="")
    broken = next((rank for rank in ranks if rank.state in ("failed", "lost", "stopped")), None)
    if broken:
        where = f"on {broken.node}: " if len(ranks) > 1 else ""
        reason = where + (broken.reason or broken.state)
        return replace(run, status="failed", reason=reason, first_failed_at=run.first_failed_at or now)
    if any(rank.state != "assigned" for rank in ranks):
        return replace(run, status="running", reason=next((r.reason for r in ranks if r.active), ""))
    return replace(run, status="assigned", reason="")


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


def latest_run(
    job: Job, remembered: Run | None, seen: Mapping[int, TasksByRank], nodes: Mapping[str, Node]
) -> Run | None:
    """The remembered run, unless the hosts show a later one."""
    if remembered and remembered.forecast:
        # Its nodes had no place yet when it was made.
        placed = [replace(r, place=nodes[r.node].uid) if r.node in nodes else r for r in remembered.ranks]
        remembered = replace(remembered, ranks=tuple(placed))
    serial = max(seen, default=0)
    if not seen or (remembered and not _supersedes(serial, seen[serial], remembered, job)):
        return remembered
    tasks = seen[serial]
    if all(task.state == "stopped" for _, task in tasks.values()) and not remembered:
        return None  # what an interrupted removal of this job left
    _, sample = next(iter(tasks.values()))
    count = int(sample.labels["ranks"])
    expected = remembered.ranks if remembered and len(remembered.ranks) == count else None
    unseen = Allocation(node="an unknown node", place="", share=sample.share)
    ranks = tuple(
        _allocation_of(*tasks[n]) if n in tasks else expected[n] if expected else unseen for n in range(count)
    )
    failed_at = remembered.first_failed_at if remembered else None
    return Run(job.name, sample.labels["fingerprint"], ranks, serial, first_failed_at=failed_at)


def _supersedes(serial: int, tasks: TasksByRank, remembered: Run, job: Job) -> bool:
    if serial != remembered.serial or not remembered.forecast:
        return serial > remembered.serial
    # The `up` that was to replace this run failed first, and the edit may have been undone since.
    return any(
        task.labels["fingerprint"] == job.fingerprint
        and (task.active or remembered.fingerprint != job.fingerprint)
        for _, task in tasks.values()
    )
