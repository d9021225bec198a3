"""Offers, then each fleet's Launch, placement group, instances and shims."""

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
from pulumi_gpufleet.wiring.context import Setup, stack_tag
from pulumi_gpufleet.wiring.registration import decided, result_of, under

# The parent of a fleet's resources, given its component's kind and its name.
Parents = Callable[[str, str], pulumi.Resource]


@dataclass
class Capacity:
    owner: str
    offers: Offers
    decision: CapacityPlan
    accounts: dict[str, Account]
    keyring: Keyring
    nodes: list[Node] = field(default_factory=list)
    resources: dict[str, list[pulumi.Resource]] = field(default_factory=dict)  # what a node's jobs depend on


async def provide(setup: Setup, parents: Parents) -> Capacity:
    catalog = os.path.relpath(setup.catalog) if setup.catalog else None
    args = OffersArgs(setup.owner, setup.wants, setup.env_fingerprints, catalog)
    opts = under(setup.root, setup.claim, *setup.sources)
    offers, decision = await decided(
        lambda box: Offers(setup.name, args, opts, keys=setup.keyring, decision_file=box), CapacityPlan
    )
    for warning in decision.warnings:
        pulumi.log.warn(warning, setup.root)

    pins = known_pins(node.route for node in decision.nodes)
    accounts = {territory.account.backend: territory.account for territory in decision.territories}
    accounts = {name: replace(a, jump=with_pins(Route(a.jump), pins).target) for name, a in accounts.items()}
    capacity = Capacity(setup.owner, offers, decision, accounts, setup.keyring)

    work = [
        _deploy_shims(setup, capacity, parents("ShimDeploy", fleet.name), _of(fleet.name, decision.nodes))
        for fleet in setup.wants.host_fleets
    ]
    # Under a budget, launches run in turn, and each may spend what the others leave.
    budget = _Budget(setup.wants.budget, [*decision.nodes, *decision.planned])
    work += [
        _cloud_fleet(setup, capacity, parents("Fleet", f.name), f, budget) for f in setup.wants.cloud_fleets
    ]
    await asyncio.gather(*work)
    capacity.nodes = sort_nodes(capacity.nodes)
    return capacity


def _of(fleet: str, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.fleet == fleet]


class _Budget:
    def __init__(self, cap: float | None, nodes: Sequence[Node]) -> None:
        self.turn = asyncio.Lock() if cap is not None else None
        self.spare = None if cap is None else cap - sum(node.price for node in nodes)


async def _cloud_fleet(
    setup: Setup, capacity: Capacity, parent: pulumi.Resource, fleet: CloudFleet, budget: _Budget
) -> None:
    async with budget.turn or nullcontext():
        launch, nodes = await _launch(setup, capacity, parent, fleet, budget)
    timeouts = setup.wants.timeouts
    groups: dict[Ref | None, pulumi.Resource] = {}
    # In preview a new cluster has no group yet. One in the place of the old cluster gets that one's.
    planned = next((node for node in nodes if node.cluster and not node.machine), None)
    needs_group = bool(planned and planned.offer and takes_group(planned.offer))
    others = [*nodes, *_of(fleet.name, capacity.decision.leaving)]
    expected = _group_beside(planned, others) if planned and needs_group else None
    for node in nodes:
        account = login_only(capacity.accounts[node.backend])
        ref = node.machine.group if node.machine else expected
        if (ref or (needs_group and not node.machine)) and ref not in groups:
            suffix = hashlib.sha256(ref.id.lower().encode()).hexdigest()[:8] if ref else "new"
            name = setup.child(f"{fleet.name}-{suffix}")
            groups[ref] = PlacementGroup(
                name, PlacementGroupArgs(setup.owner, account, ref, timeouts), under(parent, launch)
            )
        args = InstanceArgs(setup.owner, node.name, account, node.ref, timeouts)
        instance = Instance(
            setup.child(node.name), args, under(parent, capacity.offers, launch, groups.get(ref))
        )
        capacity.resources[node.name] = [instance]
    await _deploy_shims(setup, capacity, parent, nodes)


def _group_beside(planned: Node, others: Sequence[Node]) -> Ref | None:
    def site(node: Node) -> tuple[object, ...]:
        return node.backend, node.zone, node.offer and (node.offer.region, node.offer.instance_type)

    groups = (n.machine.group for n in others if n.machine and site(n) == site(planned))
    return next(filter(None, groups), None)


async def _launch(
    setup: Setup, capacity: Capacity, parent: pulumi.Resource, fleet: CloudFleet, budget: _Budget
) -> tuple[Launch, list[Node]]:
    decision = capacity.decision
    kept, planned = _of(fleet.name, decision.nodes), _of(fleet.name, decision.planned)
    order = replace(decision.orders.get(fleet.name, Order(fleet.name)), tags={**fleet.tags, **stack_tag()})
    if budget.spare is not None and planned:
        order = replace(order, spend_limit=round(budget.spare + sum(node.price for node in planned), 6))
    strays = terminated_by_launch(decision, fleet.name)
    args = LaunchArgs(
        owner=setup.owner,
        order=order,
        accounts=capacity.accounts,
        kept=tuple(node.machine.ref for node in kept if node.machine),
        booting=tuple(node for node in kept if node.status == "provisioning"),
        strays=tuple(strays),
        vacated=vacated_regions(decision, strays),
        max_offers=fleet.max_offers,
        timeouts=setup.wants.timeouts,
    )
    launch = Launch(setup.child(fleet.name), args, under(parent, capacity.offers), keys=setup.keyring)
    delivery = await result_of(launch, LaunchResult)
    if delivery is None:
        return launch, sort_nodes([*kept, *planned])
    # With nothing to buy, the delivery is an earlier run's, and must not revive a node that fell silent.
    bought = [item for item in delivery.bought if planned or item.machine.ref in delivery.awaited]
    nodes = nodes_after_launch(fleet, kept, planned, bought)
    if budget.spare is not None:
        budget.spare -= sum(node.price for node in nodes) - sum(node.price for node in (*kept, *planned))
    return launch, nodes


async def _deploy_shims(
    setup: Setup, capacity: Capacity, parent: pulumi.Resource, nodes: Sequence[Node]
) -> None:
    capacity.nodes += nodes
    if all(node.bare for node in nodes):
        return
    from gpufleet.resources.shim import Shim, ShimArgs
    from gpufleet.resources.support.shim_access import handle_of, keys_for

    for node in nodes:
        address = handle_of(node, setup.owner, capacity.accounts.get(node.backend), setup.wants.timeouts)
        needs = capacity.resources.setdefault(node.name, [])
        opts = under(parent, capacity.offers, *needs, *setup.sources)
        keys = keys_for(node.route, setup.keyring)
        needs.append(Shim(setup.child(node.name), ShimArgs(address, node.needs_shim), opts, keys=keys))
