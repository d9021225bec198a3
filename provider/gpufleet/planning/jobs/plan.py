"""Schedule's decision: which jobs start where, and what must be stopped and detached first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.cloud import Disk
from gpufleet.model.desired import Job, Volume
from gpufleet.model.nodes import Answer, Node, Sightings, report_of
from gpufleet.model.placement import Problem, Unplaced
from gpufleet.model.runs import Run, Timetable
from gpufleet.planning.jobs.reconcile import Ledger, reconcile
from gpufleet.planning.jobs.snapshot import (
    giving_benefit_of_doubt,
    hosts_of,
    mounts_of,
    multi_attach,
    new_runs,
    sites_of,
)
from gpufleet.planning.nodes.routes import keeping_pins
from gpufleet.planning.nodes.status import answered
from gpufleet.planning.volumes.attachments import Holdings
from gpufleet.planning.volumes.zones import new_disks
from gpufleet.scheduler import solve
from gpufleet.scheduler.blocks import busy_blocks


@dataclass(frozen=True)
class Agenda:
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


def nodes_to_ask(agenda: Agenda, previous: Timetable) -> tuple[list[Node], list[Node]]:
    """The current nodes, with the host keys pinned at their launch, and those that have just left."""
    before = {node.place: node for node in previous.nodes}
    current = []
    for node in agenda.nodes:
        old = before.pop(node.place, None)
        current.append(
            replace(node, route=keeping_pins(node.route, old.route)) if old and node.machine else node
        )
    needed = {mount.place for mount in previous.mounts}
    needed |= {rank.place for run in previous.runs.values() if not run.finished for rank in run.ranks}
    return current, [node for node in before.values() if node.place in needed]


def make_timetable(agenda: Agenda, previous: Timetable, sightings: Sightings, now: float) -> Timetable:
    current, departed = nodes_to_ask(agenda, previous)
    nodes = [_as_seen(node, sightings, agenda.owner) for node in current]
    ledger = reconcile(
        agenda.jobs,
        _remembered(agenda, previous),
        nodes,
        sightings,
        owner=agenda.owner,
        fleet_envs=agenda.fleet_envs,
        now=now,
    )
    holdings = Holdings(previous.mounts, agenda.disks, nodes, departed, sightings, agenda.owner)
    shared = multi_attach(agenda.volumes, agenda.disks)
    staying = holdings.staying(mounts_of(ledger.runs.values(), agenda.jobs, shared), agenda.volumes)
    hosts = hosts_of(nodes, ledger, agenda.jobs, sightings, agenda.owner)
    sites = sites_of(agenda.volumes, agenda.disks, staying.values())
    solution = solve(Problem(tuple(ledger.waiting), hosts, volumes=sites))

    serial = max(previous.serial, ledger.highest_serial) + bool(solution.placements)
    started = new_runs(solution.placements, ledger, nodes, agenda.fleet_envs, serial)
    # Before the new runs join the ledger: only what stood already is safe from being stopped.
    stops = _stops(ledger, [*nodes, *departed], sightings, agenda.owner)
    mounts, releases = holdings.changes(staying, mounts_of(started.values(), agenda.jobs, shared))
    by_place = {node.place: node for node in nodes}
    users = {mount.volume: by_place[mount.place] for mount in mounts}
    dropped = {mount.volume for mount in releases} - shared.keys()
    ledger.runs.update(started)
    unplaced = _unplaced(agenda, giving_benefit_of_doubt(solution.unplaced, nodes))
    return Timetable(
        nodes=tuple(nodes),
        runs=ledger.runs,
        unplaced=unplaced,
        mounts=mounts,
        disks=new_disks(agenda.volumes, agenda.disks, users, agenda.spare_zones, previous.disks),
        busy_blocks={
            host.name: len(busy_blocks(host))
            for host in hosts_of(nodes, ledger, agenda.jobs, sightings, agenda.owner)
        },
        serial=serial,
        departed=tuple(departed),
        stops=stops,
        releases=releases,
        volumes=(*agenda.volumes, *(volume for volume in previous.volumes if volume.name in dropped)),
        notes=(*holdings.notes(staying, mounts, releases), *_notes(ledger, started, unplaced)),
    )


def _as_seen(node: Node, sightings: Sightings, owner: str) -> Node:
    sighting = sightings.get(node.place)
    if isinstance(sighting, Answer):
        return answered(node, sighting, owner=owner, version=sighting.report.shim_version or "")
    if sighting is None or node.stopped:
        return node
    status = "idle" if node.status == "provisioning" else node.status
    return replace(node, status=status, reachable=False, reason=sighting.reason)


def _remembered(agenda: Agenda, previous: Timetable) -> dict[str, Run]:
    """Offers decides what to buy, so its word on whether a job ended before its node did is final."""
    if agenda.finished is None:
        return previous.runs
    places = {node.place for node in agenda.nodes}
    runs = {}
    for job, run in previous.runs.items():
        outcome = agenda.finished.get(job)
        if outcome and outcome.serial == run.serial:
            runs[job] = run if run.finished else outcome
        elif not run.finished or all(rank.place in places for rank in run.ranks):
            runs[job] = run
    return runs


def _stops(
    ledger: Ledger, nodes: Sequence[Node], sightings: Sightings, owner: str
) -> dict[str, tuple[str, ...]]:
    wanted = {run.task_id(number) for run, number, _ in ledger.active_ranks()}
    stops = {}
    for node in nodes:
        report = report_of(node, sightings)
        tasks = (
            [t.id for t in report.tasks if t.owner == owner and t.active and t.id not in wanted]
            if report
            else []
        )
        if tasks:
            stops[node.place] = tuple(tasks)
    return stops


def _unplaced(agenda: Agenda, unplaced: Mapping[str, Unplaced]) -> dict[str, Unplaced]:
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


def _notes(ledger: Ledger, started: Mapping[str, Run], unplaced: Mapping[str, Unplaced]) -> tuple[str, ...]:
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
