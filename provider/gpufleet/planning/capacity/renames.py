"""Hands a fleet's nodes on to its new name.

A machine's tags and name in its cloud never change, so the plan alone says which fleet it is in now. The plan
also keeps each fleet's former names. That is why `renamed_from` may be dropped, and a rename reverted.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.desired import CloudFleet, DesiredState, HostFleet
from gpufleet.model.nodes import Node

NewNames = Mapping[str, str]  # by the name in the previous plan
T = TypeVar("T")


def new_fleet_names(desired: DesiredState, previous: CapacityPlan) -> dict[str, str]:
    """Returns the fleets that this plan renames. Raises for a `renamed_from` that can't be carried out.

    A fleet that is no longer declared goes to the one that names it in `renamed_from`. Failing that, it goes
    to a new one that has one of its former names, as its own or in `renamed_from`.
    """
    fleets = _fleets(desired)
    in_cloud = {node.fleet: bool(node.offer) for node in (*previous.leaving, *previous.nodes)}
    in_cloud |= dict.fromkeys(previous.fleets, True)
    occupied = {node.fleet for node in (*previous.nodes, *previous.planned)}
    gone = sorted(in_cloud.keys() - {fleet.name for fleet in fleets})
    names = {}
    for fleet in fleets:
        old = fleet.renamed_from
        if old is None or old not in gone:
            continue
        if in_cloud[old] != isinstance(fleet, CloudFleet):
            raise GpufleetError(
                f"fleets.{fleet.name}.renamed_from: only one of {old} and {fleet.name} is a cloud fleet, so "
                "its nodes can't be kept. Remove the key."
            )
        if {old, fleet.name} <= occupied:
            raise GpufleetError(
                f"fleets.{fleet.name}.renamed_from: {old} and {fleet.name} both have nodes, and fleets can't "
                f"be merged. Put {old} back, or remove the key to release its nodes."
            )
        names[old] = fleet.name
    for old in gone:
        heirs = (
            fleet.name
            for former in previous.former_names.get(old, ())
            for fleet in fleets
            if former in (fleet.name, fleet.renamed_from) and in_cloud[old] == isinstance(fleet, CloudFleet)
            if fleet.name not in in_cloud and fleet.name not in names.values()
        )
        if old not in names and (heir := next(heirs, None)):
            names[old] = heir
    return names


def renamed_plan(previous: CapacityPlan, desired: DesiredState, names: NewNames) -> CapacityPlan:
    """Returns the previous plan as if its fleets had had today's names."""
    old_names = {new: old for old, new in names.items()}
    former_names = {}
    for fleet in _fleets(desired):
        old = old_names.get(fleet.name, fleet.name)
        history = dict.fromkeys([old, *previous.former_names.get(old, ()), fleet.renamed_from])
        if formers := tuple(name for name in history if name and name != fleet.name):
            former_names[fleet.name] = formers

    def node_name(name: str) -> str:
        fleet, _, number = name.rpartition("-")
        return f"{names[fleet]}-{number}" if fleet in names else name

    def renamed(node: Node) -> Node:
        if node.fleet not in names:
            return node
        name = node_name(node.name)
        first_name = "" if name == node.holder_name else node.holder_name
        return replace(node, fleet=names[node.fleet], name=name, first_name=first_name)

    def by_new_name(values: Mapping[str, T]) -> dict[str, T]:
        kept = {name: value for name, value in values.items() if name not in names}
        return kept | {names[name]: value for name, value in values.items() if name in names}

    return replace(
        previous,
        nodes=tuple(map(renamed, previous.nodes)),
        planned=tuple(map(renamed, previous.planned)),
        leaving=tuple(map(renamed, previous.leaving)),
        unseen=tuple(map(renamed, previous.unseen)),
        orders={name: replace(order, fleet=name) for name, order in by_new_name(previous.orders).items()},
        fleets=by_new_name(previous.fleets),
        vain_purchases=by_new_name(previous.vain_purchases),
        ordered_with=by_new_name(previous.ordered_with),
        former_names=former_names,
        failures=tuple(replace(each, fleet=names.get(each.fleet, each.fleet)) for each in previous.failures),
        events=tuple(replace(event, node=node_name(event.node)) for event in previous.events),
    )


def renamed_state(before: DesiredState, names: NewNames) -> DesiredState:
    """Returns what the stack last declared under today's names, so that a rename counts as no other edit."""
    return replace(
        before,
        cloud_fleets=tuple(replace(f, name=names.get(f.name, f.name)) for f in before.cloud_fleets),
        host_fleets=tuple(replace(f, name=names.get(f.name, f.name)) for f in before.host_fleets),
    )


def rename_notes(names: NewNames) -> Iterator[str]:
    for old, new in names.items():
        yield f"Fleet {old} is now {new}, and keeps its nodes. Only their records are deleted and created."


def plan_to_remember(plan: CapacityPlan) -> CapacityPlan:
    """Returns what no cloud or host could tell of the plan, were `--replace` to hide it."""

    def kept(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(node for node in nodes if node.fleet in plan.former_names or node.outdated)

    return CapacityPlan(
        nodes=kept(plan.nodes),
        leaving=kept(plan.leaving),
        fleets={name: progress for name, progress in plan.fleets.items() if name in plan.former_names},
        former_names=plan.former_names,
        failures=plan.failures,
    )


def _fleets(desired: DesiredState) -> list[CloudFleet | HostFleet]:
    return [*desired.cloud_fleets, *desired.host_fleets]
