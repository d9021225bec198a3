"""Makes the runs of the jobs that were dealt to queues, and finds what their hosts must be told first."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache

from gpufleet.model.job_plan import JobInputs
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.placement import Placement
from gpufleet.model.runs import Run
from gpufleet.model.tasks import HostTasks, Share
from gpufleet.planning.jobs.dealing import Dealer, Deals, Placements
from gpufleet.planning.jobs.placement import new_runs
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.planning.jobs.runs import Runs
from gpufleet.planning.jobs.snapshot import (
    layout_of,
)
from gpufleet.shim.shares import share_of


def queued_runs(
    deals: Deals, dealer: Dealer, state: Reconciliation, nodes: Sequence[Node], inputs: JobInputs
) -> tuple[dict[str, Run], dict[str, Run]]:
    """Returns the runs that stay in their queues, and the new ones."""
    by_name, jobs = {node.name: node for node in nodes}, {job.name: job for job in inputs.jobs}

    @cache
    def sample_share(host: str, blocks: int) -> Share:
        return replace(Share(**share_of(layout_of(by_name[host]).as_json(), range(blocks))), cpus=())

    staying: dict[str, Run] = {}
    placements: Placements = {}
    for job, host in deals.items():
        blocks = dealer.blocks(job, host)
        if state.queued_on.get(job) != host:
            volumes = dealer.volumes(jobs[job], host) or ()
            placements[job] = (Placement(host, sample_share(host, blocks or 0), volumes),)
        elif blocks and (run := state.queued[job]).ranks[0].share != sample_share(
            host, blocks
        ):  # by `blocks`
            staying[job] = replace(run, ranks=(replace(run.ranks[0], share=sample_share(host, blocks)),))
        else:
            staying[job] = state.queued[job]
    return staying, new_runs(placements, placements, state.record, {}, nodes, {}, inputs)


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
