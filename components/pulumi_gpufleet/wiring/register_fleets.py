"""Registers Offers, then each fleet's Launch, placement groups, instances and shims."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import pulumi

from gpufleet.convert.containers import container_of
from gpufleet.model.access import Route
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import STACK_TAG, Account, Container, Ref
from gpufleet.model.desired import CloudFleet
from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node, ProbeFailed
from gpufleet.model.orders import LaunchedNode, Order
from gpufleet.model.runs import RunRecord
from gpufleet.model.tasks import HostTasks
from gpufleet.model.workloads import sells_containers
from gpufleet.planning.capacity.budget import billed_nodes, cost_at_caps
from gpufleet.planning.capacity.held_volumes import sizes_to_grow_to
from gpufleet.planning.capacity.provisioning import may_wait, nodes_after_launch
from gpufleet.planning.capacity.renames import plan_to_remember
from gpufleet.planning.capacity.termination import (
    awaiting_successors,
    nodes_released_first,
    terminated_by_launch,
    terminated_by_offers,
)
from gpufleet.planning.capacity.workloads import ordered_workloads
from gpufleet.planning.nodes.booting import as_launch_left_it, needs_launch
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.planning.nodes.power import settings_to_send
from gpufleet.planning.nodes.routes import known_pins, with_pins
from gpufleet.planning.nodes.status import as_fallen_silent, is_leaving
from gpufleet.planning.offers.filter import takes_group
from gpufleet.resources.instance import Instance, InstanceArgs
from gpufleet.resources.launch import Launch, LaunchArgs, LaunchResult
from gpufleet.resources.offers import Offers, OffersArgs, OffersResult, Remembered
from gpufleet.resources.placement_group import PlacementGroup, PlacementGroupArgs
from gpufleet.resources.support.base import pack
from gpufleet.resources.support.node_handle import NodeHandle, handle_of
from gpufleet.resources.support.session import login_only
from pulumi_gpufleet.wiring.context import Context, stack_tag
from pulumi_gpufleet.wiring.register_wake import register_wake
from pulumi_gpufleet.wiring.registration import child_of, result_of

# Returns the parent of a fleet's resources, given its component's kind and its name.
ParentOf = Callable[[str, str], pulumi.Resource]


@dataclass
class RegisteredFleets:
    """The fleets of one component. Each has its kept nodes at first, and the rest once it is ready."""

    context: Context
    offers: Offers
    plan: CapacityPlan
    accounts: dict[str, Account]
    last_reports: HostTasks  # of the nodes that were vacated for a launch
    ended: set[str]  # the uids of the leaving machines that have been terminated
    nodes_by_fleet: dict[str, list[Node]]
    short: set[str]  # the fleets that have not got all the nodes that they need
    unarchived: tuple[str, ...] = ()  # the uids of the vacated nodes whose runs the archive lacks
    ready: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # by fleet
    # What each node's jobs depend on, by its name. Its Shim comes last.
    resources: dict[str, list[pulumi.Resource]] = field(default_factory=dict)
    missing_to_start: dict[str, tuple[str, ...]] = field(default_factory=dict)  # actions, by backend
    # The volumes that come only with a launch, and their disks, by name.
    volumes: dict[str, pulumi.Resource] = field(default_factory=dict)
    disks: dict[str, Ref] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return sort_nodes(node for nodes in self.nodes_by_fleet.values() for node in nodes)

    def handle(self, node: Node) -> NodeHandle:
        desired = self.context.desired
        return handle_of(
            node, self.context.owner, self.accounts.get(node.backend), desired.timeouts, desired.archive
        )

    @property
    def fleets_that_may_wait(self) -> list[str]:
        """Returns the fleets whose launches may wait for capacity, in this operation or another."""
        desired = self.context.desired
        return [fleet.name for fleet in desired.cloud_fleets if may_wait(fleet, desired.jobs)]

    def is_waiting(self, fleet: str) -> bool:
        """Returns whether the fleet's launch in this operation may wait for capacity."""
        return fleet in self.fleets_that_may_wait and fleet in self.plan.orders


async def register_offers(context: Context, record: RunRecord | None) -> RegisteredFleets:
    """Registers Offers, and awaits its capacity plan. `record` is None if none was ever saved."""
    if archive := context.desired.archive:
        labelled = replace(archive, stack=stack_tag()[STACK_TAG])
        context = replace(context, desired=replace(context.desired, archive=labelled))
    desired, release_idle = context.desired, bool(context.watch and context.watch.release_idle)
    catalog = os.path.relpath(context.catalog) if context.catalog else None
    args = OffersArgs(context.owner, desired, context.env_fingerprints, catalog)
    opts = child_of(context.root, context.claim, *context.sources)
    woken, memory = await register_wake(context), context.memory
    interrupted = memory.was_interrupted and not pulumi.runtime.is_dry_run()
    given = Remembered(
        record, memory.fleets, woken, memory.routes, release_idle, context.files.repos, interrupted
    )
    offers = Offers(context.name, args, opts, keys=context.keyring, given=given)
    plan = await offers.answer(CapacityPlan)
    context.memory.fleets = plan_to_remember(plan)
    for warning in plan.warnings:
        pulumi.log.warn(warning, context.root)
    context.faults.add(context.root, *plan.faults)
    await context.faults.add_from(context.root, offers)
    expected = OffersResult(tuple(node.uid for node in terminated_by_offers(plan, desired)))
    result = await result_of(offers, OffersResult) or expected

    pins = known_pins(node.route for node in plan.nodes)
    accounts = {each.account.backend: each.account for each in plan.territories}
    accounts = {name: replace(a, jump=with_pins(Route(a.jump), pins).target) for name, a in accounts.items()}
    ended = {node.uid for node in plan.leaving if node.status == "terminated" or node.uid in result.ended}
    names = [*(fleet.name for fleet in desired.host_fleets), *(fleet.name for fleet in desired.cloud_fleets)]
    nodes = {name: _nodes_of(name, plan.nodes) for name in names}
    short = set(plan.blocked_fleets)
    return RegisteredFleets(
        context, offers, plan, accounts, result.last_reports, ended, nodes, short, result.unarchived
    )


def start_fleets(fleets: RegisteredFleets, parent_of: ParentOf) -> None:
    """Starts to register each fleet's resources by the capacity plan, and fills `fleets.ready`."""
    desired, plan = fleets.context.desired, fleets.plan
    for host_fleet in desired.host_fleets:
        work = _register_shims(fleets, parent_of("ShimDeploy", host_fleet.name), host_fleet.name)
        fleets.ready[host_fleet.name] = asyncio.ensure_future(work)
    # Under a budget, launches run in turn, and each may spend what the others leave.
    # Replacements go first, since a node that gets no successor bills on.
    budget = _Budget(desired.budget, billed_nodes(plan))
    replacing = {node.fleet for node in awaiting_successors(plan.leaving, plan.orders)}
    for fleet in sorted(
        desired.cloud_fleets, key=lambda f: (fleets.is_waiting(f.name), f.name not in replacing)
    ):
        work = _register_cloud_fleet(fleets, parent_of("Fleet", fleet.name), fleet, budget)
        fleets.ready[fleet.name] = asyncio.ensure_future(work)


def _nodes_of(fleet: str, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.fleet == fleet]


class _Budget:
    """What is left of the hourly budget, and the lock that makes launches spend it in turn."""

    def __init__(self, cap: float | None, nodes: Sequence[Node]) -> None:
        self.lock = asyncio.Lock() if cap is not None else None
        self.remaining = None if cap is None else cap - cost_at_caps(nodes)


async def _register_cloud_fleet(
    fleets: RegisteredFleets, parent: pulumi.Resource, fleet: CloudFleet, budget: _Budget
) -> None:
    """Registers the fleet's Launch, and then the resources of the nodes that it keeps or buys."""
    context = fleets.context
    async with budget.lock or nullcontext():
        launch = await _register_launch(fleets, parent, fleet, budget)
    nodes, timeouts = fleets.nodes_by_fleet[fleet.name], context.desired.timeouts
    groups: dict[Ref | None, pulumi.Resource] = {}
    planned = next((node for node in nodes if node.cluster and not node.machine), None)
    needs_group = bool(planned and planned.offer and takes_group(planned.offer))
    others = [*nodes, *_nodes_of(fleet.name, fleets.plan.leaving)]
    expected_group = _group_to_reuse(planned, others) if planned and needs_group else None
    for node in nodes:
        account = login_only(fleets.accounts[node.backend])
        ref = node.machine.group if node.machine else expected_group
        if (ref or (needs_group and not node.machine)) and ref not in groups:
            suffix = hashlib.sha256(ref.key.encode()).hexdigest()[:8] if ref else "new"
            name = context.child_name(f"{fleet.name}-{suffix}")
            groups[ref] = PlacementGroup(
                name, PlacementGroupArgs(context.owner, account, ref, timeouts), child_of(parent, launch)
            )
        args = InstanceArgs(context.owner, node.name, account, node.ref, timeouts)
        instance = Instance(
            context.child_name(node.name), args, child_of(parent, fleets.offers, launch, groups.get(ref))
        )
        fleets.resources[node.name] = [instance]
    await _register_shims(fleets, parent, fleet.name)
    for node in nodes:
        await fleets.resources[node.name][0].urn.future()


def _group_to_reuse(planned: Node, others: Sequence[Node]) -> Ref | None:
    """Returns the placement group that a planned cluster node will join, if that exists already.

    In a preview a new cluster has no group yet. One with the zone and instance type of the old cluster
    gets that one's, unless the old one was bought under another name.
    """

    def location_and_type(node: Node) -> tuple[object, ...]:
        return node.backend, node.zone, node.offer and (node.offer.region, node.offer.instance_type)

    alike = [n for n in others if location_and_type(n) == location_and_type(planned)]
    groups = (n.machine.group for n in alike if n.machine and not (n.first_name and is_leaving(n)))
    return next(filter(None, groups), None)


async def _register_launch(
    fleets: RegisteredFleets, parent: pulumi.Resource, fleet: CloudFleet, budget: _Budget
) -> Launch:
    """Registers the fleet's Launch, and notes in `fleets` what came of it.

    In a preview, the planned nodes stand for those that it would buy.
    """
    context, plan = fleets.context, fleets.plan
    kept, planned = _nodes_of(fleet.name, plan.nodes), _nodes_of(fleet.name, plan.planned)
    order = replace(plan.orders.get(fleet.name, Order(fleet.name)), tags={**fleet.tags, **stack_tag()})
    if context.watch:  # waiting would hold the lock, and the watcher tries again by itself
        order = replace(order, retry=None)
    if budget.remaining is not None and planned:
        order = replace(order, spend_limit=round(budget.remaining + cost_at_caps(planned), 6))
    volumes = sorted({name for workload in ordered_workloads(order) for name in workload.volumes})
    order = replace(order, disks={name: fleets.disks[name] for name in volumes if name in fleets.disks})
    needs_room = volumes or any(node.offer and node.offer.reservation for node in planned)
    args = LaunchArgs(
        owner=context.owner,
        order=order,
        accounts=fleets.accounts,
        kept=tuple(node.machine.ref for node in kept if node.machine),
        booting=tuple(n for n in kept if needs_launch(n) and n.backend not in plan.failed_backends),
        strays=tuple(terminated_by_launch(plan, fleet.name)),
        release_first=tuple(
            n for n in nodes_released_first(plan) if needs_room and n.uid not in fleets.unarchived
        ),
        renamed=fleet.name in plan.former_names,
        max_offers=fleet.max_offers,
        timeouts=context.desired.timeouts,
        archive=context.desired.archive,
        sizes_gb=sizes_to_grow_to([v for v in context.desired.volumes if v.name in volumes], plan.disks),
    )
    opts = child_of(parent, fleets.offers, *fleets.volumes.values())  # so machines are deleted before disks
    payload = _containers_of(order, fleets)
    launch = Launch(context.child_name(fleet.name), args, opts, keys=context.keyring, payload=payload)
    failed = await context.faults.add_from(context.root, launch)
    result = await result_of(launch, LaunchResult) or (LaunchResult() if failed else None)
    to_end = {node.uid for node in (*args.strays, *args.release_first)}
    if result is None:
        fleets.ended |= to_end
        fleets.nodes_by_fleet[fleet.name] = sort_nodes([*kept, *planned])
        return launch
    # With nothing to buy, the result is an earlier operation's, and must not revive an unreachable node.
    awaited = {node.ref for node in args.booting}.intersection(result.awaited)
    bought = [item for item in result.bought if planned or item.machine.ref in awaited]
    # Offers has not heard from a node that was bought by the last `up`, and takes its silence for a boot.
    answered = {item.machine.ref for item in result.bought if item.facts and item not in bought}
    kept = [as_fallen_silent(node, answered, busy=context.desired.jobs_elsewhere) for node in kept]
    fleets.ended |= to_end.intersection(result.ended)
    nodes = nodes_after_launch(fleet, kept, planned, bought, order)
    fleets.nodes_by_fleet[fleet.name] = nodes = _as_started_up(context, nodes, result, bought)
    billed = list(nodes)
    if len(nodes) < len(kept) + len(planned):
        fleets.short.add(fleet.name)
        if not failed and len(nodes) < fleet.min <= len(kept) + len(planned):  # its order had several images
            text = f"Fleet {fleet.name} has {len(nodes)} of the {fleet.min} nodes that it needs."
            context.faults.add(context.root, text)
        billed += [n for n in awaiting_successors(plan.leaving, [fleet.name]) if n.uid not in fleets.ended]
    if budget.remaining is not None:
        budget.remaining -= cost_at_caps(billed) - cost_at_caps((*kept, *planned))
    return launch


def _containers_of(order: Order, fleets: RegisteredFleets) -> str | None:
    """Returns the order's containers as a prop, or None in a stack that has no cloud of containers.

    It is there even when empty, since a step that fails keeps the old one, which must stay secret.
    """
    regions = (*fleets.plan.territories, *fleets.plan.retiring, *fleets.plan.abandoned)
    if not any(sells_containers(each.account.backend) for each in regions):
        return None
    context, placed = fleets.context, fleets.plan.placements
    # Jobs with one digest may differ in their passwords, and that of a job which is about to start counts.
    jobs = {job.container_digest: job for job in sorted(context.desired.jobs, key=lambda j: j.name in placed)}
    containers = {
        digest: container_of(context.programs[base_name(jobs[digest].name)])
        if digest in jobs
        else context.default_container
        for digest in sorted({workload.container for workload in ordered_workloads(order)} - {""})
    }
    return pack(containers, dict[str, Container])


def _as_started_up(
    context: Context, nodes: Sequence[Node], result: LaunchResult, fresh: Sequence[LaunchedNode]
) -> list[Node]:
    """Returns the nodes as their launch has left them, and warns of those that it has not finished with."""
    items, after = {item.machine.ref: item for item in result.bought}, []
    for node in nodes:
        item = items.get(node.ref) if node.ref else None
        after.append(as_launch_left_it(node, item, item in fresh, result.unready.get(node.uid, "")))
        if node.reachable and not after[-1].reachable:
            _warn_unreachable(context, after[-1])
    return after


def _warn_unreachable(context: Context, node: Node) -> None:
    pulumi.log.warn(f"{node.name} is unreachable, and gets no new jobs: {node.reason}", context.root)


async def _register_shims(fleets: RegisteredFleets, parent: pulumi.Resource, fleet: str) -> None:
    """Registers a Shim for each of the fleet's nodes, and marks as unreachable those where it fails."""
    context, nodes = fleets.context, fleets.nodes_by_fleet[fleet]
    if all(node.bare for node in nodes):
        return
    from gpufleet.resources.shim import Reported, Shim, ShimAnswer, ShimArgs
    from gpufleet.resources.support.shim_access import keys_for

    desired = context.desired
    cloud_fleet = next((each for each in desired.cloud_fleets if each.name == fleet), None)
    settings = settings_to_send(cloud_fleet, nodes, desired, context.owner) if cloud_fleet else {}

    async def with_shim(node: Node) -> Node:
        handle = fleets.handle(node)
        dependencies = fleets.resources.setdefault(node.name, [])
        opts = child_of(parent, fleets.offers, *dependencies, *context.sources)
        keys = keys_for(node.route, context.keyring)
        args = ShimArgs(handle, node.needs_shim, settings.get(node.name))
        shim = Shim(
            context.child_name(node.name),
            args,
            opts,
            keys=keys,
            given=Reported(node.settings, pulumi.runtime.is_dry_run()),
        )
        dependencies.append(shim)
        if (answer := await shim.answer(ShimAnswer)).missing_to_start:
            fleets.missing_to_start[node.backend] = answer.missing_to_start
        if await context.faults.add_from(context.root, shim):
            return replace(node, reachable=False, reason="its shim could not be installed")
        if (args.install or answer.configures) and (failure := await result_of(shim, ProbeFailed)):
            node = replace(node, reachable=False, reason=failure.reason)
            _warn_unreachable(context, node)
        return node

    fleets.nodes_by_fleet[fleet] = await asyncio.gather(*map(with_shim, nodes))
