"""Decides which jobs wait for their predecessors, which `after` names."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from graphlib import TopologicalSorter

from gpufleet.model.desired import Job
from gpufleet.model.members import base_name
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import Run
from gpufleet.text import format_names


def members_in_order(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """Returns the jobs by base name, each after its predecessors."""
    members = defaultdict(list)
    for job in jobs:
        members[base_name(job.name)].append(job)
    order = TopologicalSorter({name: alike[0].after for name, alike in members.items()}).static_order()
    return {name: members[name] for name in order if name in members}


def blocked_jobs(
    jobs: Sequence[Job], waiting: Collection[str], runs: Mapping[str, Run]
) -> dict[str, Unplaced]:
    """Returns those of `waiting` whose predecessors are not all done. `runs` are the ones that count."""
    unfinished: set[str] = set()
    failures: dict[str, str] = {}  # by base name, the job that failed, which may be further up
    blocked = {}
    for name, members in members_in_order(jobs).items():
        after, why = members[0].after, None
        if failed := next((failures[each] for each in after if each in failures), None):
            why = Unplaced("skipped", f"it comes after {failed}, which did not succeed", blocked=True)
        elif awaited := [each for each in after if each in unfinished]:
            why = Unplaced("pending", f"it comes after {format_names(awaited)}", blocked=True)
        for job in members:
            outcome = runs[job.name].outcome if job.name in runs else None
            if why and job.name in waiting:
                blocked[job.name] = why
            if outcome != "done":
                unfinished.add(name)
            if cause := job.name if outcome == "failed" else job.name in blocked and failed:
                failures.setdefault(name, cause)
    return blocked


def skipped_in_their_queues(jobs: Sequence[Job], runs: Mapping[str, Run]) -> set[str]:
    """Returns the queued jobs that can't have started, since a predecessor failed on their host."""
    skipped: set[str] = set()
    failed_on = {run.ranks[0].place for run in runs.values() if run.outcome == "failed"}
    for uid in failed_on.intersection(run.ranks[0].place for run in runs.values() if run.queued):
        here = {job: run for job, run in runs.items() if run.ranks[0].place == uid}
        blocked = blocked_jobs(jobs, {job for job, run in here.items() if run.queued}, here)
        skipped |= {job for job, why in blocked.items() if why.status == "skipped"}
    return skipped


def not_done(
    after: Sequence[str], members: Mapping[str, Sequence[Job]], runs: Mapping[str, Run]
) -> dict[str, Run | None]:
    """Returns each of these predecessors that is not done, with its run if it has one."""
    found = {job.name: runs.get(job.name) for name in after for job in members.get(name, ())}
    return {job: run for job, run in found.items() if not (run and run.outcome == "done")}
