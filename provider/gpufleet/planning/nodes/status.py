"""A node's status, and whether it stays: a function of its spec, what was observed and the time."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.capacity import Observation
from gpufleet.model.desired import CloudFleet, Timeouts
from gpufleet.model.hardware import Shape
from gpufleet.model.nodes import Answer, Event, Node, NodeStatus, Silence, holder
from gpufleet.model.tasks import HostReport
from gpufleet.planning.nodes.discovery import has_ended, node_order
from gpufleet.planning.offers.filter import unmet
from gpufleet.text import span_of_time

MAX_EVENTS = 200
# ECC and firmware take up to this much of the memory that a GPU is sold with.
USABLE_GPU_MEMORY = 0.85


def observed(
    node: Node, sighting: Answer | Silence | None, *, owner: str, version: str, timeouts: Timeouts, now: float
) -> Node:
    machine = node.machine
    node = replace(node, registered=False, needs_shim=False)
    if machine and (has_ended(machine) or machine.preempted):
        cause = "preempted" if machine.preempted else "terminated outside gpufleet"
        status: NodeStatus = "terminated" if has_ended(machine) else "terminating"
        return replace(node, status=status, reason=_with_detail(cause, machine.reason), reachable=None)
    if machine and node.stopped:
        reason = _with_detail("stopped in the cloud, and kept with its disk", machine.reason)
        status = "busy" if node.status == "busy" else "idle"
        return replace(node, status=status, reason=reason, reachable=False, unreachable_since=None)
    if isinstance(sighting, Answer):
        return answered(node, sighting, owner=owner, version=version)
    if machine and node.bare:
        if machine.state == "pending":
            return replace(node, status="provisioning", reason="booting")
        return replace(node, status="idle", reason="running, with no shim", reachable=None, health=None)
    if machine and node.facts is None and now - machine.launched_at < timeouts.boot:
        return replace(node, status="provisioning", reason="booting", reachable=False)
    if machine or sighting:
        reason = sighting.reason if sighting else "it has no address"
        since = now if node.unreachable_since is None else node.unreachable_since
        return replace(node, reason=reason, reachable=False, unreachable_since=since)
    return node


def answered(node: Node, answer: Answer, *, owner: str, version: str) -> Node:
    report = answer.report
    shortfall = node.offer and gpu_shortfall(node.offer.shape, report.facts.shape)
    registered = holder(owner, node.name) in report.holders
    jobs = sorted({task.job for task in report.tasks if task.active})
    return replace(
        node,
        route=answer.route,
        facts=report.facts,
        status="busy" if jobs else "idle",
        reason=f"runs {', '.join(jobs)}" if jobs else "no job",
        reachable=True,
        unreachable_since=None,
        health="failure" if shortfall else report.health.level,
        health_reason=shortfall or report.health.reason,
        registered=registered,
        needs_shim=not (registered and report.shim_running and report.shim_version == version),
    )


def gpu_shortfall(promised: Shape, found: Shape) -> str | None:
    if (
        not promised.gpus or promised.gpus[0].vendor == "google"
    ):  # TPUs are sold by the core, seen by the chip
        return None
    if len(found.gpus) < len(promised.gpus):
        return f"it has {len(found.gpus)} GPUs, and its offer promised {len(promised.gpus)}"
    least, wanted = min(gpu.memory_mib for gpu in found.gpus), promised.gpus[0].memory_mib
    if least < wanted * USABLE_GPU_MEMORY:
        return f"it has a GPU of {least} MiB, and its offer promised {wanted} MiB"
    return None


def leave(node: Node, reason: str) -> Node:
    return replace(node, status="terminating", reason=reason)


def is_leaving(node: Node) -> bool:
    return node.status in ("terminating", "terminated")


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
            reasons[node.place] = "a second machine of this name, left by an interrupted run"
    kept = list(staying.values())
    if fleet.cluster and kept:
        sites = defaultdict(list)
        for node in kept:
            sites[_site(node)].append(node)
        cluster = max(sites.values(), key=lambda site: (sum(n.status == "busy" for n in site), len(site)))
        reasons |= {
            n.place: "it is not in the cluster's zone, type and group" for n in kept if n not in cluster
        }
        kept = cluster
    shrink_to = shrink_to if fleet.target_given else None
    for position, node in enumerate(kept):
        if fleet.max is not None and position >= fleet.max:
            reasons[node.place] = f"the fleet shrinks to {fleet.max}"
        elif shrink_to is not None and position >= shrink_to and node.status != "busy" and not node.stopped:
            reasons[node.place] = f"nodes.target is now {shrink_to}"
    return sorted((leave(n, reasons[n.place]) if n.place in reasons else n for n in judged), key=node_order)


def _judge(
    fleet: CloudFleet,
    node: Node,
    observation: Observation,
    others_answer: bool,
    timeouts: Timeouts,
    now: float,
) -> Node:
    assert node.machine and node.offer
    if fault := unmet(fleet, node.offer, node.machine):
        return leave(node, f"it no longer meets its fleet's spec: {fault}")
    if node.unreachable_since is None or now - node.unreachable_since < timeouts.unreachable:
        return node
    silent = f"unreachable for over {span_of_time(timeouts.unreachable)}"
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
        -priorities.get(node.place, 0),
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
    spare = [node for node in reversed(nodes) if node.place in expired]
    spare.sort(key=lambda node: (node.health != "failure", -node.price))
    limit = span_of_time(fleet.idle_duration or 0)
    return [leave(node, f"idle for over {limit}") for node in spare[: max(0, len(nodes) - floor)]]


def history(
    events: Sequence[Event], before: Sequence[Node], after: Sequence[Node], now: float
) -> tuple[Event, ...]:
    """Adds an event for each change of status, reachability or health."""
    old = {node.place: node for node in before}
    added = []
    for node in after:
        was = old.get(node.place)
        texts = []
        if node.reachable is False and node.status != "provisioning" and not is_leaving(node):
            if was is None or was.reachable is not False or was.stopped != node.stopped:
                texts.append(f"unreachable: {node.reason}")
        elif was is None or was.status != node.status:
            texts.append(f"{node.status}: {node.reason}")
        if was and was.reachable is False and node.reachable:
            texts.append("reachable: it answers again")
        if node.health and node.health != ((was and was.health) or "healthy"):
            texts.append(_with_detail(f"health {node.health}", node.health_reason))
        added += [Event(now, node.name, text) for text in texts]
    return (*events, *added)[-MAX_EVENTS:]


def _with_detail(text: str, detail: str) -> str:
    return f"{text} ({detail})" if detail else text
