"""Gathers a stack's machines and the times of its runs, from its state, clouds, hosts and archives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.archive.machines import power_off_times, saved_machines
from gpufleet.archive.objects import ArchiveError
from gpufleet.archive.store import Archive
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import CLOUDS
from gpufleet.model.billing import MachineRecord
from gpufleet.model.capacity import Observation
from gpufleet.model.job_plan import JobInputs, JobPlan
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.tasks import TaskReport
from gpufleet.planning.capacity.regions import accounts_in_use
from gpufleet.planning.nodes.billing import machine_record, with_billing
from gpufleet.planning.nodes.discovery import UNLISTED
from gpufleet.resources.support.session import Session
from gpufleet.text import format_all_names
from gpufleet.views.spending import Use, as_vanished
from gpufleet.views.status import Deployed, DeployedFleets, DeployedJobs
from pulumi_gpufleet.cli.support.archives import Archives


@dataclass
class Usage:
    machines: list[MachineRecord] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # why the figures may be off


def gather_usage(deployed: Deployed, probes: Probes, session: Session, since: float) -> Usage:
    """Returns all that is known of the time since then. What can't be read is a warning."""
    usage, archives = Usage(), Archives()
    if not all(fleets.desired.archive for fleets in deployed.fleet_components):
        usage.warnings.append("With gpufleet:archive off, nodes and runs that are gone are left out.")
    for jobs in (*deployed.job_components, *_with_no_schedule(deployed)):
        usage.uses += _uses(deployed, jobs, probes, archives.all(deployed), since, usage.warnings)
    for fleets in deployed.fleet_components:
        nodes = [node for own, node in deployed.nodes.values() if own is fleets and node.machine]
        records = [_record_now(fleets, node, probes, session, usage.warnings) for node in nodes]
        if settings := fleets.desired.archive:
            try:
                records = _with_archived(records, archives.open(deployed, settings), fleets.owner, usage.uses)
            except ArchiveError as error:
                usage.warnings.append(f"{error} Nodes that are gone are left out.")
        usage.machines += records
    if doubtful := [
        m.node for m in usage.machines for p in m.periods if p.is_estimate and (p.end or 0) > since
    ]:
        usage.warnings.append(
            f"The cloud does not say when it stopped billing for {format_all_names(doubtful)}, so that is an "
            "estimate. For a node that is off, the next `pulumi up` finds out."
        )
    priced = {machine.uid.lower() for machine in usage.machines}
    in_clouds = (use for use in usage.uses if use.end > since and use.uid.partition(":")[0] in CLOUDS)
    if unpriced := {use.node for use in in_clouds if use.uid.lower() not in priced}:
        usage.warnings.append(
            f"The stack has no record of the price of {format_all_names(sorted(unpriced))}, so the runs "
            "there count only as GPU-hours."
        )
    usage.warnings = list(dict.fromkeys(usage.warnings))
    return usage


def _with_no_schedule(deployed: Deployed) -> Iterator[DeployedJobs]:
    """Yields an empty job plan for each Deployment that has none left, since its runs may be archived."""
    scheduled = {jobs.inputs.owner for jobs in deployed.job_components}
    for fleets in deployed.fleet_components:
        if fleets.owner not in scheduled and not fleets.desired.jobs_elsewhere:
            yield DeployedJobs(fleets.name, JobInputs(fleets.owner), JobPlan())


def _record_now(
    fleets: DeployedFleets, node: Node, probes: Probes, session: Session, warnings: list[str]
) -> MachineRecord:
    """Returns the record of a node in the state. One that does not answer is looked for in its cloud."""
    assert node.machine
    machine = node.machine
    if report_of(node, probes):
        machine = replace(machine, state="running")
    else:
        account = accounts_in_use(fleets.desired, fleets.capacity_plan)[node.backend]
        try:
            listed = session.find_machine(account, fleets.owner, machine.ref, cached=True)
            machine = listed or replace(machine, state="terminated", reason=UNLISTED)
        except GpufleetError as error:
            warnings.append(f"Nodes that don't answer count as they were at the last deploy: {error}")
    own_name = replace(node, machine=machine, fleet=node.fleet.removeprefix(f"{fleets.name}."))
    node_now = with_billing(own_name, fleets.desired, Observation(probes=probes), session.clock.now())
    return replace(machine_record(node_now, None), fleet=node.fleet)


def _with_archived(
    live: Sequence[MachineRecord], archive: Archive, owner: str, uses: Sequence[Use]
) -> list[MachineRecord]:
    """Returns those records and the archive's others, with the times at which nodes switched off."""
    in_state, last_uses = {record.key for record in live}, dict[str, float]()
    gone = [record for record in saved_machines(archive, owner) if record.key not in in_state]
    for use in uses:
        last_uses[use.uid] = max(use.end, last_uses.get(use.uid, 0.0))
    unsure = [r for r in live if r.periods[-1].is_estimate]
    unsure += [r for r in gone if r.periods[-1].is_estimate or r.periods[-1].end is None]
    times = power_off_times(archive, owner, [record.uid for record in unsure])
    mended = {r.key: as_vanished(r, times.get(r.uid), last_uses.get(r.uid, 0.0)) for r in unsure}
    return [mended.get(record.key, record) for record in (*live, *gone)]


def _uses(
    deployed: Deployed,
    jobs: DeployedJobs,
    probes: Probes,
    archives: Sequence[Archive],
    since: float,
    warnings: list[str],
) -> Iterator[Use]:
    """Yields a use for each of the component's tasks, by its host, or else the archive, or else the state."""
    owner, uses = jobs.inputs.owner, dict[str, Use]()
    for name, run in jobs.job_plan.record.started.items():
        for task_id, rank in zip(run.task_ids, run.ranks, strict=True):
            if rank.started_at:
                end = rank.ended_at or jobs.job_plan.made_at
                uses[task_id] = Use(
                    name, rank.place, rank.share, rank.started_at, end, rank.node, rank.mean_utilization
                )
    for archive in archives:
        try:
            for task_id, each in archive.all_records(owner, since).items():
                if each.first_held_at and each.ended_at:
                    uses[task_id] = _use(
                        each.task, each.node_uid, each.node, each.first_held_at, each.ended_at
                    )
        except ArchiveError as error:
            warnings.append(f"{error} Runs that are gone from their hosts count as idle time.")
    for node in jobs.job_plan.nodes:
        if report := report_of(node, probes):
            for task in report.tasks:
                if task.owner == owner and task.first_held_at:
                    end = task.ended_at if task.ended_at and not task.active else report.now
                    uses[task.id] = _use(task, node.uid, node.name, task.first_held_at, end)
        elif any(a.active and a.place == node.uid for run in jobs.job_plan.record.runs for a in run.ranks):
            warnings.append(f"{node.name} does not answer, so some of its runs may count as idle time.")
    yield from (replace(use, job=deployed.label("job", jobs, use.job)) for use in uses.values())


def _use(task: TaskReport, uid: str, node: str, start: float, end: float) -> Use:
    return Use(task.job, uid, task.share, start, end, node, task.mean_utilization)
