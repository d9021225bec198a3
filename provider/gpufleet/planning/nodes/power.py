"""Decides which nodes may switch themselves off, and what becomes of one that has.

A node above its fleet's `nodes.min` gets the permission, if it can end its own bill and that loses no run.
The shim decides when to use it (shim/power_off.py). The next `up` starts such a node before it plans, unless
all of its runs are in a bucket. Until it has been read, its runs have `ended` and are never started again.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Machine
from gpufleet.model.desired import CloudFleet, DesiredState
from gpufleet.model.node_settings import Bucket, NodeSettings, PowerOff, PowerOffMethod
from gpufleet.model.nodes import Node
from gpufleet.model.waking import WakeReport
from gpufleet.planning.nodes.booting import boot_seconds
from gpufleet.text import natural_key

Obstacle = Literal["cloud", "tpu", "no-identity", "no-bucket", "no-start"]

SWITCHED_OFF = "it switched itself off"
_SHUTDOWN_SECONDS = 600  # at most, from a node's last act until its cloud counts it as stopped


def switches_off(fleet: CloudFleet) -> bool:
    """Returns whether the fleet can have nodes that may switch themselves off."""
    return fleet.shim and fleet.idle_duration is not None and fleet.min != fleet.max


def identity_of(node: Node, fleet: CloudFleet, desired: DesiredState) -> str:
    """Returns the identity that a cloud node has, or will be bought with."""
    if node.machine:
        return node.machine.node_identity
    of_accounts = {account.backend: account.node_identity for account in desired.accounts}
    return fleet.node_identities.get(node.backend) or of_accounts.get(node.backend, "")


def bucket_of(node: Node, fleet: CloudFleet, desired: DesiredState) -> Bucket | None:
    """Returns the archive, if the node's identity can reach it."""
    archive, scheme = desired.archive, capabilities(node.backend).bucket_scheme
    if archive and scheme and archive.location.startswith(scheme):
        bucket = Bucket(archive.location, archive.max_run_mib, archive.stack)
        return bucket if identity_of(node, fleet, desired) else None
    return None


def power_off_method(backend: str, spot: bool) -> PowerOffMethod:
    """Returns how a machine would end its own bill. Its cloud must have a way."""
    cloud = capabilities(backend)
    return "deallocate" if cloud.deallocates else "terminate" if spot and not cloud.stops_spot else "stop"


def _method_of(node: Node) -> PowerOffMethod:
    return power_off_method(node.backend, bool(node.offer and node.offer.spot))


def can_stop(node: Node) -> bool:
    """Returns whether the node's cloud can stop it, and keep its disk."""
    return _cloud_stops(node) and _method_of(node) != "terminate" and not _is_tpu(node)


def _cloud_stops(node: Node) -> bool:
    return capabilities(node.backend).switches_off


def is_stopped_in_vain(node: Node) -> bool:
    """Returns whether the node has stopped, and either bills until it is terminated or has lost its disk."""
    if not node.stopped or _cloud_stops(node):
        return False
    return node.still_billed or capabilities(node.backend).containers


def _is_tpu(node: Node) -> bool:
    return any(gpu.vendor == "google" for gpu in (node.offer.shape.gpus if node.offer else ()))


def obstacle_to(
    node: Node, fleet: CloudFleet, desired: DesiredState, cannot_start: Collection[str] = ()
) -> Obstacle | None:
    """Returns why the node can't switch itself off. Our credentials can't start a node in `cannot_start`."""
    if not _cloud_stops(node):
        return "cloud"
    method = _method_of(node)
    if _is_tpu(node):
        return "tpu"
    if method == "deallocate" and not identity_of(node, fleet, desired):
        return "no-identity"
    if bucket_of(node, fleet, desired):
        return None
    return "no-bucket" if method == "terminate" else "no-start" if node.backend in cannot_start else None


def above_minimum(fleet: CloudFleet, nodes: Sequence[Node], desired: DesiredState) -> list[Node]:
    """Returns the nodes that the fleet can spare. Those that can't switch off anyway make up its `min`.

    One that does not answer comes last, since it may have the permission, which can't be taken from it.
    """

    def keep_order(node: Node) -> tuple[object, ...]:
        can_go = not obstacle_to(node, fleet, desired)
        is_silent = node.reachable is False and node.status != "provisioning"
        is_closed = node.health == "failure" or bool(node.drain)
        return can_go, is_silent, is_closed, node.price, natural_key(node.name)

    placed = sorted((node for node in nodes if not node.is_off), key=keep_order)
    return placed[fleet.min :] if switches_off(fleet) else []


def settings_to_send(
    fleet: CloudFleet, nodes: Sequence[Node], desired: DesiredState, owner: str
) -> dict[str, NodeSettings]:
    """Returns the settings of each of the fleet's nodes that answers and has or needs any, by its name.

    They take for granted that the node can be started again, which the Shim resource checks.
    """
    spare, by_name = {node.name for node in above_minimum(fleet, nodes, desired)}, {}
    for node in nodes:
        if node.machine and node.reachable:
            blank = NodeSettings(owner, node.machine.ref)
            settings = replace(
                blank, identity=node.machine.node_identity, bucket=bucket_of(node, fleet, desired)
            )
            if node.name in spare and not obstacle_to(node, fleet, desired):
                method = _method_of(node)
                seconds = boot_seconds(desired.timeouts, node.machine)
                permission = PowerOff(
                    method, fleet.idle_duration or 0, seconds, can_wake=method != "terminate"
                )
                settings = replace(settings, power_off=permission)
            if node.settings or settings != blank:
                by_name[node.name] = settings
    return by_name


def may_switch_off(node: Node, desired: DesiredState) -> bool:
    """Returns whether the node had the permission when it last answered, or may have got it by `desired`."""
    if not (node.offer and _cloud_stops(node)):
        return False
    fleets = (fleet.name for fleet in desired.cloud_fleets if switches_off(fleet))
    return bool(node.settings and node.settings.power_off) or node.fleet in fleets


def to_deallocate(nodes: Sequence[Node], failed_backends: Collection[str]) -> list[Node]:
    """Returns the nodes that an `up` deallocates, so that only their disks bill."""
    return [n for n in nodes if n.still_billed and _cloud_stops(n) and n.backend not in failed_backends]


def needs_waking(node: Node, machine: Machine) -> bool:
    """Returns whether a node that may switch off has done so. One that a person has stopped stays so."""
    return machine.state == "stopped" and (machine.switched_off or node.unread)


def is_of_last_stop(noted_at: float, machine: Machine) -> bool:
    """Returns whether the note that a machine wrote as it switched off is about the stop that it is in."""
    if machine.stopped_at is None:  # AWS doesn't tell, but counts each start as a launch
        return machine.switched_off and noted_at > machine.launched_at
    return machine.switched_off and abs(machine.stopped_at - noted_at) < _SHUTDOWN_SECONDS


def as_stopped_unarchived(node: Node) -> Node:
    """Returns a node that was stopped in place of its release, since the archive lacks some of its runs."""
    assert node.machine
    machine, reason = replace(node.machine, state="stopped"), "it is off, until its runs can be archived"
    return replace(node, machine=machine, reason=reason, reachable=False, unread=True)


def as_found_off(node: Node, woken: WakeReport) -> Node:
    """Returns a node that is off with runs that no `up` has read, with what this one has done about that."""
    machine = node.machine
    assert machine
    if node.uid in woken.archived:
        reason = f"{SWITCHED_OFF}, and its runs are in the archive"
        return replace(node, status="terminating", reason=reason, unread=False)
    if woken.started_at is not None or node.uid not in woken.found_off:
        reason = "it is off, and its runs have not been read"
        return replace(node, status="idle", reason=reason, unread=True, was_stopped=False)
    machine, reason = replace(machine, state="pending"), "it is off, and is started to be read"
    return as_unread_and_on(replace(node, machine=machine, reason=reason, reachable=None))


def as_unread_and_on(node: Node) -> Node:
    """Returns a node that is on again and has not answered. Its release must read it first, or stop it."""
    return replace(node, status="idle", unread=True, was_stopped=False, registered=True, has_tasks=True)
