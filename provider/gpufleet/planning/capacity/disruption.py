"""Decides which nodes are removed. termination.py says who then terminates each machine, and when.

A node is removed for the first of these reasons that applies. Before jobs are placed (`mark_for_removal`):

1. Its machine was preempted, or ended outside gpufleet, or is off with all of its runs in the archive.
   nodes/status.py and nodes/power.py have already marked these.
2. Its fleet was removed.
3. Its backend or region is no longer in `gpufleet:backends`.
4. It has been unreachable for `timeouts.unreachable`, and the cloud reports it impaired, or it has stopped
   to no purpose (nodes/power.py), or it is a container that is not up, or it has no job while other cloud
   nodes answer. Or it is new and unhealthy, and nobody uses it (failures.py). Or it is drained and empty
   (draining.py).
5. It no longer meets its fleet's spec, as `spec_mismatch` in offers/filter.py defines that. Or it is
   outdated, and its fleet's `on_drift` replaces it now (drift.py).
6. Another machine has its name, which an interrupted `up` can cause. One that was making way goes first.
7. Its fleet is a cluster, and it is not in the cluster's zone, type and placement group.
8. Its fleet has more nodes than `nodes.max`, not counting those that were stopped in the cloud.
9. Its fleet has more nodes than a `nodes.target` that was just lowered, and it is neither busy nor stopped.

Where 6, 8 and 9 leave a choice, `_keep_order` makes it. After jobs are placed:

10. It has had no job or login for `idle_duration`, no waiting job took it, and its fleet can spare it
    (`expired_idle_nodes`).
11. It is one of the user's own hosts, and is no longer listed (`removed_hosts`). No other reason applies to
    those.
12. No job uses it, and it was bought with a container or volumes that stand in the way (making_way.py,
    and before jobs are placed, held_volumes.py).

Reasons 2, 3 and 5 to 8 remove a busy node too, and so does 4 when the cloud reports it impaired or down.
Nothing else removes a node: not an old one's failed health check, another stop, or a new price or stock.
Nodes that go for 3, 5 or 7 await their successors, and 5 and 7 wait for a reservation that starts later
(waiting.py). Nothing is removed from a cloud that could not be asked, nor is a node that has switched off
removed for reasons 2 to 9 before its runs have been read.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.backends import capabilities
from gpufleet.model.capacity import CapacityPlan, FleetProgress
from gpufleet.model.desired import CloudFleet, Job
from gpufleet.model.nodes import Node, report_of
from gpufleet.model.placement import Solution
from gpufleet.model.runs import Run
from gpufleet.planning.capacity.draining import drained_and_empty
from gpufleet.planning.capacity.drift import nodes_to_replace
from gpufleet.planning.capacity.failures import unhealthy_new_nodes
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.making_way import superseded_nodes
from gpufleet.planning.capacity.provisioning import FleetDemand
from gpufleet.planning.capacity.regions import is_configured
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.planning.nodes.power import is_stopped_in_vain
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.planning.offers.filter import spec_mismatch
from gpufleet.text import format_duration

Reasons = dict[str, str]  # why nodes are removed, by uid


def mark_for_removal(
    inputs: CapacityInputs,
    runs: Mapping[str, Run],
    progress: Mapping[str, FleetProgress],
    waiting: Collection[str] = (),
) -> list[Node]:
    """Returns every observed node, with those that go for reasons 2 to 9 marked as terminating.

    The fleets in `waiting` replace no node yet.
    """
    desired = inputs.desired
    by_fleet: dict[str, list[Node]] = {fleet.name: [] for fleet in desired.cloud_fleets}
    nodes = []
    for node in inputs.observation.nodes:
        cannot_be_read = node.unread and node.reachable is False
        is_unknown = cannot_be_read or node.backend in inputs.observation.failed_backends
        if not node.machine or is_leaving(node) or is_unknown:
            nodes.append(node)
        elif node.fleet not in by_fleet:
            nodes.append(_mark(node, "its fleet was removed"))
        elif not is_configured(desired, node.backend, node.machine.ref.region):
            where = f"{node.backend} {node.machine.ref.region}"
            nodes.append(_mark(node, f"{where} is no longer in gpufleet:backends", awaits_successor=True))
        else:
            by_fleet[node.fleet].append(node)
    priorities = _highest_priorities(desired.jobs, runs)
    for fleet in desired.cloud_fleets:
        members = sorted(by_fleet[fleet.name], key=lambda node: _keep_order(node, priorities))
        nodes += sort_nodes(
            _mark_in_fleet(fleet, members, inputs, progress[fleet.name], fleet.name in waiting)
        )
    return nodes


def expired_idle_nodes(
    demands: Sequence[FleetDemand], solution: Solution, inputs: CapacityInputs
) -> dict[str, Node]:
    """Returns the nodes that go for reason 10, marked as terminating, by uid.

    Each fleet keeps its floor, in nodes that are not drained. Unhealthy nodes go first, then the dearest,
    then the highest-numbered.
    """
    taken = {placement.node for placements in solution.placements.values() for placement in placements}
    expired: dict[str, Node] = {}
    for demand in demands:
        fleet, kept = demand.fleet, [node for node in demand.kept if not node.goes_once_empty]
        spare = max(0, len(kept) - demand.floor)
        if fleet.idle_duration is None:
            continue
        limit = 0 if inputs.release_idle else fleet.idle_duration
        idle = [n for n in reversed(kept) if n.name not in taken and _idle_too_long(n, limit, inputs)]
        idle.sort(key=lambda node: (node.health != "failure", -node.price))
        reason = f"idle for over {format_duration(limit)}"
        expired |= {node.uid: _mark(node, reason) for node in idle[:spare]}
    return expired


def removed_hosts(previous: CapacityPlan, nodes: Sequence[Node]) -> list[Node]:
    """Returns the previous plan's nodes that go for reason 11, marked as terminating.

    Only own hosts can be missing from `nodes`, since discovery keeps a machine that is no longer listed.
    """
    listed = {node.uid for node in nodes}
    return [_mark(node, "removed from the stack") for node in previous.nodes if node.uid not in listed]


def _mark_in_fleet(
    fleet: CloudFleet, nodes: Sequence[Node], inputs: CapacityInputs, progress: FleetProgress, waits: bool
) -> list[Node]:
    """Applies reasons 4 to 9 in turn, each to the nodes that are still kept. `nodes` are in keep order."""
    # Each rule comes with whether its nodes await successors.
    rules: list[tuple[Callable[[Sequence[Node]], Reasons], bool]] = [
        (lambda kept: _unreachable(kept, inputs), False),
        (lambda kept: unhealthy_new_nodes(fleet, kept, inputs.previous.failures), False),
        (lambda kept: drained_and_empty(kept, inputs.observation.probes), False),
        (lambda kept: _outside_spec(fleet, kept), True),
        (lambda kept: _outdated(fleet, kept), True),
        (lambda kept: dict.fromkeys(superseded_nodes(inputs, kept), "it was making way for another"), True),
        (_duplicates, False),
        (lambda kept: _outside_cluster(fleet, kept), True),
        (lambda kept: _surplus(fleet, kept, progress), False),
    ]
    over_max = fleet.max is not None and len(nodes) > fleet.max
    kept = [replace(node, was_stopped=node.stopped or (node.was_stopped and over_max)) for node in nodes]
    leaving = []
    for rule, awaits_successor in rules:
        reasons = {} if waits and awaits_successor else rule(kept)
        leaving += [_mark(node, reasons[node.uid], awaits_successor) for node in kept if node.uid in reasons]
        kept = [node for node in kept if node.uid not in reasons]
    return [*kept, *leaving]


def _outside_spec(fleet: CloudFleet, nodes: Sequence[Node]) -> Reasons:
    reasons = {}
    for node in nodes:
        assert node.machine and node.offer
        if mismatch := spec_mismatch(fleet, node.offer, node.machine):
            reasons[node.uid] = f"it no longer meets its fleet's spec: {mismatch}"
    return reasons


def _outdated(fleet: CloudFleet, nodes: Sequence[Node]) -> Reasons:
    return {n.uid: f"it is outdated in {', '.join(n.outdated)}" for n in nodes_to_replace(fleet, nodes)}


def _unreachable(nodes: Sequence[Node], inputs: CapacityInputs) -> Reasons:
    observation, timeout = inputs.observation, inputs.desired.timeouts.unreachable
    others_answer = any(node.reachable and node.machine for node in observation.nodes)
    too_long = f"unreachable for over {format_duration(timeout)}"
    reasons = {}
    for node in nodes:
        if node.unreachable_since is None or inputs.now - node.unreachable_since < timeout:
            continue
        if is_stopped_in_vain(node):
            reasons[node.uid] = f"stopped in the cloud for over {format_duration(timeout)}"
        elif _is_dead_container(node):
            reasons[node.uid] = f"{too_long}, and the cloud reports that its container is not up"
        elif node.ref in observation.impaired:
            reasons[node.uid] = f"{too_long}, and the cloud reports it impaired"
        # Without both of these, the trouble may lie in the deployer's own network.
        elif node.status != "busy" and others_answer:
            reasons[node.uid] = f"{too_long} with no job, while other nodes answer"
    return reasons


def _is_dead_container(node: Node) -> bool:
    """Returns whether the cloud shows a container as still starting, or as unable to start."""
    machine = node.machine
    assert machine
    is_down = machine.state == "pending" or machine.misconfigured
    return is_down and capabilities(machine.ref.backend).containers


def _duplicates(nodes: Sequence[Node]) -> Reasons:
    first: dict[str, Node] = {}
    return {
        node.uid: "a second machine of this name, left by an interrupted run"
        for node in nodes
        if first.setdefault(node.name, node) is not node
    }


def _outside_cluster(fleet: CloudFleet, nodes: Sequence[Node]) -> Reasons:
    """Keeps the set of like nodes that has the most busy ones, or else is the largest."""
    if not fleet.cluster or not nodes:
        return {}
    alike = defaultdict(list)
    for node in nodes:
        assert node.machine
        ref = node.machine.ref
        alike[ref.backend, ref.region, ref.zone, node.machine.offer_key, node.machine.group].append(node)
    cluster = max(alike.values(), key=lambda like: (sum(node.status == "busy" for node in like), len(like)))
    return {n.uid: "it is not in the cluster's zone, type and group" for n in nodes if n not in cluster}


def _surplus(fleet: CloudFleet, nodes: Sequence[Node], progress: FleetProgress) -> Reasons:
    target_lowered = fleet.target_given and progress.target is not None and fleet.target < progress.target
    reasons = {}
    for position, node in enumerate(node for node in nodes if not node.was_stopped):
        if fleet.max is not None and position >= fleet.max:
            reasons[node.uid] = f"the fleet shrinks to {fleet.max}"
        elif target_lowered and position >= fleet.target and node.status != "busy":
            reasons[node.uid] = f"nodes.target is now {fleet.target}"
    return reasons


def _keep_order(node: Node, priorities: Mapping[str, int]) -> tuple[bool, int, bool, bool, int, float]:
    """Returns a sort key that puts the nodes most worth keeping first."""
    assert node.machine
    is_closed = node.reachable is False or node.health == "failure" or bool(node.drain)
    return (
        node.status != "busy",
        -priorities.get(node.uid, 0),
        not node.stopped,  # somebody stopped it to keep its disk
        is_closed,
        node.machine.slot,
        -node.machine.launched_at,
    )


def _highest_priorities(jobs: Sequence[Job], runs: Mapping[str, Run]) -> dict[str, int]:
    """Returns the highest priority among the jobs that hold each node, by uid."""
    priorities = {job.name: job.priority for job in jobs}
    return {
        uid: max(0, *(priorities.get(name, 0) for name in names)) for uid, names in jobs_by_uid(runs).items()
    }


def _idle_too_long(node: Node, limit: int, inputs: CapacityInputs) -> bool:
    """Returns whether the node has been idle for `limit` seconds.

    The host's own clock measures this, so neither skew nor the time between operations matters.
    """
    report = report_of(node, inputs.observation.probes)
    if node.status != "idle":
        return False
    return node.unread if report is None else report.idle_seconds >= limit and not report.has_login


def _mark(node: Node, reason: str, awaits_successor: bool = False) -> Node:
    return replace(node, status="terminating", reason=reason, awaits_successor=awaits_successor)
