"""Works out a node's status from its machine and its probe. capacity/disruption.py says whether it stays.

The first of these that applies decides:

1. A machine that has ended is terminated, and one that was preempted but has not ended yet is terminating.
   So is a container that has restarted.
2. A stopped machine stays busy if it was, and is otherwise idle. It is not reachable, and times out only
   if it bills until it is terminated, or is a container and so has lost its disk.
3. A host that answers is busy if it has an active task, and is otherwise idle.
4. A machine with no shim is provisioning until it runs, and then idle.
5. A machine that has never answered is provisioning until its time to boot has passed (booting.py).
6. Any other node keeps its status. It is unreachable, unless it is a user's own host that was not probed.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Machine, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.model.hardware import Shape
from gpufleet.model.nodes import Event, Node, NodeStatus, ProbeFailed, ProbeOk, holder
from gpufleet.model.tasks import HostReport
from gpufleet.planning.nodes.booting import boot_seconds
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.planning.nodes.power import SWITCHED_OFF, is_stopped_in_vain
from gpufleet.planning.nodes.routes import is_pinned, with_pinned_key
from gpufleet.shim.version import is_outdated
from gpufleet.text import natural_key

MAX_EVENTS = 200
RESTARTED = "its container has restarted with an empty disk, and shows another host key"
# ECC and firmware take up to this much of the memory that a GPU is sold with.
USABLE_GPU_MEMORY = 0.85


def update_status(
    node: Node,
    probe: ProbeOk | ProbeFailed | None,
    *,
    owner: str,
    version: str,
    timeouts: Timeouts,
    now: float,
) -> Node:
    """Returns the node with its new status. `version` is that of our own shim."""
    machine = node.machine
    node = replace(
        node, registered=False, needs_shim=False, has_tasks=False, has_login=False, awaits_successor=False
    )
    # A cloud may forget why a spot machine stopped, and then take it for preempted.
    if machine and (has_ended(machine) or (machine.preempted and not node.is_off)):
        cause = "preempted" if machine.preempted else "terminated outside gpufleet"
        cause = SWITCHED_OFF if machine.switched_off else cause
        status: NodeStatus = "terminated" if has_ended(machine) else "terminating"
        return replace(node, status=status, reason=with_detail(cause, machine.reason), reachable=None)
    if machine and _has_restarted(machine, probe):
        return replace(node, status="terminating", reason=RESTARTED, reachable=None)
    if machine and node.stopped:
        reason = with_detail("stopped in the cloud, and kept with its disk", machine.reason)
        reason = node.reason if node.unread else reason
        status = "busy" if node.status == "busy" else "idle"
        stopped_since = None
        if is_stopped_in_vain(node):
            state = "is still billed" if node.still_billed else "has lost its disk"
            reason = with_detail(f"stopped in the cloud, and {state}", machine.reason)
            # The time for which it was silent before it stopped does not count.
            stopped_since = (node.was_stopped and node.unreachable_since) or now
        return replace(node, status=status, reason=reason, reachable=False, unreachable_since=stopped_since)
    if isinstance(probe, ProbeOk):
        answered = apply_report(node, probe, owner=owner, version=version)
        return (
            _as_first_contact(answered, probe.report) if machine and not is_pinned(node.route) else answered
        )
    if machine and node.bare:
        node = replace(node, unreachable_since=None)
        if machine.state == "pending":
            return replace(node, status="provisioning", reason="booting")
        return replace(node, status="idle", reason="running, with no shim", reachable=None, health=None)
    if machine and node.facts is None and now - machine.launched_at < boot_seconds(timeouts, machine):
        return replace(node, status="provisioning", reason="booting", reachable=False)
    if machine or probe:
        reason = probe.reason if probe else "it has no address"
        since = now if node.unreachable_since is None else node.unreachable_since
        return replace(node, reason=reason, reachable=False, unreachable_since=since)
    return node


def _has_restarted(machine: Machine, probe: ProbeOk | ProbeFailed | None) -> bool:
    """Returns whether a container has lost its disk, with its shim and its job. Its host key was there."""
    return (
        isinstance(probe, ProbeFailed) and probe.key_changed and capabilities(machine.ref.backend).containers
    )


def apply_report(node: Node, probe: ProbeOk, *, owner: str, version: str) -> Node:
    """Returns the node with the status, facts and health that its host reported."""
    report = probe.report
    shortfall = node.offer and gpu_shortfall(node.offer.shape, report.facts.shape)
    registered = holder(owner, node.holder_name) in report.holders
    jobs = sorted({task.job for task in report.tasks if task.active}, key=natural_key)
    answered = replace(
        node,
        route=probe.route,
        facts=report.facts,
        status="busy" if jobs else "idle",
        reason=f"runs {', '.join(jobs)}" if jobs else _without_a_job(report),
        reachable=True,
        unreachable_since=None,
        health="failure" if shortfall else report.health.level,
        health_reason=with_detail(shortfall, report.health.reason) if shortfall else report.health.reason,
        failed_gpus=() if shortfall else report.health.failed_gpus,
        drain=report.drain,
        registered=registered,
        has_tasks=bool(report.tasks),
        has_login=report.has_login,
        settings=report.settings,
        power_off_error=report.power_off_error,
        unread=False,
        needs_shim=report.service_outdated
        or not (registered and report.shim_running)
        or is_outdated(report.shim_version, version),
    )
    return _with_startup(answered, report) if node.machine else answered


def _without_a_job(report: HostReport) -> str:
    if report.outside_processes:
        return "no job, but outside processes"
    return "no job, but a login" if report.has_login else "no job"


def _as_first_contact(node: Node, report: HostReport) -> Node:
    """Returns the node of a machine that an interrupted `up` bought, and may have given a shim.

    Only a launch pins its key, once it has asked the cloud. Unless it holds work, it can go unread.
    """
    route = node.route and with_pinned_key(node.route, None)
    return replace(node, route=route, registered=node.registered and bool(report.tasks or report.mounts))


def _with_startup(node: Node, report: HostReport) -> Node:
    """Returns a cloud node with its start-up. Its health is not known before that has ended."""
    startup = report.startup
    if startup and node.launched_with:  # its script may have been edited between its purchase and its shim
        settings = {**node.launched_with, "startup_script": startup.digest}
        node = replace(node, launched_with={name: value for name, value in settings.items() if value})
    unchecked = replace(node, health=None, health_reason="", failed_gpus=())
    if not report.holders:
        return replace(unchecked, startup="due", reason="it has no shim yet")
    if startup and startup.state == "running":
        return replace(unchecked, startup="running", reason="it is starting up")
    if startup and startup.script_failed:  # it may have been to install the driver
        return replace(unchecked, startup="failed", health="failure", health_reason=report.health.reason)
    return replace(node, startup=None)


def gpu_shortfall(promised: Shape, found: Shape) -> str | None:
    """Returns how a host's GPUs fall short of what its offer promised, or None if they don't."""
    # TPUs are sold by the core, seen by the chip.
    if not promised.gpus or promised.gpus[0].vendor == "google":
        return None
    gpus = [gpu for gpu in found.gpus if gpu.vendor == promised.gpus[0].vendor] or list(found.gpus)
    # A GPU that a startup script has cut into MIG slices counts once, and no longer shows its memory.
    count = len({gpu.index if gpu.slice_of is None else gpu.slice_of for gpu in gpus})
    if count < len(promised.gpus):
        return f"it has {count} GPUs, and its offer promised {len(promised.gpus)}"
    wanted = promised.gpus[0].memory_mib
    least = min((gpu.memory_mib for gpu in gpus if gpu.slice_of is None), default=wanted)
    if least < wanted * USABLE_GPU_MEMORY:
        return f"it has a GPU of {least} MiB, and its offer promised {wanted} MiB"
    return None


def as_fallen_silent(node: Node, answered: Collection[Ref], *, busy: bool) -> Node:
    """Returns a node that seems to be booting as unreachable, if its machine has `answered` before."""
    if node.ref not in answered or node.status != "provisioning":
        return node
    return replace(
        node, status="busy" if busy else "idle", reason="it answered after its launch, and now does not"
    )


def is_leaving(node: Node) -> bool:
    return node.status in ("terminating", "terminated")


def is_unreachable(node: Node) -> bool:
    """Returns whether the node fails to answer, and is not merely booting."""
    return node.reachable is False and node.status != "provisioning"


def record_events(
    events: Sequence[Event], before: Sequence[Node], after: Sequence[Node], now: float
) -> tuple[Event, ...]:
    """Returns the latest events, with one added for each change of status, reachability or health."""
    old = {node.uid: node for node in before}
    added = []
    for node in after:
        was = old.get(node.uid)
        texts = []
        if is_unreachable(node) and not is_leaving(node):
            if was is None or was.reachable is not False or was.stopped != node.stopped:
                texts.append(f"unreachable: {node.reason}")
        elif was is None or was.status != node.status:
            texts.append(f"{node.status}: {node.reason}")
        if was and was.reachable is False and node.reachable:
            texts.append("reachable: it answers again")
        has_other_gpus = was and was.failed_gpus != node.failed_gpus
        if node.health and (node.health != ((was and was.health) or "healthy") or has_other_gpus):
            texts.append(with_detail(f"health {node.health}", node.health_reason))
        added += [Event(now, node.name, text) for text in texts]
    return (*events, *added)[-MAX_EVENTS:]


def with_detail(text: str, detail: str) -> str:
    return f"{text} ({detail})" if detail else text
