"""Brings the remembered runs up to date with what hosts report, and says which jobs need a place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Allocation, Run
from gpufleet.planning.jobs.runs import TasksByRank, latest_run, reported_tasks, update_run


@dataclass(frozen=True)
class Restart:
    ended: Run
    cause: str


@dataclass
class Reconciliation:
    runs: dict[str, Run] = field(default_factory=dict)  # those that stand, finished ones included
    waiting: list[Job] = field(default_factory=list)
    restarts: dict[str, Restart] = field(default_factory=dict)
    highest_serial: int = 0

    def active_ranks(self) -> Iterable[tuple[Run, int, Allocation]]:
        for run in self.runs.values():
            if not run.finished:
                yield from ((run, number, rank) for number, rank in enumerate(run.ranks) if rank.active)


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
    seen = reported_tasks(nodes, probes, owner)
    by_place = {node.uid: node for node in nodes}
    by_name = {node.name: node for node in nodes}
    ledger = Reconciliation(
        highest_serial=max((serial for runs in seen.values() for serial in runs), default=0)
    )
    for job in jobs:
        run = latest_run(job, remembered.get(job.name), seen.get(job.name, {}), by_name)
        if run is None:
            ledger.waiting.append(job)
            continue
        tasks = {} if run.forecast else seen.get(job.name, {}).get(run.serial, {})
        # Ranks fail when a peer's node is taken away. That is no fault of the job's, so look first.
        gone = [
            rank.node for rank in run.ranks if rank.active and not run.finished and rank.place not in by_place
        ]
        run = update_run(run, job, tasks, now)
        cause = _restart_cause(job, run, tasks, by_place, probes, fleet_envs, now)
        if gone and run.status != "done" and any(rank.place not in by_place for rank in run.ranks):
            cause = f"{gone[0]} is gone"
        silent = _silent_nodes(run, by_place, probes)
        if cause and silent:
            # Starting again now could run it twice.
            waits = f"{cause}, and it starts again once {', '.join(silent)} answers or is removed"
            ledger.runs[job.name] = replace(run, reason=waits)
        elif cause:
            ledger.waiting.append(job)
            ledger.restarts[job.name] = Restart(run, cause)
        elif silent and not run.finished:
            ledger.runs[job.name] = replace(run, reason=f"as last seen: {', '.join(silent)} does not answer")
        elif not run.finished and (stopped := [r.node for r in run.ranks if _is_stopped(r, by_place)]):
            ledger.runs[job.name] = replace(run, reason=f"as last seen: {', '.join(stopped)} is stopped")
        else:
            ledger.runs[job.name] = run
    return ledger


def _restart_cause(
    job: Job,
    run: Run,
    tasks: TasksByRank,
    nodes: Mapping[str, Node],
    probes: Probes,
    fleet_envs: Mapping[str, str],
    now: float,
) -> str | None:
    if run.fingerprint != job.fingerprint:
        return "what it runs has changed"
    for number, rank in enumerate(run.ranks):
        node = nodes.get(rank.place)
        if node and rank.fleet_env != fleet_envs.get(node.fleet, ""):
            return f"the env of fleet {node.fleet} has changed"
        if node and rank.active and not run.finished and number not in tasks and report_of(node, probes):
            return f"{rank.node} has no record of it"
    return f"it failed ({run.reason}), and has `retry`" if _retries(job, run, now) else None


def _retries(job: Job, run: Run, now: float) -> bool:
    """The shim retries a job on one host. Ranks on several must start together, which takes an `up`."""
    if run.status != "failed" or len(run.ranks) == 1 or job.retry is None:
        return False
    event = "interruption" if any(rank.state == "lost" for rank in run.ranks) else "error"
    return event in job.retry.events and now - (run.first_failed_at or now) <= job.retry.duration


def _is_stopped(rank: Allocation, nodes: Mapping[str, Node]) -> bool:
    return rank.place in nodes and nodes[rank.place].stopped


def _silent_nodes(run: Run, nodes: Mapping[str, Node], probes: Probes) -> list[str]:
    """Where the run may be going on unseen."""
    active = (nodes.get(rank.place) for rank in run.ranks if rank.active)
    return [
        node.name
        for node in active
        if node and node.reachable is False and not node.stopped and not report_of(node, probes)
    ]
