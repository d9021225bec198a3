"""What became of the stack's nodes since the last decision, and which of them must go."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.capacity import FleetProgress, Observation
from gpufleet.model.desired import CloudFleet, Timeouts
from gpufleet.model.nodes import Node
from gpufleet.model.runs import Run
from gpufleet.model.tasks import HostReport
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.regions import is_configured
from gpufleet.planning.nodes.discovery import node_order
from gpufleet.planning.nodes.status import is_leaving
from gpufleet.planning.offers.filter import spec_mismatch
from gpufleet.text import format_duration


def mark_for_removal(
    situation: CapacityInputs, runs: Mapping[str, Run], memory: Mapping[str, FleetProgress]
) -> list[Node]:
    wants = situation.wants
    priorities: dict[str, int] = {}
    for job in wants.jobs:
        for rank in runs[job.name].ranks if job.name in runs and not runs[job.name].finished else ():
            priorities[rank.place] = max(priorities.get(rank.place, 0), job.priority)
    live: dict[str, list[Node]] = {fleet.name: [] for fleet in wants.cloud_fleets}
    nodes = []
    for node in situation.observation.nodes:
        if not node.machine or is_leaving(node):
            nodes.append(node)
        elif node.fleet not in live:
            nodes.append(leave(node, "its fleet was removed"))
        elif not is_configured(wants, node.backend, node.machine.ref.region):
            where = f"{node.backend} {node.machine.ref.region}"
            nodes.append(leave(node, f"{where} is no longer in gpufleet:backends"))
        else:
            live[node.fleet].append(node)
    for fleet in wants.cloud_fleets:
        reached = memory[fleet.name].target
        nodes += judge_fleet(
            fleet,
            live[fleet.name],
            situation.observation,
            shrink_to=fleet.target if reached is not None and fleet.target < reached else None,
            priorities=priorities,
            timeouts=wants.timeouts,
            now=situation.now,
        )
    return nodes


def leave(node: Node, reason: str) -> Node:
    return replace(node, status="terminating", reason=reason)


def judge_fleet(
    fleet: CloudFleet,
    nodes: Sequence[Node],
    observation: Observation,
    *,
    shrink_to: int | None,
    priorities: Mapping[str, int],
    timeouts: Timeouts,
    now: float,
) -> list[Node]:
    """The fleet's live nodes, with those that must go marked. Idle ones are judged after jobs are placed.

    `priorities` has the highest priority among the jobs on each busy node, by place.
    """
    others_answer = any(node.reachable and node.machine for node in observation.nodes)
    judged = [_judge(fleet, node, observation, others_answer, timeouts, now) for node in nodes]
    # The most worth keeping come first.
    judged.sort(key=lambda node: _worth(node, priorities))
    staying: dict[str, Node] = {}
    reasons: dict[str, str] = {}
    for node in judged:
        if not is_leaving(node) and staying.setdefault(node.name, node) is not node:
            reasons[node.uid] = "a second machine of this name, left by an interrupted run"
    kept = list(staying.values())
    if fleet.cluster and kept:
        sites = defaultdict(list)
        for node in kept:
            sites[_site(node)].append(node)
        cluster = max(sites.values(), key=lambda site: (sum(n.status == "busy" for n in site), len(site)))
        reasons |= {
            n.uid: "it is not in the cluster's zone, type and group" for n in kept if n not in cluster
        }
        kept = cluster
    shrink_to = shrink_to if fleet.target_given else None
    for position, node in enumerate(kept):
        if fleet.max is not None and position >= fleet.max:
            reasons[node.uid] = f"the fleet shrinks to {fleet.max}"
        elif shrink_to is not None and position >= shrink_to and node.status != "busy" and not node.stopped:
            reasons[node.uid] = f"nodes.target is now {shrink_to}"
    return sorted((leave(n, reasons[n.uid]) if n.uid in reasons else n for n in judged), key=node_order)


def _judge(
    fleet: CloudFleet,
    node: Node,
    observation: Observation,
    others_answer: bool,
    timeouts: Timeouts,
    now: float,
) -> Node:
    assert node.machine and node.offer
    if fault := spec_mismatch(fleet, node.offer, node.machine):
        return leave(node, f"it no longer meets its fleet's spec: {fault}")
    if node.unreachable_since is None or now - node.unreachable_since < timeouts.unreachable:
        return node
    silent = f"unreachable for over {format_duration(timeouts.unreachable)}"
    if node.machine.ref in observation.impaired:
        return leave(node, f"{silent}, and the cloud reports it impaired")
    # Without both of these, the fault may lie in the deployer's own network.
    if node.status != "busy" and others_answer:
        return leave(node, f"{silent} with no job, while other nodes answer")
    return node


def _worth(node: Node, priorities: Mapping[str, int]) -> tuple[bool, int, bool, bool, int, float]:
    assert node.machine
    broken = node.reachable is False or node.health == "failure"
    return (
        node.status != "busy",
        -priorities.get(node.uid, 0),
        not node.stopped,  # somebody stopped it to keep its disk
        broken,
        node.machine.slot,
        -node.machine.launched_at,
    )


def _site(node: Node) -> tuple[object, ...]:
    assert node.machine
    ref = node.machine.ref
    return ref.backend, ref.region, ref.zone, node.machine.offer_key, node.machine.group


def idle_too_long(fleet: CloudFleet, node: Node, report: HostReport | None) -> bool:
    """The host's own clock measures this, so neither skew nor the time between deploys matters."""
    if fleet.idle_duration is None or report is None or node.status != "idle":
        return False
    return report.idle_seconds >= fleet.idle_duration


def expire(fleet: CloudFleet, nodes: Sequence[Node], expired: Collection[str], floor: int) -> list[Node]:
    """The expired nodes that go, so that at least `floor` of `nodes` stay."""
    spare = [node for node in reversed(nodes) if node.uid in expired]
    spare.sort(key=lambda node: (node.health != "failure", -node.price))
    limit = format_duration(fleet.idle_duration or 0)
    return [leave(node, f"idle for over {limit}") for node in spare[: max(0, len(nodes) - floor)]]
