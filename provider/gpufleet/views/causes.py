"""Decides whether an `up` would do something, by making the plans that it would make."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan, Observation
from gpufleet.model.cloud import Disk, Machine, Ref
from gpufleet.model.desired import CloudFleet, Job
from gpufleet.model.job_plan import STARTS, JobPlan
from gpufleet.model.nodes import Node, ProbeFailed, Probes, report_of
from gpufleet.model.offers import Offer
from gpufleet.model.runs import RunRecord
from gpufleet.model.waking import WakeReport
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.capacity.regions import accounts_in_use
from gpufleet.planning.capacity.waiting import wait_reasons
from gpufleet.planning.jobs.plan import nodes_to_probe, plan_jobs
from gpufleet.planning.jobs.progress import new_runs_of, nodes_in_use, removals
from gpufleet.planning.nodes import discovery
from gpufleet.planning.nodes.power import is_stopped_in_vain, settings_to_send
from gpufleet.planning.nodes.status import RESTARTED, as_fallen_silent, is_leaving
from gpufleet.planning.offers.filter import OfferSearch
from gpufleet.planning.volumes.discovery import with_disk_users
from gpufleet.text import count_of, format_all_names, format_names
from gpufleet.views.status import Deployed, DeployedFleets, DeployedJobs

SILENCE_SECONDS = 60  # a host that drops for less has only lost its connection
THE_PLAN = "the plan"  # the subject of the fault that hides all other causes

Kind = Literal[
    "lost",  # a node was preempted, or ended outside gpufleet
    "switched-off",  # a node has switched itself off, and is yet to be read and released
    "release",  # a node has been idle or unreachable for too long, or is new and unhealthy
    "buy",  # a fleet is below its `min`, or may buy for a waiting job
    "silent",  # only an `up` can start a cloud node's `timeouts.unreachable`
    "billed",  # a node has stopped, and is billed until it is deallocated
    "back",  # a node answers that the last `up` could not reach
    "shim",  # a node's shim is missing or down
    "permission",  # another node must stay on for `nodes.min`
    "start",
    "queue",  # a job joins a queue, leaves one or moves to another
    "stop",  # a node has tasks that must stop or be removed, such as a failed rank's peers
    "volume",
    "fault",  # the last `up` left something undone, or the next one would fail
]
Search = Callable[[DeployedFleets, CloudFleet, Sequence[Machine]], OfferSearch]


@dataclass(frozen=True)
class Cause:
    """One thing that an `up` would do. It stays equal to itself for as long as it lasts."""

    kind: Kind
    subject: str  # the label of a node, a fleet, a job or a volume, or the name of a resource
    uid: str = ""  # of the node
    detail: str = field(default="", compare=False)
    files: str = field(default="", compare=False)  # the digest of the uploads of a job's new run
    needs_upload: bool = field(default=False, compare=False)  # one of that run's hosts lacks those
    awaits_container: bool = field(default=False, compare=False)  # it is on one that has yet to be bought


@dataclass(frozen=True)
class WatchedState:
    """What the stack's state says."""

    deployed: Deployed
    undone: tuple[str, ...] = ()  # the resources whose last step failed or never ended


@dataclass(frozen=True)
class Listing:
    """What the clouds list of one component."""

    machines: tuple[Machine, ...] = ()
    disks: dict[str, Disk] = field(default_factory=dict)  # by volume
    impaired: frozenset[Ref] = frozenset()
    failed_backends: dict[str, str] = field(default_factory=dict)  # why each could not be asked


@dataclass(frozen=True)
class Reports:
    """What the hosts and the clouds say."""

    probes: Probes
    listings: Mapping[str, Listing]  # by owner
    silent: Collection[str] = ()  # the uids of the hosts that have not answered for SILENCE_SECONDS


def needs_deploy(
    state: WatchedState, reports: Reports, now: float, search: Search, *, release_idle: bool = False
) -> list[Cause]:
    """Returns why an `up` of what is deployed would do something. With `release_idle`, idle is overdue."""
    deployed = state.deployed
    causes = [Cause("fault", name, detail="its last step did not succeed") for name in state.undone]
    plans: list[tuple[DeployedFleets, CapacityPlan]] = []
    try:
        for fleets in deployed.fleet_components:
            inputs = _capacity_inputs(deployed, fleets, reports, now, release_idle)
            plan = _as_launch_leaves_it(plan_capacity(inputs, partial(search, fleets)), fleets)
            plans.append((fleets, plan))
            causes += _node_causes(deployed, fleets, plan, reports)
            causes += _left_out_causes(deployed, fleets, plan)
        for jobs in deployed.job_components:
            causes += _job_causes(deployed, jobs, _job_plan(jobs, plans, reports.probes, now), reports.probes)
    except GpufleetError as error:
        causes.append(Cause("fault", THE_PLAN, detail=str(error)))
    return list(dict.fromkeys(causes))


def may_have_nodes_to_release(deployed: Deployed, reports: Reports, causes: Iterable[Cause]) -> bool:
    """Returns whether a node has yet to go, or might if its cloud and its host could be read."""
    for cause in causes:
        is_unplanned = cause.kind == "fault" and (cause.uid or cause.subject == THE_PLAN)
        if is_unplanned or cause.kind in ("release", "switched-off", "lost"):
            return True
    for fleets in deployed.fleet_components:
        listing = reports.listings[fleets.owner]
        running = {machine.ref for machine in listing.machines if machine.state == "running"}
        for fleet in fleets.desired.cloud_fleets:
            nodes = [node for node in fleets.nodes if node.fleet == fleet.name]
            for node in nodes if fleet.idle_duration is not None and len(nodes) > fleet.min else ():
                # One that is switching off drops before its cloud lists it as stopped.
                may_be_going = _has_just_dropped(node, reports) and node.ref in running
                if node.backend in listing.failed_backends or may_be_going:
                    return True
    return False


def _has_just_dropped(node: Node, reports: Reports) -> bool:
    return isinstance(reports.probes.get(node.uid), ProbeFailed) and node.uid not in reports.silent


def files_on_hosts(causes: Sequence[Cause]) -> tuple[str, ...]:
    """Returns the digests of the uploads that new runs need, and that each of their hosts has."""
    lacking = {cause.files for cause in causes if cause.needs_upload}
    return tuple(sorted({cause.files for cause in causes if cause.files} - lacking))


def is_lost(node: Node) -> bool:
    """Returns whether the node's machine has gone, and neither by gpufleet's doing nor by its own."""
    machine = node.machine
    if node.reason == RESTARTED:
        return True
    return bool(machine and (machine.preempted or discovery.has_ended(machine)) and not machine.switched_off)


def describe(causes: Sequence[Cause]) -> str:
    """Returns the causes in one line."""
    subjects: dict[tuple[Kind, str], list[str]] = {}
    for cause in causes:
        subjects.setdefault((cause.kind, cause.detail), []).append(cause.subject)
    parts = [
        _WORDS[kind].format(format_all_names(names) if len(names) < 1000 else count_of(len(names), "job"))
        + f" ({detail})" * bool(detail)
        for (kind, detail), names in subjects.items()
    ]
    return format_names(parts)


_WORDS: dict[Kind, str] = {
    "lost": "{} lost",
    "switched-off": "{} switched off",
    "release": "{} to release",
    "buy": "fleet {} to grow",
    "silent": "{} unreachable",
    "billed": "{} to deallocate",
    "back": "{} reachable again",
    "shim": "the shim on {} to install",
    "permission": "{} to be told whether it may switch off",
    "start": "{} to start",
    "queue": "{} to deal",
    "stop": "tasks on {} to stop or remove",
    "volume": "volume {} to mount or release",
    "fault": "{} to try again",
}


def _capacity_inputs(
    deployed: Deployed, fleets: DeployedFleets, reports: Reports, now: float, release_idle: bool
) -> CapacityInputs:
    desired = replace(fleets.desired, jobs=_with_readable_files(fleets.desired.jobs))
    jobs = next((each for each in deployed.job_components if each.inputs.owner == fleets.owner), None)
    return CapacityInputs(
        desired,
        fleets.capacity_plan,
        _observation(fleets, reports, now),
        fleets.owner,
        jobs.inputs.fleet_envs if jobs else {},
        now,
        jobs.job_plan.record if jobs else RunRecord(),
        desired,
        release_idle,
    )


def _with_readable_files(jobs: Sequence[Job]) -> tuple[Job, ...]:
    """Returns the jobs as if their files were at hand, since only an `up` can tell whether they are again."""
    return tuple(replace(job, files_error="") if job.files_error else job for job in jobs)


def _observation(fleets: DeployedFleets, reports: Reports, now: float) -> Observation:
    """Returns what Offers would observe."""
    desired, previous, listing = fleets.desired, fleets.capacity_plan, reports.listings[fleets.owner]
    failed = listing.failed_backends

    def offer_of(machine: Machine) -> Offer:
        if offer := next((node.offer for node in fleets.nodes if node.ref == machine.ref), None):
            return offer
        raise GpufleetError(f"the state does not know the machine {machine.name}")

    machines = [*listing.machines, *(n.machine for n in previous.nodes if n.machine and n.backend in failed)]
    nodes = [node for fleet in desired.host_fleets for node in discovery.own_nodes(fleet, previous.nodes)]
    nodes += discovery.cloud_nodes(desired, accounts_in_use(desired, previous), machines, previous, offer_of)
    asked = {node.uid for node in nodes if discovery.should_probe(node) and node.backend not in failed}
    probes = {uid: probe for uid, probe in reports.probes.items() if uid in asked}
    disks = {name: disk for name, disk in previous.disks.items() if disk.ref.backend in failed}
    disks = {
        name: with_disk_users(name, disk, nodes, probes, fleets.owner)
        for name, disk in (disks | listing.disks).items()
    }
    # A node that the last `up` could not start counts as tried, or it would hide its fleet's other causes.
    woken = WakeReport(
        (), {node.uid: node.machine for node in fleets.nodes if node.machine and node.is_off}, now
    )
    # With no version of ours, no shim is outdated. An upgrade is not the watcher's to make.
    return Observation(tuple(nodes), probes, listing.impaired, disks, "", failed, woken=woken)


def _node_causes(
    deployed: Deployed, fleets: DeployedFleets, plan: CapacityPlan, reports: Reports
) -> Iterator[Cause]:
    def cause(kind: Kind, node: Node, detail: str = "") -> Cause:
        return Cause(kind, deployed.node_label(fleets, node.name), node.uid, detail)

    stored = {node.uid: node for node in fleets.nodes}
    misinformed = set(_with_wrong_permission(fleets, plan, reports))
    for node in (*plan.leaving, *plan.nodes):
        before = stored.pop(node.uid, None)
        # An ended machine that the state lacks only lingers in its cloud's listing.
        if node.backend in plan.failed_backends or (before is None and node.status == "terminated"):
            continue
        if node.is_off or (is_leaving(node) and node.machine and node.machine.switched_off):
            yield cause("switched-off", node)
        elif is_leaving(node):
            yield cause("lost" if is_lost(node) else "release", node, node.reason)
        elif before is None:
            yield cause("fault", node, "an `up` that was cut short bought it")
        elif is_stopped_in_vain(node):
            yield from [cause("silent", node)] * (before.unreachable_since != node.unreachable_since)
        elif node.still_billed:
            yield cause("billed", node)
        elif before.reachable is False and (node.reachable or (before.stopped and not node.stopped)):
            yield cause("back", node)
        elif node.needs_shim:
            yield cause("shim", node)
        elif node.uid in misinformed:
            yield cause("permission", node)
        elif node.machine and node.uid in reports.silent and node.unreachable_since is not None:
            yield from [cause("silent", node)] * (before.unreachable_since is None)
    # No plan has seen those that the last `up` bought, so none misses one that is not listed.
    for node in stored.values():
        if not is_leaving(node) and node.backend not in plan.failed_backends:
            yield cause("lost", node, discovery.UNLISTED)
    for fleet in plan.orders:
        yield Cause("buy", deployed.label("fleet", fleets, fleet))


def _left_out_causes(deployed: Deployed, fleets: DeployedFleets, plan: CapacityPlan) -> Iterator[Cause]:
    """Yields the jobs that unhealthy nodes have left no offer. They end once an `up` has marked them."""
    for jobs in (j for j in deployed.job_components if plan.failures and j.inputs.owner == fleets.owner):
        for job, why in plan.unplaced.items():
            before = jobs.job_plan.unplaced.get(job)
            if why.status == "unschedulable" and not (before and before.status == why.status):
                yield Cause("fault", deployed.label("job", jobs, job), detail="its offers are left out")


def _with_wrong_permission(fleets: DeployedFleets, plan: CapacityPlan, reports: Reports) -> Iterator[str]:
    """Yields the uids of the nodes that would gain or lose the permission to switch off."""
    for fleet in fleets.desired.cloud_fleets:
        nodes = [node for node in plan.nodes if node.fleet == fleet.name]
        if any(_has_just_dropped(node, reports) for node in nodes):
            continue
        due = settings_to_send(fleet, nodes, fleets.desired, fleets.owner)
        for node in (node for node in nodes if node.name in due):
            if bool(due[node.name].power_off) != bool(node.settings and node.settings.power_off):
                yield node.uid


def _as_launch_leaves_it(plan: CapacityPlan, fleets: DeployedFleets) -> CapacityPlan:
    """Returns the plan with the nodes that answered their launch no longer taken for booting."""
    answered = {node.ref for node in fleets.nodes if node.ref and node.facts}
    nodes = (as_fallen_silent(node, answered, busy=fleets.desired.jobs_elsewhere) for node in plan.nodes)
    return replace(plan, nodes=tuple(nodes))


def _job_plan(
    jobs: DeployedJobs, plans: Sequence[tuple[DeployedFleets, CapacityPlan]], probes: Probes, now: float
) -> JobPlan:
    """Returns what Schedule would plan once the capacity plans had been carried out."""
    owner, previous = jobs.inputs.owner, jobs.job_plan
    own = [plan for fleets, plan in plans if fleets.owner == owner]
    # A Scheduler's fleet that had no node gets one only for a cause of its own.
    names = {node.fleet for node in (*jobs.inputs.nodes, *previous.nodes)}
    used = own or [p for f, p in plans if f.desired.jobs_elsewhere and not names.isdisjoint(f.fleets)]
    capacity = own[0] if own else CapacityPlan()
    leaving = tuple(node for plan in used for node in plan.leaving if not node.bare)
    inputs = replace(
        jobs.inputs,
        jobs=_with_readable_files(jobs.inputs.jobs),
        nodes=tuple(node for plan in used for node in (*plan.nodes, *plan.planned) if not node.bare),
        leaving=leaving,
        ended=tuple(node.uid for node in leaving if node.status == "terminated"),
        disks=capacity.disks,
        placements=capacity.placements,
        unplaced=capacity.unplaced,
        short_fleets=tuple(fleet for plan in used for fleet in plan.blocked_fleets),
        waits={fleet: why for plan in used for fleet, why in wait_reasons(plan).items()},
        later_fleets=(),
        earlier_fleets=(),
        starting=(),
        failed_backends=tuple(backend for plan in used for backend in plan.failed_backends),
    )
    previous = replace(previous, record=capacity.record) if own else previous
    asked = {node.uid: probes[node.uid] for node in nodes_to_probe(inputs, previous) if node.uid in probes}
    return plan_jobs(inputs, previous, asked, now)


def _job_causes(deployed: Deployed, jobs: DeployedJobs, plan: JobPlan, probes: Probes) -> Iterator[Cause]:
    uploads = {node.uid: report.uploads for node in plan.nodes if (report := report_of(node, probes))}
    new_runs = new_runs_of(plan)
    to_buy = {n.uid for n in plan.nodes if n.workload and n.workload.container and not n.machine}
    for job, change in plan.changes.items():
        if change in (*STARTS, "queue", "move", "dequeue"):
            cause = Cause("start" if change in STARTS else "queue", deployed.label("job", jobs, job))
            if (run := new_runs.get(job)) and run.ranks[0].place in to_buy:
                cause = replace(cause, awaits_container=True)
            if run and run.files:
                is_lacking = any(run.files not in uploads.get(each.place, ()) for each in run.ranks)
                cause = replace(cause, files=run.files, needs_upload=is_lacking)
            yield cause
    in_use = nodes_in_use(plan)
    for node in (*plan.departed, *plan.nodes):
        has_leftovers = (
            node.uid in plan.leftovers and node.uid in in_use and removals(plan, plan, node.uid).due
        )
        if node.uid in plan.stops or has_leftovers:
            found = deployed.find_node(jobs, node.uid, node.name)
            yield Cause("stop", found[1].name if found else node.name, node.uid)
    for mount in (*plan.releases, *(mount for mount in plan.mounts if not mount.ready)):
        label = deployed.label("volume", jobs, mount.volume)
        yield Cause("volume", label, mount.place, awaits_container=mount.place in to_buy)
