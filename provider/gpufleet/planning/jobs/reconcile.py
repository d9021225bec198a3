"""Brings the remembered runs up to date with what hosts report, and says which jobs need a place."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Allocation, Run
from gpufleet.model.tasks import TaskReport

# The tasks of one run that were seen, by rank.
Seen = dict[int, tuple[Node, TaskReport]]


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


def labels(run: Run, rank: int) -> dict[str, str]:
    """What a task carries, so that its run can be rebuilt from the hosts alone."""
    return {
        "serial": str(run.serial),
        "rank": str(rank),
        "ranks": str(len(run.ranks)),
        "fingerprint": run.fingerprint,
        "fleet_env": run.ranks[rank].fleet_env,
        "volumes": json.dumps(run.ranks[rank].volumes),
    }


def volumes_of(task: TaskReport) -> tuple[str, ...]:
    return tuple(json.loads(task.labels["volumes"]))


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
    seen = seen_runs(nodes, probes, owner)
    by_place = {node.uid: node for node in nodes}
    by_name = {node.name: node for node in nodes}
    ledger = Reconciliation(
        highest_serial=max((serial for runs in seen.values() for serial in runs), default=0)
    )
    for job in jobs:
        run = _latest(job, remembered.get(job.name), seen.get(job.name, {}), by_name)
        if run is None:
            ledger.waiting.append(job)
            continue
        tasks = {} if run.forecast else seen.get(job.name, {}).get(run.serial, {})
        # Ranks fail when a peer's node is taken away. That is no fault of the job's, so look first.
        gone = [
            rank.node for rank in run.ranks if rank.active and not run.finished and rank.place not in by_place
        ]
        run = refreshed(run, job, tasks, now)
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


def seen_runs(nodes: Sequence[Node], probes: Probes, owner: str) -> dict[str, dict[int, Seen]]:
    """The owner's tasks by job and serial."""
    seen: dict[str, dict[int, Seen]] = defaultdict(lambda: defaultdict(dict))
    for node in nodes:
        report = report_of(node, probes)
        for task in report.tasks if report else ():
            if task.owner == owner:
                seen[task.job][int(task.labels["serial"])][int(task.labels["rank"])] = (node, task)
    return seen


def refreshed(run: Run, job: Job, tasks: Seen, now: float) -> Run:
    """The run as its tasks show it. A finished run keeps its outcome while its other ranks are stopped."""
    ranks = tuple(_rank(*tasks[number]) if number in tasks else rank for number, rank in enumerate(run.ranks))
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


def _rank(node: Node, task: TaskReport) -> Allocation:
    return Allocation(
        node=node.name,
        place=node.uid,
        share=task.share,
        volumes=volumes_of(task),
        address=node.internal_ip,
        fleet_env=task.labels["fleet_env"],
        state="running" if task.state == "starting" else task.state,
        reason=task.reason,
        exit_code=task.exit_code,
        ports=task.ports,
    )


def _latest(
    job: Job, remembered: Run | None, seen: Mapping[int, Seen], nodes: Mapping[str, Node]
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
        _rank(*tasks[n]) if n in tasks else expected[n] if expected else unseen for n in range(count)
    )
    failed_at = remembered.first_failed_at if remembered else None
    return Run(job.name, sample.labels["fingerprint"], ranks, serial, first_failed_at=failed_at)


def _supersedes(serial: int, tasks: Seen, remembered: Run, job: Job) -> bool:
    if serial != remembered.serial or not remembered.forecast:
        return serial > remembered.serial
    # The `up` that was to replace this run failed first, and the edit may have been undone since.
    return any(
        task.labels["fingerprint"] == job.fingerprint
        and (task.active or remembered.fingerprint != job.fingerprint)
        for _, task in tasks.values()
    )


def _restart_cause(
    job: Job,
    run: Run,
    tasks: Seen,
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
