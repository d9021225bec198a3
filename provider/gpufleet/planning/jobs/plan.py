"""Makes the job plan: which jobs start where, and what must be stopped and detached first.

`plan_jobs` takes these steps:

1. It finds which runs stand, and which jobs wait to start or restart (reconcile.py).
2. It places the waiting jobs around the runs and mounts that stay (snapshot.py, and the scheduler).
3. It stops each active task of the stack's that is not an active allocation of an unfinished, standing run.
4. It decides which volumes are released and mounted (volumes/attachments.py).
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.cloud import Disk
from gpufleet.model.desired import Job, Volume
from gpufleet.model.nodes import Node, ProbeOk, Probes, report_of
from gpufleet.model.placement import Problem, Unplaced
from gpufleet.model.runs import JobPlan, Run
from gpufleet.planning.jobs.reconcile import Restart, reconcile
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.planning.jobs.snapshot import (
    hosts_of,
    mounts_of,
    multi_attach_volumes,
    new_runs,
    pending_while_hosts_unknown,
    volume_states,
)
from gpufleet.planning.nodes.routes import with_earlier_pin
from gpufleet.planning.nodes.status import apply_report
from gpufleet.planning.volumes.attachments import MountState
from gpufleet.planning.volumes.zones import disk_locations
from gpufleet.scheduler.blocks import busy_blocks
from gpufleet.scheduler.solve import solve


@dataclass(frozen=True)
class JobInputs:
    """What the Schedule resource is given. It is stored in state."""

    owner: str
    jobs: tuple[Job, ...] = ()
    nodes: tuple[Node, ...] = ()
    ended: tuple[str, ...] = ()  # the uids of terminated nodes, which are not probed
    fleet_envs: dict[str, str] = field(default_factory=dict)  # the fingerprint of each fleet's `env`
    volumes: tuple[Volume, ...] = ()
    disks: dict[str, Disk] = field(default_factory=dict)
    spare_zones: dict[str, str] = field(default_factory=dict)
    # From the capacity plan: the jobs' outcomes, and why it bought nothing for some. `finished` is None
    # where that plan does not know the jobs, as under a standalone Scheduler.
    finished: dict[str, Run] | None = None
    unplaced: dict[str, Unplaced] = field(default_factory=dict)


def nodes_to_probe(inputs: JobInputs, previous: JobPlan) -> tuple[list[Node], list[Node]]:
    """Returns the current nodes, and those that have just left but still have a run or a mount.

    The current ones keep the host keys that were pinned at their launch.
    """
    before = {node.uid: node for node in previous.nodes}
    current = []
    for node in inputs.nodes:
        old = before.pop(node.uid, None)
        current.append(
            replace(node, route=with_earlier_pin(node.route, old.route)) if old and node.machine else node
        )
    in_use = {mount.place for mount in previous.mounts} | jobs_by_uid(previous.runs.values()).keys()
    return current, [node for node in before.values() if node.uid in in_use]


def plan_jobs(inputs: JobInputs, previous: JobPlan, probes: Probes, now: float) -> JobPlan:
    """Returns the job plan, given the probes of `nodes_to_probe`.

    Unschedulable jobs are left to the caller.
    """
    jobs, owner = inputs.jobs, inputs.owner
    current, departed = nodes_to_probe(inputs, previous)
    nodes = [_apply_probe(node, probes, owner) for node in current]
    remembered = _remembered_runs(inputs, previous)
    reconciliation = reconcile(
        jobs, remembered, nodes, probes, owner=owner, fleet_envs=inputs.fleet_envs, now=now
    )
    standing = reconciliation.runs.values()

    mount_state = MountState(previous.mounts, inputs.disks, nodes, departed, probes, owner)
    multi_attach = multi_attach_volumes(inputs.volumes, inputs.disks)
    kept_mounts = mount_state.kept(mounts_of(standing, jobs, multi_attach), inputs.volumes)
    problem = Problem(
        jobs=tuple(reconciliation.waiting),
        hosts=hosts_of(nodes, standing, jobs, probes, owner),
        volumes=volume_states(inputs.volumes, inputs.disks, kept_mounts.values()),
    )
    solution = solve(problem)
    serial = max(previous.serial, reconciliation.highest_serial) + bool(solution.placements)
    started = new_runs(solution.placements, reconciliation, nodes, inputs.fleet_envs, serial)
    runs = {**reconciliation.runs, **started}
    unplaced = _explain_unplaced(inputs, pending_while_hosts_unknown(solution.unplaced, nodes))

    mounts, releases = mount_state.changes(kept_mounts, mounts_of(started.values(), jobs, multi_attach))
    by_uid = {node.uid: node for node in nodes}
    node_by_volume = {mount.volume: by_uid[mount.place] for mount in mounts}
    dropped = {mount.volume for mount in releases} - {volume.name for volume in inputs.volumes}
    return JobPlan(
        nodes=tuple(nodes),
        runs=runs,
        unplaced=unplaced,
        mounts=mounts,
        disks=disk_locations(
            inputs.volumes, inputs.disks, node_by_volume, inputs.spare_zones, previous.disks
        ),
        busy_blocks={
            host.name: len(busy_blocks(host)) for host in hosts_of(nodes, runs.values(), jobs, probes, owner)
        },
        serial=serial,
        departed=tuple(departed),
        stops=_tasks_to_stop(standing, [*nodes, *departed], probes, owner),
        releases=releases,
        volumes=(*inputs.volumes, *(volume for volume in previous.volumes if volume.name in dropped)),
        notes=(
            *mount_state.notes(kept_mounts, mounts, releases),
            *_job_notes(reconciliation.restarts, started, unplaced),
        ),
    )


def unschedulable_errors(unplaced: Mapping[str, Unplaced]) -> list[str]:
    """Returns an error for each job that is unschedulable, and not merely pending."""
    return [
        f"jobs.{job} fits nothing that the stack has or may buy: {why.reason}"
        for job, why in unplaced.items()
        if why.status == "unschedulable"
    ]


def _apply_probe(node: Node, probes: Probes, owner: str) -> Node:
    """Returns the node as its probe shows it. A new node that does not answer counts as unreachable."""
    probe = probes.get(node.uid)
    if isinstance(probe, ProbeOk):
        return apply_report(node, probe, owner=owner, version=probe.report.shim_version or "")
    if probe is None or node.stopped:
        return node
    status = "idle" if node.status == "provisioning" else node.status
    return replace(node, status=status, reachable=False, reason=probe.reason)


def _remembered_runs(inputs: JobInputs, previous: JobPlan) -> dict[str, Run]:
    """Returns the previous plan's runs, with the outcomes that the capacity plan saw.

    That plan decides what to buy, so its word on whether a job ended before its node did is final.
    """
    if inputs.finished is None:
        return previous.runs
    uids = {node.uid for node in inputs.nodes}
    runs = {}
    for job, run in previous.runs.items():
        outcome = inputs.finished.get(job)
        if outcome and outcome.serial == run.serial:
            runs[job] = run if run.finished else outcome
        elif not run.finished or all(allocation.place in uids for allocation in run.ranks):
            runs[job] = run
    return runs


def _tasks_to_stop(
    standing: Iterable[Run], nodes: Sequence[Node], probes: Probes, owner: str
) -> dict[str, tuple[str, ...]]:
    """Returns the ids of the owner's active tasks that no standing run needs, by uid."""
    needed = {
        run.task_id(rank)
        for run in standing
        for rank, allocation in enumerate(run.ranks)
        if allocation.active and not run.finished
    }
    stops = {}
    for node in nodes:
        report = report_of(node, probes)
        tasks = report.tasks if report else ()
        if ids := tuple(t.id for t in tasks if t.owner == owner and t.active and t.id not in needed):
            stops[node.uid] = ids
    return stops


def _explain_unplaced(inputs: JobInputs, unplaced: Mapping[str, Unplaced]) -> dict[str, Unplaced]:
    """Returns why each job has no placement, in the capacity plan's words if that plan knows the jobs.

    Only that plan counts what the stack may buy, so only it can then call a job unschedulable.
    """
    if inputs.finished is None:
        return dict(unplaced)
    not_bought = "no node could be bought for it"
    return {
        job: inputs.unplaced.get(job)
        or Unplaced(
            "pending", f"{not_bought}, and it fits none now: {why.reason}" if inputs.nodes else not_bought
        )
        for job, why in unplaced.items()
    }


def _job_notes(
    restarts: Mapping[str, Restart], started: Mapping[str, Run], unplaced: Mapping[str, Unplaced]
) -> list[str]:
    notes = [
        f"Job {job} {'restarts' if job in started else 'stops, and waits to start again'}: {restart.cause}."
        for job, restart in restarts.items()
    ]
    if unplaced:
        notes.append("Pending jobs start at the next `pulumi up` that finds room for them.")
    return notes
