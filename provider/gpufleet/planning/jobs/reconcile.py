"""Decides which runs stand, and which jobs start or restart. record.py says when a run has an outcome.

A job starts if it has no run. It restarts for the first of these causes that applies:

1. `node-gone`: the run has no outcome, and the node of one of its active allocations has left the stack.
2. `edited`: the run has another fingerprint than the job. convert/fingerprints.py defines what is in one.
3. `stopped`: the run has no outcome, and a deploy stopped it.
4. `fleet-env`: the run has no outcome, and a fleet that it is on has changed a variable in its `env`, other
   than one that refers to a secret or to the deployer's environment.
5. `no-record`: the run has no outcome, and a node answers without a task that should be active there.
6. `retry`: it is a multi-node job that failed, and the shim's rule for `retry` says so. A job on one node is
   retried there by the same rule, with no `up`.
7. `always`: it has `restart: always`, and the run has ended in any other way than by `gpufleet stop`.
8. `rerun`: `gpufleet run` has asked for it.

Nothing else restarts a job: not new contents of its files, a rotated secret, a higher priority, a failed
health check, or a node that is silent, stopped or off. A restart waits while the node of an active
allocation is silent, since the job could then run twice. A node whose runs the archive may have counts as
silent for as long as that can't be read, even if the node is gone.

An assigned run counts only while it may have started, which is while one of its nodes gives no report.
Otherwise the job is judged by its last started run, as if the assignment had never been made. So a job
in a queue still waits, and keeps its place there only while none of those causes applies to its queued run.

A job that would start is blocked until its predecessors are done, and is skipped while one has failed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpufleet.errors import GpufleetError
from gpufleet.model.desired import Job
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import Restart, Run, RunRecord
from gpufleet.model.tasks import HostTasks
from gpufleet.planning.jobs.predecessors import blocked_jobs
from gpufleet.shim.rules import should_retry


@dataclass
class Reconciliation:
    """The desired jobs, each of which has a run that stands, waits to be placed, or is held back."""

    record: RunRecord  # without the assigned runs that never started
    runs: dict[str, Run] = field(default_factory=dict)  # those that stand, finished ones included
    waiting: list[Job] = field(default_factory=list)
    restarts: dict[str, Restart] = field(default_factory=dict)
    held_back: dict[str, Unplaced] = field(default_factory=dict)  # by their predecessors or their files
    queued: dict[str, Run] = field(default_factory=dict)  # of jobs that wait or are held back

    @cached_property
    def queued_on(self) -> dict[str, str]:
        """The name of each queued job's node."""
        return {job: run.ranks[0].node for job, run in self.queued.items()}

    @property
    def current_runs(self) -> dict[str, Run]:
        """Returns the runs that stand, without those that do so only until they can be replaced."""
        return {job: run for job, run in self.runs.items() if job not in self.restarts}


class Hosts:
    """The nodes that runs may be on, and what they report. Any other node is gone.

    The machines of `failed_backends` could not be listed, so none of those is known to be gone.
    """

    def __init__(
        self, nodes: Iterable[Node], tasks: HostTasks, failed_backends: Collection[str] = ()
    ) -> None:
        self.nodes = {node.uid: node for node in nodes}
        self.unread = {uid for uid, node in self.nodes.items() if node.unread}
        self._ids = {uid: {task.id for task in tasks[uid]} for uid in tasks.keys() & self.nodes.keys()}
        self._prefixes = tuple(f"{backend}:" for backend in failed_backends)
        self._in_doubt: Collection[str] = ()

    def with_doubts(self, uids: Collection[str]) -> "Hosts":
        """Returns the hosts with these silent, unless they have answered."""
        hosts = copy(self)
        hosts._in_doubt = set(uids)
        return hosts

    def is_gone(self, uid: str) -> bool:
        return uid not in self.nodes and uid not in self._in_doubt and not uid.startswith(self._prefixes)

    def gave_no_report(self, uid: str) -> bool:
        return uid not in self._ids and not self.is_gone(uid)

    def is_silent(self, uid: str) -> bool:
        """Returns whether tasks may be running there unseen. On a stopped machine none can."""
        is_stopped = uid in self.nodes and self.nodes[uid].stopped
        return self.gave_no_report(uid) and (uid in self._in_doubt or not is_stopped)

    def has(self, uid: str, task_id: str) -> bool:
        return task_id in self._ids.get(uid, ())

    def lacks(self, uid: str, task_id: str) -> bool:
        return uid in self._ids and task_id not in self._ids[uid]


def reconcile(
    jobs: Sequence[Job],
    record: RunRecord,
    hosts: Hosts,
    fleet_envs: Mapping[str, str],
    now: float,
    sent: Collection[str] = (),
) -> Reconciliation:
    """Compares the jobs with a record that has the hosts' latest reports in it.

    The jobs in `sent` got their runs in this operation. Their hosts count as having those, though a preview
    sends none.
    """
    sent, hosts = set(sent), hosts.with_doubts(record.in_doubt)
    in_doubt = {
        job: run
        for job, run in record.assigned.items()
        if (job in sent and not run.queued) or any(hosts.gave_no_report(a.place) for a in run.ranks)
    }
    result = Reconciliation(replace(record, assigned=in_doubt))
    for job in jobs:
        run, assigned = result.record.latest(job.name), record.assigned.get(job.name)
        run = run and run.ended_on(hosts.unread)
        is_new = job.name in sent and not (assigned and job.name not in in_doubt)
        restart = _restart_of(job, run, hosts, fleet_envs, now) if run and not is_new else None
        if run and restart:
            # A stopped machine runs nothing, but its queue goes on once somebody starts it.
            is_silent = hosts.gave_no_report if run.queued else hosts.is_silent
            silent = tuple(a.node for a in run.ranks if a.active and is_silent(a.place))
            restart = result.restarts[job.name] = replace(restart, silent_nodes=silent)
        if run and (not restart or restart.silent_nodes):
            result.runs[job.name] = run
            continue
        result.waiting.append(job)
        # One that its host lacks has the cause `no-record`.
        if (
            assigned
            and assigned.ended_on(hosts.unread).queued
            and (job.name in sent or not _restart_of(job, assigned, hosts, fleet_envs, now))
        ):
            result.queued[job.name] = assigned
    result.held_back = {j.name: Unplaced("pending", j.files_error) for j in result.waiting if j.files_error}
    result.held_back |= blocked_jobs(jobs, {job.name for job in result.waiting}, result.current_runs)
    result.waiting = [job for job in result.waiting if job.name not in result.held_back]
    return result


def unreadable_files(jobs: Sequence[Job], state: Reconciliation) -> list[str]:
    """Returns a fault for each job that can't start for want of its files.

    It raises where the user has asked for a job to start again, which might otherwise be stopped in vain.
    """
    lacking = [j for j in jobs if j.files_error and j.name in state.held_back and j.name not in state.queued]
    causes = {job: restart.cause for job, restart in state.restarts.items()}
    if errors := {j.files_error: None for j in lacking if causes.get(j.name) in ("fleet-env", "rerun")}:
        raise GpufleetError("\n".join(errors))
    return list({job.files_error: None for job in lacking if not state.held_back[job.name].blocked})


def _restart_of(
    job: Job, run: Run, hosts: Hosts, fleet_envs: Mapping[str, str], now: float
) -> Restart | None:
    unfinished = [] if run.outcome else list(zip(run.task_ids, run.ranks, strict=True))
    if gone := tuple(a.node for _, a in unfinished if a.active and hosts.is_gone(a.place)):
        return Restart("node-gone", gone)
    if run.fingerprint != job.fingerprint:
        return Restart("edited", _changed_keys(run.key_digests, job.key_digests))
    if any(a.stopped_by == "deploy" for _, a in unfinished):
        return Restart("stopped")
    for _, allocation in unfinished:
        node = hosts.nodes.get(allocation.place)
        if node and allocation.fleet_env != fleet_envs.get(node.fleet, ""):
            return Restart("fleet-env", (node.fleet,))
    if lacking := tuple(a.node for task_id, a in unfinished if a.active and hosts.lacks(a.place, task_id)):
        return Restart("no-record", lacking)
    if _is_retried(job, run, now):
        return Restart("retry")
    if job.restart_always and run.outcome and not any(a.stopped_by == "user" for a in run.ranks):
        return Restart("always")
    return Restart("rerun") if run.rerun else None


def _changed_keys(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the keys whose digests differ, or none if the run's are not known."""
    return tuple(sorted(key for key in {*before, *after} if before and before.get(key) != after.get(key)))


def _is_retried(job: Job, run: Run, now: float) -> bool:
    """Returns whether cause 6 applies. Ranks on several nodes must start together, which takes an `up`."""
    if run.outcome != "failed" or len(run.ranks) == 1 or job.retry is None:
        return False
    state = run.culprit.state if run.culprit else "failed"
    return should_retry(vars(job.retry), state, run.first_failed_at or now, now)
