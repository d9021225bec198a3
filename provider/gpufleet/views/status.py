"""What a stack's state says is deployed, and how it looks once the hosts have been asked."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.model.access import Keyring
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Disk, Ref
from gpufleet.model.desired import DesiredState
from gpufleet.model.nodes import Event, Node, Probes, report_of
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import JobPlan, Run
from gpufleet.model.tasks import HostReport
from gpufleet.planning.jobs.plan import JobInputs
from gpufleet.planning.jobs.reconcile import Reconciliation, reconcile
from gpufleet.planning.jobs.snapshot import hosts_of
from gpufleet.planning.nodes import status
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.planning.nodes.routes import with_earlier_pin
from gpufleet.scheduler.blocks import busy_blocks
from gpufleet.views.outputs import Outputs, fleet_outputs, hourly_cost, job_outputs, volume_outputs


@dataclass(frozen=True)
class DeployedFleets:
    """The nodes of one Deployment, Fleet or ShimDeploy."""

    name: str
    owner: str
    desired: DesiredState
    capacity_plan: CapacityPlan
    nodes: tuple[Node, ...] = ()
    keyring: Keyring = field(default_factory=dict, repr=False)
    catalog: str | None = None

    @property
    def fleets(self) -> set[str]:
        wanted = {fleet.name for fleet in self.desired.cloud_fleets} | {
            f.name for f in self.desired.host_fleets
        }
        return wanted | {node.fleet for node in self.nodes}


@dataclass(frozen=True)
class DeployedJobs:
    """The jobs and volumes of one Deployment or Scheduler."""

    name: str
    inputs: JobInputs
    job_plan: JobPlan
    disks: dict[str, Disk] = field(default_factory=dict)
    devices: dict[tuple[str, str], str] = field(default_factory=dict)  # by volume and place


class Deployed:
    """Where two components use one name, each is known as COMPONENT.NAME."""

    def __init__(
        self,
        estates: Sequence[DeployedFleets],
        boards: Sequence[DeployedJobs],
        owned: frozenset[Ref] = frozenset(),
    ) -> None:
        self.fleet_components, self.job_components = estates, boards
        self.owned = owned  # every cloud thing that a resource in state names
        self._uses = Counter(("fleet", fleet) for estate in estates for fleet in estate.fleets)
        for board in boards:
            self._uses.update(("job", job.name) for job in board.inputs.jobs)
            self._uses.update(("volume", volume.name) for volume in board.inputs.volumes)
        scheduled = {node.uid: node for board in boards for node in board.job_plan.nodes}
        self.nodes = {
            node.name: (estate, node)
            for estate in estates
            for node in (self._labelled(estate, _with_pins(n, scheduled.get(n.uid))) for n in estate.nodes)
        }
        self.jobs = {
            self.label("job", board, job.name): (board, job) for board in boards for job in board.inputs.jobs
        }

    def label(self, kind: str, part: DeployedFleets | DeployedJobs, name: str) -> str:
        return f"{part.name}.{name}" if self._uses[kind, name] > 1 else name

    def node_label(self, estate: DeployedFleets, name: str) -> str:
        fleet, _, number = name.rpartition("-")
        return f"{self.label('fleet', estate, fleet)}-{number}"

    def find_node(self, board: DeployedJobs, place: str, name: str) -> tuple[DeployedFleets, Node] | None:
        """The node that the board knows by this name, unless another machine has replaced it."""
        labels = (
            f"{board.name}.{name}",
            name,
            *(f"{estate.name}.{name}" for estate in self.fleet_components),
        )
        found = (self.nodes[label] for label in labels if label in self.nodes)
        return next((pair for pair in found if pair[1].uid == place), None)

    def _labelled(self, estate: DeployedFleets, node: Node) -> Node:
        fleet = self.label("fleet", estate, node.fleet)
        return replace(node, name=self.node_label(estate, node.name), fleet=fleet)


def _with_pins(node: Node, scheduled: Node | None) -> Node:
    """Schedule may have been the first to reach a new machine."""
    if scheduled is None or node.machine is None:
        return node
    route = with_earlier_pin(node.route, scheduled.route) or scheduled.route
    return replace(node, route=route, facts=node.facts or scheduled.facts)


def current_status(deployed: Deployed, probes: Probes, now: float) -> tuple[list[Node], Outputs]:
    """The stack's outputs as they would be now, with exit codes, ports and events added."""
    nodes = {name: _observed(*pair, probes, now) for name, pair in deployed.nodes.items()}
    runs: dict[str, Run] = {}
    unplaced: dict[str, Unplaced] = {}
    volumes: Outputs = {}
    for board in deployed.job_components:
        found = ((node, deployed.find_node(board, node.uid, node.name)) for node in board.job_plan.nodes)
        at = {node.uid: nodes[pair[1].name] for node, pair in found if pair}
        for job, state in _job_states(board, at, probes, now):
            label = deployed.label("job", board, job)
            if isinstance(state, Run):
                runs[label] = replace(state, job=label)
            else:
                unplaced[label] = state
        volumes |= {deployed.label("volume", board, name): v for name, v in _volumes(board, at).items()}
    listed = sort_nodes(nodes.values())
    job_plan = JobPlan(runs=runs, unplaced=unplaced, busy_blocks=_busy(listed, runs, probes))
    fleets = {deployed.label("fleet", e, fleet) for e in deployed.fleet_components for fleet in e.fleets}
    return listed, {
        "hourly_cost": hourly_cost(listed),
        "fleets": fleet_outputs(fleets, listed, job_plan),
        "volumes": volumes,
        "jobs": _jobs(job_plan),
        "events": [vars(event) for event in _events(deployed, probes)],
    }


def should_probe_for_status(node: Node) -> bool:
    return not node.bare and not status.is_leaving(node)


def _observed(estate: DeployedFleets, node: Node, probes: Probes, now: float) -> Node:
    if not should_probe_for_status(node):
        return node
    probe, timeouts = probes.get(node.uid), estate.desired.timeouts
    return status.update_status(node, probe, owner=estate.owner, version="", timeouts=timeouts, now=now)


def _job_states(
    board: DeployedJobs, at: Mapping[str, Node], probes: Probes, now: float
) -> Iterator[tuple[str, Run | Unplaced]]:
    agenda = board.inputs
    # The ledger finds a fleet's env by the name that the board knows it by.
    nodes = [replace(at[n.uid], fleet=n.fleet) for n in board.job_plan.nodes if n.uid in at]
    ledger = reconcile(
        agenda.jobs,
        board.job_plan.runs,
        nodes,
        probes,
        owner=agenda.owner,
        fleet_envs=agenda.fleet_envs,
        now=now,
    )
    for job in agenda.jobs:
        run, restart = ledger.runs.get(job.name), ledger.restarts.get(job.name)
        if restart:
            reason = f"{restart.cause}, so it starts again at the next `pulumi up`"
            run = replace(restart.ended, reason=reason)
            if not (run.finished or _seen_running(run, at, probes, agenda.owner)):
                yield job.name, Unplaced("pending", reason)
                continue
        if run:
            ranks = (replace(r, node=at[r.place].name) if r.place in at else r for r in run.ranks)
            yield job.name, replace(run, ranks=tuple(ranks))
        else:
            yield job.name, board.job_plan.unplaced.get(job.name, Unplaced("pending", "not placed yet"))


def _seen_running(run: Run, at: Mapping[str, Node], probes: Probes, owner: str) -> bool:
    reports = (report_of(at[rank.place], probes) for rank in run.ranks if rank.place in at)
    tasks = (task for report in reports if report for task in report.tasks)
    return any(task.active and (task.owner, task.job) == (owner, run.job) for task in tasks)


def _volumes(board: DeployedJobs, at: Mapping[str, Node]) -> Outputs:
    mounts = [
        replace(mount, node=at[mount.place].name) for mount in board.job_plan.mounts if mount.place in at
    ]
    devices = {
        (volume, at[place].name): name for (volume, place), name in board.devices.items() if place in at
    }
    job_plan = replace(board.job_plan, nodes=tuple(at.values()), mounts=tuple(mounts))
    return volume_outputs(board.inputs.volumes, board.disks, job_plan, devices)


def _busy(nodes: Sequence[Node], runs: Mapping[str, Run], probes: Probes) -> dict[str, int]:
    """A host that answers has the last word. A silent one is taken to run what it did."""
    busy: Counter[str] = Counter()
    for _, _, rank in Reconciliation(dict(runs)).active_ranks():
        busy[rank.node] += len(rank.share.blocks)
    answering = [node for node in nodes if report_of(node, probes)]
    hosts = hosts_of(answering, Reconciliation(), (), probes, owner="")
    return {**busy, **{host.name: len(busy_blocks(host)) for host in hosts}}


def _jobs(job_plan: JobPlan) -> Outputs:
    jobs = job_outputs(job_plan)
    for name, run in job_plan.runs.items():
        for placement, rank in zip(jobs[name]["placements"], run.ranks, strict=True):
            placement |= {"exit_code": rank.exit_code, "ports": [vars(port) for port in rank.ports]}
    return jobs


def _events(deployed: Deployed, probes: Probes) -> list[Event]:
    owners = {board.inputs.owner for board in deployed.job_components}
    reports = {name: report_of(node, probes) for name, (_, node) in deployed.nodes.items()}
    events = [
        event for name, report in reports.items() if report for event in _host_events(name, report, owners)
    ]
    # A deploy only noted later what the shim has the true time of.
    known = {(event.node, event.text) for event in events}
    for estate in deployed.fleet_components:
        named = (replace(e, node=deployed.node_label(estate, e.node)) for e in estate.capacity_plan.events)
        events += [event for event in named if (event.node, event.text) not in known]
    return sorted(events, key=lambda event: event.at)


def _host_events(node: str, report: HostReport, owners: set[str]) -> Iterator[Event]:
    for number, check in enumerate(report.health_history):
        if number or check.level != "healthy":
            yield Event(
                check.at, node, f"health {check.level}" + (f" ({check.reason})" if check.reason else "")
            )
    for task in report.tasks:
        if task.owner in owners and task.started_at:
            yield Event(task.started_at, node, f"job {task.job} started")
        if task.owner in owners and task.ended_at and not task.active:
            detail = f" ({task.reason})" if task.reason else ""
            yield Event(task.ended_at, node, f"job {task.job} {task.state}{detail}")
