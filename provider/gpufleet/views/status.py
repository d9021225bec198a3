"""Shows what a stack's state says is deployed, brought up to date with what its hosts report."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpufleet.model.access import Keyring
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Disk, Ref
from gpufleet.model.desired import DesiredState
from gpufleet.model.job_plan import JobInputs, JobPlan
from gpufleet.model.nodes import Event, Node, Probes, report_of
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import Run, RunRecord
from gpufleet.model.tasks import HostReport, TaskReport
from gpufleet.planning.jobs.archived import record_archived
from gpufleet.planning.jobs.others import ready_jobs_of_others
from gpufleet.planning.jobs.reconcile import Hosts, reconcile
from gpufleet.planning.jobs.record import record_reports, tasks_of
from gpufleet.planning.jobs.snapshot import foreign_shares
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.planning.nodes.power import may_switch_off
from gpufleet.planning.nodes.routes import with_earlier_pin
from gpufleet.planning.nodes.status import is_leaving, is_unreachable, update_status, with_detail
from gpufleet.text import format_names, natural_key
from gpufleet.views.dev_environments import folder_of
from gpufleet.views.gpu_use import Readings, others_on
from gpufleet.views.job_progress import (
    jobs_needing_a_deploy,
    jobs_with_room_elsewhere,
    queue_places,
    run_seconds,
)
from gpufleet.views.job_wording import restart_reason
from gpufleet.views.outputs import (
    Outputs,
    all_nodes,
    fleet_outputs,
    hourly_cost,
    job_outputs,
    ranks_with_shares,
    volume_outputs,
)
from gpufleet.views.port_notes import as_published

MAY_BE_OFF = "If it has switched itself off, `pulumi up` starts it and archives its runs."


@dataclass(frozen=True)
class DeployedFleets:
    """The nodes of one Deployment, Fleet or ShimDeploy component."""

    name: str
    owner: str
    desired: DesiredState
    capacity_plan: CapacityPlan
    nodes: tuple[Node, ...] = ()
    keyring: Keyring = field(default_factory=dict, repr=False)
    catalog: str | None = None

    @property
    def fleets(self) -> set[str]:
        """Returns the names of the fleets that are configured or still have a node."""
        names = {fleet.name for fleet in self.desired.cloud_fleets}
        names |= {fleet.name for fleet in self.desired.host_fleets}
        return names | {node.fleet for node in self.nodes}


@dataclass(frozen=True)
class DeployedJobs:
    """The jobs and volumes of one Deployment or Scheduler component."""

    name: str
    inputs: JobInputs
    job_plan: JobPlan
    disks: dict[str, Disk] = field(default_factory=dict)
    devices: dict[tuple[str, str], str] = field(default_factory=dict)  # by volume and uid


class Deployed:
    """All the components of a stack, with their nodes and jobs by label.

    A label is a plain name, or COMPONENT.NAME where two components use that name.
    """

    def __init__(
        self,
        fleet_components: Sequence[DeployedFleets],
        job_components: Sequence[DeployedJobs],
        owned: frozenset[Ref] = frozenset(),
        program_folder: Path = Path(),
    ) -> None:
        self.program_folder = program_folder  # where the state's relative paths start
        self.fleet_components, self.job_components = fleet_components, job_components
        self.owned = owned  # every cloud resource that a resource in state names
        self._name_counts = Counter(("fleet", fleet) for c in fleet_components for fleet in c.fleets)
        for component in job_components:
            self._name_counts.update(("job", job.name) for job in component.inputs.jobs)
            self._name_counts.update(("volume", volume.name) for volume in component.inputs.volumes)
        scheduled = {node.uid: node for component in job_components for node in component.job_plan.nodes}
        labelled = [
            (component, self._with_labels(component, _with_first_contact(node, scheduled.get(node.uid))))
            for component in fleet_components
            for node in component.nodes
        ]
        self.nodes = {node.name: (component, node) for component, node in labelled}
        self.jobs = {
            self.label("job", component, job.name): (component, job)
            for component in job_components
            for job in component.inputs.jobs
        }

    def label(self, kind: str, component: DeployedFleets | DeployedJobs, name: str) -> str:
        """Returns the label of one of a component's fleets, jobs or volumes."""
        return f"{component.name}.{name}" if self._name_counts[kind, name] > 1 else name

    def node_label(self, component: DeployedFleets, name: str) -> str:
        fleet, _, number = name.rpartition("-")
        return f"{self.label('fleet', component, fleet)}-{number}"

    def find_node(self, component: DeployedJobs, uid: str, name: str) -> tuple[DeployedFleets, Node] | None:
        """Returns the node that the component knows by this name, unless another machine has replaced it."""
        labels = (f"{component.name}.{name}", name, *(f"{c.name}.{name}" for c in self.fleet_components))
        found = (self.nodes[label] for label in labels if label in self.nodes)
        return next((pair for pair in found if pair[1].uid == uid), None)

    def _with_labels(self, component: DeployedFleets, node: Node) -> Node:
        fleet = self.label("fleet", component, node.fleet)
        return replace(node, name=self.node_label(component, node.name), fleet=fleet)


def _with_first_contact(node: Node, scheduled: Node | None) -> Node:
    """Returns the node with the host key and facts in the job plan, which may have reached it first."""
    if scheduled is None or node.machine is None:
        return node
    route = with_earlier_pin(node.route, scheduled.route) or scheduled.route
    return replace(node, route=route, facts=node.facts or scheduled.facts)


def current_status(
    deployed: Deployed, probes: Probes, now: float, archived: Collection[TaskReport] | None = None
) -> tuple[list[Node], Outputs]:
    """Returns the nodes and the stack's outputs as they would be now, with all that only hosts can tell.

    `archived` is what the archive has of the nodes that give no report, if it was read.
    """
    by_label = {label: _current_node(*pair, probes, now) for label, pair in deployed.nodes.items()}
    runs: dict[str, Run] = {}
    jobs: Outputs = {}
    volumes: Outputs = {}
    for component in deployed.job_components:
        by_uid = {
            node.uid: by_label[found[1].name]
            for node in (*component.job_plan.departed, *component.job_plan.nodes)
            if (found := deployed.find_node(component, node.uid, node.name))
        }
        plan = _current_plan(component, by_uid, probes, archived, now)
        runs |= {deployed.label("job", component, job): run for job, run in plan.runs.items()}
        for job, each in _job_outputs(plan, component, probes).items():
            jobs[deployed.label("job", component, job)] = each
        for name, volume in _volume_outputs(component, by_uid).items():
            volumes[deployed.label("volume", component, name)] = volume
    nodes = sort_nodes(by_label.values())
    owners = {component.inputs.owner for component in deployed.job_components}
    # The other ranks of a failed job hold their shares until an `up` stops them.
    active = {
        job: replace(run, outcome=None) for job, run in runs.items() if any(a.active for a in run.ranks)
    }
    in_use = JobPlan(
        jobs=tuple(active),
        record=RunRecord(active),
        nodes=tuple(nodes),
        foreign=foreign_shares(nodes, probes, owners),
    )
    fleets = {deployed.label("fleet", c, fleet) for c in deployed.fleet_components for fleet in c.fleets}
    outputs: Outputs = {
        "hourly_cost": hourly_cost(nodes),
        "fleets": fleet_outputs(fleets, nodes, in_use),
        "volumes": volumes,
        "jobs": {name: jobs[name] for name in sorted(jobs, key=natural_key)},
        "events": [vars(event) for event in _events(deployed, probes)],
    }
    for entry in all_nodes(outputs):
        report = report_of(by_label[entry["name"]], probes)
        entry["others"] = others_on(report, owners) if report else []
        entry["outside_processes"] = [vars(each) for each in report.outside_processes] if report else []
    return nodes, outputs


def should_probe_for_status(node: Node) -> bool:
    """Returns whether `gpufleet status` probes the node.

    It goes by the stored status, whereas an operation's `should_probe` goes by a fresh listing of machines.
    """
    return not node.bare and not is_leaving(node)


def _current_node(component: DeployedFleets, node: Node, probes: Probes, now: float) -> Node:
    if not should_probe_for_status(node):
        return node
    probe, timeouts = probes.get(node.uid), component.desired.timeouts
    node = update_status(node, probe, owner=component.owner, version="", timeouts=timeouts, now=now)
    if is_unreachable(node) and not node.stopped and may_switch_off(node, component.desired):
        return replace(node, reason=f"{node.reason} {MAY_BE_OFF}")
    return node


def _current_plan(
    component: DeployedJobs,
    by_uid: Mapping[str, Node],
    probes: Probes,
    archived: Collection[TaskReport] | None,
    now: float,
) -> JobPlan:
    """Returns the component's job plan with what the hosts report now, and with nodes under their labels."""
    inputs, saved = component.inputs, component.job_plan
    # A fleet's env is found by the name that the component knows it by, and not by its label.
    known = (*saved.departed, *saved.nodes)
    nodes = [replace(by_uid[node.uid], fleet=node.fleet) for node in known if node.uid in by_uid]
    tasks = tasks_of(nodes, probes)
    record = record_reports(saved.record, inputs.jobs, nodes, tasks, inputs.owner, now)
    if archived is not None:  # last, since a host that has fallen silent may have left an older report
        record = record_archived(record, inputs.jobs, archived, inputs.owner, now)
    hosts = Hosts(nodes, tasks)
    state = reconcile(inputs.jobs, record, hosts, inputs.fleet_envs, now)
    unplaced: dict[str, Unplaced] = {}
    for job in (job for job in inputs.jobs if job.name not in state.runs):
        run, restart = state.record.latest(job.name), state.restarts.get(job.name)
        why = state.held_back.get(job.name) or saved.unplaced.get(job.name)
        if why and why.blocked and job.name not in state.held_back:
            why = None  # its predecessors have ended since
        if job.name in state.queued:
            unplaced |= {job.name: why} if why else {}
            continue
        ranks = zip(run.task_ids, run.ranks, strict=True) if run else ()
        running = any(a.active and a.place in tasks and not hosts.lacks(a.place, i) for i, a in ranks)
        if not running and not (run and run.outcome and job.name not in saved.unplaced):
            reason = restart_reason(restart) if restart else "it is placed at the next `pulumi up`"
            unplaced[job.name] = why or Unplaced("pending", reason)
    names = tuple(job.name for job in inputs.jobs)
    record = replace(state.record, assigned=state.record.assigned | state.queued)
    foreign = foreign_shares(nodes, probes, [inputs.owner])
    return JobPlan(
        jobs=names,
        record=record,
        restarts=state.restarts,
        unplaced=unplaced,
        nodes=tuple(nodes),
        foreign=foreign,
    )


def _volume_outputs(component: DeployedJobs, by_uid: Mapping[str, Node]) -> Outputs:
    """Returns the outputs of the component's volumes, with nodes under their labels."""
    labels = {uid: node.name for uid, node in by_uid.items()}
    mounts = [replace(m, node=labels[m.place]) for m in component.job_plan.mounts if m.place in labels]
    devices = {
        (volume, labels[uid]): device for (volume, uid), device in component.devices.items() if uid in labels
    }
    job_plan = replace(component.job_plan, nodes=tuple(by_uid.values()), mounts=tuple(mounts))
    return volume_outputs(component.inputs.volumes, component.disks, job_plan, devices)


def _job_outputs(job_plan: JobPlan, component: DeployedJobs, probes: Probes) -> Outputs:
    """Returns the jobs' outputs, with their progress, and each allocation's state, ports and readings."""
    jobs, inputs = job_outputs(job_plan), component.inputs
    reports = {node.uid: report for node in job_plan.nodes if (report := report_of(node, probes))}
    places = queue_places(job_plan, reports, inputs.owner)
    stuck = jobs_needing_a_deploy(job_plan, inputs.jobs, reports, inputs.owner)
    # `wait` does not ask the hosts that are idle.
    asked = {node.uid: node for node in job_plan.nodes if node.uid in probes}
    nodes = [asked.get(node.uid, node) for node in component.job_plan.nodes]
    movable = jobs_with_room_elsewhere(job_plan, inputs.jobs, nodes)
    for name, job in jobs.items():
        job |= {"queue_place": places.get(name), "run_seconds": None}
        job |= {"needs_deploy": name in stuck, "room_elsewhere": name in movable}
    for each in inputs.jobs:
        if each.dev_environment:
            jobs[each.name]["dev_environment"] = {
                "ide": each.dev_environment.ide,
                "folder": folder_of(each, job_plan),
            }
    rivals = {uid: ready_jobs_of_others(report, [inputs.owner]) for uid, report in reports.items()}
    for name, run in job_plan.queued.items():
        why = job_plan.unplaced.get(name)
        if name not in stuck and not (why and why.blocked) and (others := rivals.get(run.ranks[0].place)):
            jobs[name]["reason"] += f"; it takes turns with {format_names(others, 3)}"
    by_uid = {node.uid: node for node in job_plan.nodes}
    labels = {uid: node.name for uid, node in by_uid.items()}
    readings = {uid: Readings(report) for uid, report in reports.items()}
    for name, run in job_plan.runs.items():
        jobs[name]["run_seconds"] = run_seconds(run, reports)
        for rank, allocation in enumerate(ranks_with_shares(run)):
            placement, host = jobs[name]["placements"][rank], readings.get(allocation.place) or Readings(None)
            in_use = allocation.share.gpus if allocation.state == "running" else ()
            placement["usage"] = host.of_task(inputs.owner, run.task_id(rank), in_use) if in_use else []
            ports = [vars(as_published(port, by_uid.get(allocation.place))) for port in allocation.ports]
            placement |= {"node": labels.get(allocation.place, allocation.node)}
            placement |= {"state": allocation.state, "exit_code": allocation.exit_code, "ports": ports}
    return jobs


def _events(deployed: Deployed, probes: Probes) -> list[Event]:
    """Returns the events that hosts report and those that operations recorded, oldest first."""
    owners = {component.inputs.owner for component in deployed.job_components}
    reports = {name: report_of(node, probes) for name, (_, node) in deployed.nodes.items()}
    events = [
        event for name, report in reports.items() if report for event in _host_events(name, report, owners)
    ]
    # Where both have an event, the shim has its true time, and an operation only noted it later.
    reported = {(event.node, event.text) for event in events}
    for component in deployed.fleet_components:
        recorded = component.capacity_plan.events
        labelled = (replace(event, node=deployed.node_label(component, event.node)) for event in recorded)
        events += [event for event in labelled if (event.node, event.text) not in reported]
    return sorted(events, key=lambda event: event.at)


def _host_events(node: str, report: HostReport, owners: set[str]) -> Iterator[Event]:
    """Yields the changes of a host's health, and the starts and ends of the owners' tasks on it."""
    for index, check in enumerate(report.health_history):
        if index or check.level != "healthy":
            yield Event(check.at, node, with_detail(f"health {check.level}", check.reason))
    for task in report.tasks:
        if task.owner in owners and task.started_at:
            yield Event(task.started_at, node, f"job {task.job} started")
        if task.owner in owners and task.ended_at and not task.active:
            yield Event(task.ended_at, node, with_detail(f"job {task.job} {task.state}", task.reason))
