"""Finds what becomes of queued runs once the jobs are dealt, and what their hosts must be told first."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Run
from gpufleet.model.tasks import HostTasks
from gpufleet.planning.jobs.dealing import Placements
from gpufleet.planning.jobs.runs import Runs


def staying_runs(deals: Placements, queued: Runs) -> dict[str, Run]:
    """Returns the queued runs that stay where they are, each with the share that `blocks` now gives it."""
    staying = {}
    for job, run in queued.items():
        (allocation,), deal = run.ranks, deals.get(job)
        if deal and (deal[0].node, deal[0].volumes) == (allocation.node, allocation.volumes):
            is_same = deal[0].share == allocation.share
            staying[job] = run if is_same else replace(run, ranks=(replace(allocation, share=deal[0].share),))
    return staying


def with_files_kept(runs: Runs, queued: Runs, nodes: Sequence[Node], probes: Probes) -> dict[str, Run]:
    """Returns the new runs, each with the files that its job was queued with if its new node has those."""
    uploads = {node.uid: report.uploads for node in nodes if (report := report_of(node, probes))}
    return {
        job: replace(run, files=queued[job].files)
        if job in queued and queued[job].files in uploads.get(run.ranks[0].place, ())
        else run
        for job, run in runs.items()
    }


def ids_by_uid(runs: Iterable[Run]) -> dict[str, tuple[str, ...]]:
    ids = defaultdict(list)
    for run in runs:
        ids[run.ranks[0].place].append(run.task_id(0))
    return {uid: tuple(listed) for uid, listed in ids.items()}


def hosts_to_pause(assigned: Runs, stops: Collection[str], tasks: HostTasks) -> tuple[str, ...]:
    """Returns the uids of the hosts whose queues could take the blocks that a new run is to have."""
    uids = {a.place for run in assigned.values() for a in run.ranks if not run.queued or a.place in stops}
    return tuple(uid for uid in sorted(uids) if any(task.state == "queued" for task in tasks.get(uid, ())))
