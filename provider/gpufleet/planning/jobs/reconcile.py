"""Decides which runs stand, and which jobs start or restart.

A run is *done* if it succeeded, and *finished* if it is done or has failed. It *stands* unless it restarts.
An allocation is *active* until its task ends. A job starts if it has no run.
It restarts for the first of these causes that applies:

1. The node of one of its active allocations has left the stack, and the run had not finished before and
   is not done now.
2. The job was edited. convert/fingerprints.py defines what counts as an edit.
3. A fleet that it runs on has changed a variable in its `env`, other than one that refers to a secret or
   to the deployer's environment.
4. A node answers, and has no record of an allocation that should be active there.
5. It is a multi-node job that failed, its `retry` names the event, and the retry duration has not passed
   since the first failure. A job on one node is retried there, with no `up`, by shim/supervisor.py.

Causes 2 and 3 restart a finished job too, and 3 and 4 are checked together, rank by rank. Nothing else
restarts a job: not new contents of its files, a rotated secret, a higher priority, a failed health check, or
a node that is unreachable or stopped.

A restart waits while the node of an active allocation is unreachable, since the job could then run twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Run
from gpufleet.planning.jobs.runs import TasksByRank, latest_run, reported_tasks, update_run


@dataclass(frozen=True)
class Restart:
    """The run that a restart ends, and why it does."""

    ended: Run
    cause: str


@dataclass
class Reconciliation:
    """The desired jobs, each of which either has a run that stands or waits to be placed."""

    runs: dict[str, Run] = field(default_factory=dict)  # finished ones included
    waiting: list[Job] = field(default_factory=list)
    restarts: dict[str, Restart] = field(default_factory=dict)  # for the waiting jobs that had a run
    highest_serial: int = 0  # among the owner's tasks that hosts report


def reconcile(
    jobs: Sequence[Job],
    remembered: Mapping[str, Run],
    nodes: Sequence[Node],
    probes: Probes,
    *,
    owner: str,
    fleet_envs: Mapping[str, str],
    now: float,
) -> Reconciliation:
    """Compares the jobs with their remembered runs, and with what `nodes` report. Other nodes have left."""
    reported = reported_tasks(nodes, probes, owner)
    by_uid = {node.uid: node for node in nodes}
    by_name = {node.name: node for node in nodes}
    serials = (serial for by_serial in reported.values() for serial in by_serial)
    result = Reconciliation(highest_serial=max(serials, default=0))
    for job in jobs:
        by_serial = reported.get(job.name, {})
        before = latest_run(job, remembered.get(job.name), by_serial, by_name)
        if before is None:
            result.waiting.append(job)
            continue
        tasks = {} if before.forecast else by_serial.get(before.serial, {})
        run = update_run(before, job, tasks, now)
        cause = (
            _lost_node_cause(before, run, by_uid)
            or _edit_cause(job, run)
            or _allocation_cause(run, tasks, by_uid, probes, fleet_envs)
            or _retry_cause(job, run, now)
        )
        unreachable = _unreachable_nodes(run, by_uid, probes)
        if cause and not unreachable:
            result.waiting.append(job)
            result.restarts[job.name] = Restart(run, cause)
        else:
            result.runs[job.name] = replace(run, reason=_standing_reason(run, cause, unreachable, by_uid))
    return result


def _lost_node_cause(before: Run, run: Run, by_uid: Mapping[str, Node]) -> str | None:
    """Returns cause 1 if it applies. `before` is the run as it was before its tasks were read.

    Allocations fail when a peer's node is taken away, and that must not count as the job's own failure.
    """
    if before.finished or run.status == "done" or all(a.place in by_uid for a in run.ranks):
        return None
    return next((f"{a.node} is gone" for a in before.ranks if a.active and a.place not in by_uid), None)


def _edit_cause(job: Job, run: Run) -> str | None:
    """Returns cause 2 if it applies."""
    return "what it runs has changed" if run.fingerprint != job.fingerprint else None


def _allocation_cause(
    run: Run, tasks: TasksByRank, by_uid: Mapping[str, Node], probes: Probes, fleet_envs: Mapping[str, str]
) -> str | None:
    """Returns cause 3 or 4, for the first allocation to which one applies."""
    for rank, allocation in enumerate(run.ranks):
        node = by_uid.get(allocation.place)
        if node is None:
            continue
        if allocation.fleet_env != fleet_envs.get(node.fleet, ""):
            return f"the env of fleet {node.fleet} has changed"
        if allocation.active and not run.finished and rank not in tasks and report_of(node, probes):
            return f"{allocation.node} has no record of it"
    return None


def _retry_cause(job: Job, run: Run, now: float) -> str | None:
    """Returns cause 5 if it applies. Ranks on several nodes must start together, which takes an `up`."""
    if run.status != "failed" or len(run.ranks) == 1 or job.retry is None:
        return None
    event = "interruption" if any(allocation.state == "lost" for allocation in run.ranks) else "error"
    if event in job.retry.events and now - (run.first_failed_at or now) <= job.retry.duration:
        return f"it failed ({run.reason}), and has `retry`"
    return None


def _unreachable_nodes(run: Run, by_uid: Mapping[str, Node], probes: Probes) -> list[str]:
    """Returns the names of the nodes where the run may be going on unseen."""
    active = (by_uid.get(allocation.place) for allocation in run.ranks if allocation.active)
    return [
        node.name
        for node in active
        if node and node.reachable is False and not node.stopped and not report_of(node, probes)
    ]


def _standing_reason(
    run: Run, cause: str | None, unreachable: Sequence[str], by_uid: Mapping[str, Node]
) -> str:
    """Returns the reason to show for a run that stands: why its restart waits, or why its status is old."""
    if cause:
        return f"{cause}, and it starts again once {', '.join(unreachable)} answers or is removed"
    if run.finished:
        return run.reason
    if unreachable:
        return f"as last seen: {', '.join(unreachable)} does not answer"
    stopped = [a.node for a in run.ranks if a.place in by_uid and by_uid[a.place].stopped]
    return f"as last seen: {', '.join(stopped)} is stopped" if stopped else run.reason
