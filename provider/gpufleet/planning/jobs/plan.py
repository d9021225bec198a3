"""Schedule's decision: which jobs start where, and what must be stopped and detached first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.cloud import Disk
from gpufleet.model.desired import Job, Volume
from gpufleet.model.nodes import Node, ProbeOk, Probes, report_of
from gpufleet.model.placement import Problem, Unplaced
from gpufleet.model.runs import JobPlan, Run
from gpufleet.planning.jobs.reconcile import Reconciliation, reconcile
from gpufleet.planning.jobs.snapshot import (
    hosts_of,
    mounts_of,
    multi_attach,
    new_runs,
    pending_while_hosts_unknown,
    volume_states,
)
from gpufleet.planning.nodes.routes import with_earlier_pin
from gpufleet.planning.nodes.status import apply_report
from gpufleet.planning.volumes.attachments import MountState
from gpufleet.planning.volumes.zones import disk_locations
from gpufleet.scheduler import solve
from gpufleet.scheduler.blocks import busy_blocks


@dataclass(frozen=True)
class JobInputs:
    """What Schedule is given."""

    owner: str
    jobs: tuple[Job, ...] = ()
    nodes: tuple[Node, ...] = ()
    ended: tuple[str, ...] = ()  # places that are terminated, and so not worth asking
    fleet_envs: dict[str, str] = field(default_factory=dict)
    volumes: tuple[Volume, ...] = ()
    disks: dict[str, Disk] = field(default_factory=dict)
    spare_zones: dict[str, str] = field(default_factory=dict)
    # From Offers, where it knows the jobs: their outcomes, and why it bought nothing for some.
    finished: dict[str, Run] | None = None
    unplaced: dict[str, Unplaced] = field(default_factory=dict)


def nodes_to_probe(agenda: JobInputs, previous: JobPlan) -> tuple[list[Node], list[Node]]:
    """The current nodes, with the host keys pinned at their launch, and those that have just left."""
    before = {node.uid: node for node in previous.nodes}
    current = []
    for node in agenda.nodes:
        old = before.pop(node.uid, None)
        current.append(
            replace(node, route=with_earlier_pin(node.route, old.route)) if old and node.machine else node
        )
    needed = {mount.place for mount in previous.mounts}
    needed |= {rank.place for run in previous.runs.values() if not run.finished for rank in run.ranks}
    return current, [node for node in before.values() if node.uid in needed]


def plan_jobs(agenda: JobInputs, previous: JobPlan, probes: Probes, now: float) -> JobPlan:
    current, departed = nodes_to_probe(agenda, previous)
    nodes = [_as_seen(node, probes, agenda.owner) for node in current]
    ledger = reconcile(
        agenda.jobs,
        _remembered(agenda, previous),
        nodes,
        probes,
        owner=agenda.owner,
        fleet_envs=agenda.fleet_envs,
        now=now,
    )
    holdings = MountState(previous.mounts, agenda.disks, nodes, departed, probes, agenda.owner)
    shared = multi_attach(agenda.volumes, agenda.disks)
    staying = holdings.staying(mounts_of(ledger.runs.values(), agenda.jobs, shared), agenda.volumes)
    hosts = hosts_of(nodes, ledger, agenda.jobs, probes, agenda.owner)
    sites = volume_states(agenda.volumes, agenda.disks, staying.values())
    solution = solve(Problem(tuple(ledger.waiting), hosts, volumes=sites))

    serial = max(previous.serial, ledger.highest_serial) + bool(solution.placements)
    started = new_runs(solution.placements, ledger, nodes, agenda.fleet_envs, serial)
    # Before the new runs join the ledger: only what stood already is safe from being stopped.
    stops = _stops(ledger, [*nodes, *departed], probes, agenda.owner)
    mounts, releases = holdings.changes(staying, mounts_of(started.values(), agenda.jobs, shared))
    by_place = {node.uid: node for node in nodes}
    users = {mount.volume: by_place[mount.place] for mount in mounts}
    dropped = {mount.volume for mount in releases} - shared.keys()
    ledger.runs.update(started)
    unplaced = _unplaced(agenda, pending_while_hosts_unknown(solution.unplaced, nodes))
    return JobPlan(
        nodes=tuple(nodes),
        runs=ledger.runs,
        unplaced=unplaced,
        mounts=mounts,
        disks=disk_locations(agenda.volumes, agenda.disks, users, agenda.spare_zones, previous.disks),
        busy_blocks={
            host.name: len(busy_blocks(host))
            for host in hosts_of(nodes, ledger, agenda.jobs, probes, agenda.owner)
        },
        serial=serial,
        departed=tuple(departed),
        stops=stops,
        releases=releases,
        volumes=(*agenda.volumes, *(volume for volume in previous.volumes if volume.name in dropped)),
        notes=(*holdings.notes(staying, mounts, releases), *_notes(ledger, started, unplaced)),
    )


def _as_seen(node: Node, probes: Probes, owner: str) -> Node:
    probe = probes.get(node.uid)
    if isinstance(probe, ProbeOk):
        return apply_report(node, probe, owner=owner, version=probe.report.shim_version or "")
    if probe is None or node.stopped:
        return node
    status = "idle" if node.status == "provisioning" else node.status
    return replace(node, status=status, reachable=False, reason=probe.reason)


def _remembered(agenda: JobInputs, previous: JobPlan) -> dict[str, Run]:
    """Offers decides what to buy, so its word on whether a job ended before its node did is final."""
    if agenda.finished is None:
        return previous.runs
    places = {node.uid for node in agenda.nodes}
    runs = {}
    for job, run in previous.runs.items():
        outcome = agenda.finished.get(job)
        if outcome and outcome.serial == run.serial:
            runs[job] = run if run.finished else outcome
        elif not run.finished or all(rank.place in places for rank in run.ranks):
            runs[job] = run
    return runs


def _stops(
    ledger: Reconciliation, nodes: Sequence[Node], probes: Probes, owner: str
) -> dict[str, tuple[str, ...]]:
    wanted = {run.task_id(number) for run, number, _ in ledger.active_ranks()}
    stops = {}
    for node in nodes:
        report = report_of(node, probes)
        tasks = (
            [t.id for t in report.tasks if t.owner == owner and t.active and t.id not in wanted]
            if report
            else []
        )
        if tasks:
            stops[node.uid] = tuple(tasks)
    return stops


def _unplaced(agenda: JobInputs, unplaced: Mapping[str, Unplaced]) -> dict[str, Unplaced]:
    if agenda.finished is None:
        return dict(unplaced)
    # Offers has judged what fits the stack, counting what it may buy.
    unbought = "no node could be bought for it"
    return {
        job: agenda.unplaced.get(job)
        or Unplaced(
            "pending", f"{unbought}, and it fits none now: {why.reason}" if agenda.nodes else unbought
        )
        for job, why in unplaced.items()
    }


def _notes(
    ledger: Reconciliation, started: Mapping[str, Run], unplaced: Mapping[str, Unplaced]
) -> tuple[str, ...]:
    notes = [
        f"Job {job} {'restarts' if job in started else 'stops, and waits to start again'}: {restart.cause}."
        for job, restart in ledger.restarts.items()
    ]
    if unplaced:
        notes.append("Pending jobs start at the next `pulumi up` that finds room for them.")
    return tuple(notes)


def unschedulable_errors(unplaced: Mapping[str, Unplaced]) -> list[str]:
    return [
        f"jobs.{job} fits nothing that the stack has or may buy: {why.reason}"
        for job, why in unplaced.items()
        if why.status == "unschedulable"
    ]
