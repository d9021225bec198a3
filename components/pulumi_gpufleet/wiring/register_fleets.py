"""Registers Offers, then each fleet's Launch, placement groups, instances and shims."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import pulumi

from gpufleet.model.access import Keyring, Route
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Account, Ref
from gpufleet.model.desired import CloudFleet
from gpufleet.model.nodes import Node
from gpufleet.model.orders import Order
from gpufleet.planning.capacity.provisioning import nodes_after_launch
from gpufleet.planning.capacity.termination import terminated_by_launch, vacated_regions
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.planning.nodes.routes import known_pins, with_pins
from gpufleet.planning.offers.filter import takes_group
from gpufleet.resources.instance import Instance, InstanceArgs
from gpufleet.resources.launch import Launch, LaunchArgs, LaunchResult
from gpufleet.resources.offers import Offers, OffersArgs
from gpufleet.resources.placement_group import PlacementGroup, PlacementGroupArgs
from gpufleet.resources.support.session import login_only
from pulumi_gpufleet.wiring.context import Context, stack_tag
from pulumi_gpufleet.wiring.registration import child_of, register_planner, result_of

# Returns the parent of a fleet's resources, given its component's kind and its name.
ParentOf = Callable[[str, str], pulumi.Resource]


@dataclass
class RegisteredFleets:
    """The fleets of one component once they are registered, with what their jobs need of them."""

    owner: str
    offers: Offers
    plan: CapacityPlan
    accounts: dict[str, Account]
    keyring: Keyring
    nodes: list[Node] = field(default_factory=list)
    # What each node's jobs depend on, by its name. Its Shim comes last.
    resources: dict[str, list[pulumi.Resource]] = field(default_factory=dict)


async def register_fleets(context: Context, parent_of: ParentOf) -> RegisteredFleets:
    """Registers Offers, awaits its capacity plan, and registers each fleet's resources by that plan."""
    catalog = os.path.relpath(context.catalog) if context.catalog else None
    args = OffersArgs(context.owner, context.desired, context.env_fingerprints, catalog)
    opts = child_of(context.root, context.claim, *context.sources)
    offers, plan = await register_planner(
        lambda file: Offers(context.name, args, opts, keys=context.keyring, decision_file=file), CapacityPlan
    )
    for warning in plan.warnings:
        pulumi.log.warn(warning, context.root)

    pins = known_pins(node.route for node in plan.nodes)
    accounts = {each.account.backend: each.account for each in plan.territories}
    accounts = {name: replace(a, jump=with_pins(Route(a.jump), pins).target) for name, a in accounts.items()}
    fleets = RegisteredFleets(context.owner, offers, plan, accounts, context.keyring)

    work = [
        _register_shims(
            context, fleets, parent_of("ShimDeploy", fleet.name), _nodes_of(fleet.name, plan.nodes)
        )
        for fleet in context.desired.host_fleets
    ]
    # Under a budget, launches run in turn, and each may spend what the others leave.
    budget = _Budget(context.desired.budget, [*plan.nodes, *plan.planned])
    work += [
        _register_cloud_fleet(context, fleets, parent_of("Fleet", f.name), f, budget)
        for f in context.desired.cloud_fleets
    ]
    await asyncio.gather(*work)
    fleets.nodes = sort_nodes(fleets.nodes)
    return fleets


def _nodes_of(fleet: str, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.fleet == fleet]


class _Budget:
    """What is left of the hourly budget, and the lock that makes launches spend it in turn."""

    def __init__(self, cap: float | None, nodes: Sequence[Node]) -> None:
        self.lock = asyncio.Lock() if cap is not None else None
        self.remaining = None if cap is None else cap - sum(node.price for node in nodes)


async def _register_cloud_fleet(
    context: Context, fleets: RegisteredFleets, parent: pulumi.Resource, fleet: CloudFleet, budget: _Budget
) -> None:
    """Registers the fleet's Launch, and then the resources of the nodes that it keeps or buys."""
    async with budget.lock or nullcontext():
        launch, nodes = await _register_launch(context, fleets, parent, fleet, budget)
    timeouts = context.desired.timeouts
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
    await _register_shims(context, fleets, parent, nodes)


def _group_to_reuse(planned: Node, others: Sequence[Node]) -> Ref | None:
    """Returns the placement group that a planned cluster node will join, if that exists already.

    In a preview a new cluster has no group yet. One with the zone and instance type of the old cluster
    gets that one's.
    """

    def location_and_type(node: Node) -> tuple[object, ...]:
        return node.backend, node.zone, node.offer and (node.offer.region, node.offer.instance_type)

    groups = (
        n.machine.group for n in others if n.machine and location_and_type(n) == location_and_type(planned)
    )
    return next(filter(None, groups), None)


async def _register_launch(
    context: Context, fleets: RegisteredFleets, parent: pulumi.Resource, fleet: CloudFleet, budget: _Budget
) -> tuple[Launch, list[Node]]:
    """Registers the fleet's Launch, and returns it with the fleet's nodes after it.

    In a preview, the planned nodes stand for those that it would buy.
    """
    plan = fleets.plan
    kept, planned = _nodes_of(fleet.name, plan.nodes), _nodes_of(fleet.name, plan.planned)
    order = replace(plan.orders.get(fleet.name, Order(fleet.name)), tags={**fleet.tags, **stack_tag()})
    if budget.remaining is not None and planned:
        order = replace(order, spend_limit=round(budget.remaining + sum(node.price for node in planned), 6))
    to_terminate = terminated_by_launch(plan, fleet.name)
    args = LaunchArgs(
        owner=context.owner,
        order=order,
        accounts=fleets.accounts,
        kept=tuple(node.machine.ref for node in kept if node.machine),
        booting=tuple(node for node in kept if node.status == "provisioning"),
        strays=tuple(to_terminate),
        vacated=vacated_regions(plan, to_terminate),
        max_offers=fleet.max_offers,
        timeouts=context.desired.timeouts,
    )
    launch = Launch(
        context.child_name(fleet.name), args, child_of(parent, fleets.offers), keys=context.keyring
    )
    result = await result_of(launch, LaunchResult)
    if result is None:
        return launch, sort_nodes([*kept, *planned])
    # With nothing to buy, the result is an earlier operation's, and must not revive an unreachable node.
    bought = [item for item in result.bought if planned or item.machine.ref in result.awaited]
    nodes = nodes_after_launch(fleet, kept, planned, bought)
    if budget.remaining is not None:
        budget.remaining -= sum(node.price for node in nodes) - sum(node.price for node in (*kept, *planned))
    return launch, nodes


async def _register_shims(
    context: Context, fleets: RegisteredFleets, parent: pulumi.Resource, nodes: Sequence[Node]
) -> None:
    """Adds the nodes to `fleets`, and registers a Shim for each unless all have `shim: false`."""
    fleets.nodes += nodes
    if all(node.bare for node in nodes):
        return
    from gpufleet.resources.shim import Shim, ShimArgs
    from gpufleet.resources.support.shim_access import handle_of, keys_for

    for node in nodes:
        handle = handle_of(node, context.owner, fleets.accounts.get(node.backend), context.desired.timeouts)
        dependencies = fleets.resources.setdefault(node.name, [])
        opts = child_of(parent, fleets.offers, *dependencies, *context.sources)
        keys = keys_for(node.route, context.keyring)
        dependencies.append(
            Shim(context.child_name(node.name), ShimArgs(handle, node.needs_shim), opts, keys=keys)
        )
