"""Waits for all of a launch's nodes to boot, and gives up on those that don't."""

import math
from dataclasses import replace
from functools import partial

from gpufleet.clock import poll_pause
from gpufleet.clouds.errors import (
    AccessDenied,
    CloudError,
    InUse,
    NoCapacity,
    NoQuota,
    OfferRefused,
    OutcomeUnknown,
    Throttled,
)
from gpufleet.clouds.launch.host_keys import KEY_SECONDS, WrongKey
from gpufleet.clouds.launch.rollback import terminate_machines, terminate_nodes
from gpufleet.clouds.launch.state import VISIBLE_SECONDS, CloudRegion, LaunchState, PendingNode, cloud_region
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Machine
from gpufleet.model.nodes import ProbeFailed
from gpufleet.model.requirements import RetryEvent
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.failover import LaunchCandidate, format_node_names
from gpufleet.planning.nodes.booting import boot_seconds

NEVER_SEEN_SECONDS = 120
_LISTING_SECONDS = 30  # once all machines run, since a listing then only shows those that are lost
MAX_UNREACHABLE_ROUNDS = 3  # of machines that boot while none accepts SSH
MAX_CONTAINER_ROUNDS = 2  # of a node's containers that never come up; the first may have had a slow host

Loss = tuple[str, RetryEvent]  # what follows the nodes' names, and the `retry` event that covers it


def wait_for_boots(state: LaunchState) -> None:
    """Returns when every node is ready, or as soon as some are lost and confirmed gone."""
    started, listed = state.clock.now(), -math.inf
    while True:
        polled, nodes = state.clock.now(), state.nodes.values()
        if polled - listed >= _LISTING_SECONDS or not all(_only_awaits_ssh(state, node) for node in nodes):
            listed = polled
        if losses := _poll(state, _list(state) if listed == polled else {}):
            _give_up(state, losses)
            return
        booting = [slot for slot, node in state.nodes.items() if not node.ready]
        if not booting:
            if listed != polled and (losses := _list(state)):
                _give_up(state, losses)
            return
        now = state.clock.now()
        waited = f" after {minutes} min" if (minutes := int(now - started) // 60) else ""
        has_answered = all(state.nodes[slot].answered_at for slot in booting)
        doing = "checking the host key of" if has_answered else "still booting:"
        state.log_once(
            f"{len(state.nodes) - len(booting)} of {len(state.nodes)} nodes up{waited}; "
            f"{doing} {format_node_names(state.order.fleet, booting)}"
        )
        state.clock.sleep(max(0.0, poll_pause(now - started) - (now - polled)))


def _only_awaits_ssh(state: LaunchState, node: PendingNode) -> bool:
    is_running = node.missed_since is None and node.machine.state == "running"
    return is_running and node.finished and _has_address(state, node.machine)


def _has_address(state: LaunchState, machine: Machine) -> bool:
    account = state.accounts[machine.ref.backend]
    return bool(machine.public_ip or ((account.jump or not account.public_ips) and machine.private_ip))


def _list(state: LaunchState) -> dict[int, Loss]:
    """Updates the nodes from a listing, and returns those that are lost, by slot."""
    nodes = list(state.nodes.values())
    listed = state.list_machines(cloud_region(node.machine.ref) for node in nodes)
    by_id = {(cloud_region(machine.ref), machine.ref.id): machine for machine in listed}
    now = state.clock.now()
    for node in nodes:
        if machine := by_id.get((cloud_region(node.machine.ref), node.machine.ref.id)):
            _update(node, machine)
        elif node.missed_since is None:
            node.missed_since = now
    # From an interrupted `up`, and not visible when this one began.
    terminate_machines(state, state.untracked(listed))

    if bad := next((n.machine for n in nodes if n.machine.misconfigured and not _is_container(n)), None):
        raise CloudError(f"{bad.name} ended as it booted, and so would any other: {bad.reason}")
    return {node.machine.slot: loss for node in nodes if (loss := _loss_of(node, now))}


def _poll(state: LaunchState, losses: dict[int, Loss]) -> dict[int, Loss]:
    """Probes the nodes once, but for those of `losses`. Returns all that are lost, by slot."""
    nodes, now = list(state.nodes.values()), state.clock.now()
    # The next command takes an unlisted machine for lost, so a launch's own reply is not enough.
    waiting = [n for n in nodes if n.was_listed and n.machine.slot not in losses and not n.ready]
    running = [node for node in waiting if node.machine.state == "running"]
    losses |= _finish_boots(state, [node for node in running if not node.finished])
    for found in in_parallel(partial(_probe, state), [node for node in running if node.finished]):
        losses |= found
    # Checked after the probe, so that time spent elsewhere never fails a node that answers.
    for node in nodes:
        seconds = boot_seconds(state.timeouts, node.machine)
        is_being_checked = node.answered_at is not None and now - node.answered_at < 2 * KEY_SECONDS
        if not (node.ready or is_being_checked) and now - node.since >= seconds:
            cause = "never accepted SSH" if node.finished else "never started"
            losses.setdefault(node.machine.slot, (f"{cause} in {seconds} s (timeouts.boot)", "error"))
    return losses


def _update(node: PendingNode, machine: Machine) -> None:
    """Updates a node from a listing. Listings lag, so it keeps what an earlier answer gave."""
    known = node.machine
    node.was_listed, node.missed_since = True, None
    node.machine = replace(
        machine,
        public_ip=machine.public_ip or known.public_ip,
        ssh_port=(machine if machine.public_ip else known).ssh_port,
        ports=machine.ports or known.ports,
        private_ip=machine.private_ip or known.private_ip,
        group=machine.group or known.group,
    )


def _is_container(node: PendingNode) -> bool:
    return capabilities(node.machine.ref.backend).containers


def _loss_of(node: PendingNode, now: float) -> Loss | None:
    machine = node.machine
    if machine.misconfigured:
        return f"could not start: {machine.reason}", "error"
    if machine.preempted or machine.state not in ("pending", "running"):
        fate = "preempted" if machine.preempted else "stopped" if machine.state == "stopped" else "terminated"
        return f"{fate} while booting{f' ({machine.reason})' if machine.reason else ''}", "no-capacity"
    # One listing is too little, and a long batch can be older than any limit before its first.
    if node.missed_since is None or now - node.missed_since <= VISIBLE_SECONDS:
        return None
    if node.was_listed:
        return "vanished while booting", "no-capacity"
    return ("accepted, but never appeared", "no-capacity") if now - node.since > NEVER_SEEN_SECONDS else None


def _finish_boots(state: LaunchState, nodes: list[PendingNode]) -> dict[int, Loss]:
    def finish_in(region: CloudRegion) -> dict[int, Loss]:
        return _finish(state, [node for node in nodes if cloud_region(node.machine.ref) == region])

    results = in_parallel(finish_in, {cloud_region(node.machine.ref) for node in nodes})
    return {slot: loss for losses in results for slot, loss in losses.items()}


def _finish(state: LaunchState, nodes: list[PendingNode]) -> dict[int, Loss]:
    """Has the adapter do its part for the nodes of one region, and returns those for which it can't."""
    try:
        finished = state.clouds[nodes[0].machine.ref.backend].finish_boot([node.machine for node in nodes])
    except (InUse, Throttled, OutcomeUnknown):
        return {}
    except AccessDenied:
        raise
    except CloudError as error:
        if len(nodes) > 1 and not state.order.cluster:  # one machine's failure must not cost the others
            return {slot: loss for node in nodes for slot, loss in _finish(state, [node]).items()}
        if isinstance(error, NoQuota | OfferRefused):
            state.skip_offers(node.candidate for node in nodes)
        event: RetryEvent = "no-capacity" if isinstance(error, NoCapacity) else "error"
        return {node.machine.slot: (f"could not be set up: {error}", event) for node in nodes}
    for machine in finished:
        state.nodes[machine.slot].machine = machine
        state.nodes[machine.slot].finished = True
    return {}


def _probe(state: LaunchState, node: PendingNode) -> dict[int, Loss]:
    """Tries to log in, and checks the host key. Returns the node's loss if that is another's."""
    machine = node.machine
    account = state.accounts[machine.ref.backend]
    if not state.order.shim:
        node.ready = True
    elif _has_address(state, machine):
        probe = partial(state.probe, machine, account)
        if isinstance(contact := probe(None), ProbeFailed):
            node.probe_error = contact.reason
            return {}
        node.answered_at = node.answered_at or state.clock.now()
        checked = state.host_keys.check(machine, contact, probe)
        if isinstance(checked, WrongKey):
            node.probe_error = f"it {checked.reason}"
            return {machine.slot: (checked.reason, "error")}
        if checked:
            node.contact, node.ready, state.answered = checked, True, True
    return {}


def _give_up(state: LaunchState, losses: dict[int, Loss]) -> None:
    alike: dict[tuple[LaunchCandidate, Loss], list[int]] = {}
    for slot, loss in losses.items():
        alike.setdefault((state.nodes[slot].candidate, loss), []).append(slot)
    for (candidate, (cause, event)), slots in alike.items():
        state.fail(candidate, f"{format_node_names(state.order.fleet, slots)} {cause}", event)
    unreachable = [state.nodes[slot] for slot, (_, event) in losses.items() if event == "error"]
    lost = [node for slot, node in state.nodes.items() if state.order.cluster or slot in losses]
    terminate_nodes(state, lost)
    # One bad machine among good ones says little about its candidate.
    still_held = {node.candidate for node in state.nodes.values()}
    for candidate in {candidate for candidate, _ in alike} & still_held & state.tried:
        state.last_resorts.setdefault(candidate, True)
    _limit_unreachable(state, [node for node in unreachable if node.finished and not _is_container(node)])
    for node in filter(_is_container, lost):
        _judge_image(state, node, losses[node.machine.slot])


def _judge_image(state: LaunchState, node: PendingNode, loss: Loss) -> None:
    """Stops buying containers for a batch whose image won't start. The order's other batches go on."""
    machine, (cause, event) = node.machine, loss
    state.failed_containers[machine.slot] += event == "error" or machine.state == "stopped"
    if machine.misconfigured or state.failed_containers[machine.slot] >= MAX_CONTAINER_ROUNDS:
        state.bad_images[node.candidate.batch, machine.ref.backend] = (
            f"{machine.name} {cause}, so no more were bought for its job on {machine.ref.backend}. Check the "
            "job's `image` and `registry_auth`. The image needs a shell, and either sshd and python3 or a "
            "package manager. A very large one may need a longer `timeouts.boot`."
        )


def _limit_unreachable(state: LaunchState, unreachable: list[PendingNode]) -> None:
    """Stops a launch whose machines keep booting unreachable.

    While none has answered, the cause most likely lies on our side, and each round is paid for.
    """
    if not unreachable or state.answered:
        return
    state.unanswered.update(node.machine.slot for node in unreachable)
    rounds = max(state.unanswered.values())
    if rounds >= MAX_UNREACHABLE_ROUNDS:
        raise CloudError(
            f"machines booted {rounds} times and none accepted SSH, so more would only cost money. "
            "Check that this computer's network and the nodes' firewall allow port 22, and the backend's "
            f"`user`, `image`, `public_ips`, `ssh_cidrs` and `proxy_jump`. "
            f"The last try: {unreachable[-1].probe_error}"
        )
    if rounds == MAX_UNREACHABLE_ROUNDS - 1:  # the last round is for another type or region
        state.skip_offers(node.candidate for node in unreachable)
