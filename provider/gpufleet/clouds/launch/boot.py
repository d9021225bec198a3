"""Waiting for all of a launch's nodes together."""

from dataclasses import replace

from gpufleet.clock import poll_pause
from gpufleet.clouds.errors import CloudError, InUse, NoCapacity
from gpufleet.clouds.launch.rollback import drop, end
from gpufleet.clouds.launch.state import VISIBLE_SECONDS, CloudRegion, LaunchState, PendingNode, cloud_region
from gpufleet.clouds.retry import with_retries
from gpufleet.model.cloud import Machine
from gpufleet.model.nodes import ProbeFailed
from gpufleet.model.requirements import RetryEvent
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.failover import LaunchCandidate, format_node_names

NEVER_SEEN_SECONDS = 120
MOST_SILENT_ROUNDS = 3  # of machines that boot while none accepts SSH

Loss = tuple[str, RetryEvent]  # what follows the nodes' names, and the `retry` event that covers it


def wait_for_boots(run: LaunchState) -> None:
    """Return when every node is ready, or as soon as some are lost and confirmed gone."""
    started = run.clock.now()
    while True:
        polled = run.clock.now()
        if losses := _poll(run):
            _give_up(run, losses)
            return
        booting = [slot for slot, node in run.nodes.items() if not node.ready]
        if not booting:
            return
        now = run.clock.now()
        waited = f" after {minutes} min" if (minutes := int(now - started) // 60) else ""
        run.tell_once(
            f"{len(run.nodes) - len(booting)} of {len(run.nodes)} nodes up{waited}; "
            f"still booting: {format_node_names(run.order.fleet, booting)}"
        )
        run.clock.sleep(max(0.0, poll_pause(now - started) - (now - polled)))


def _poll(run: LaunchState) -> dict[int, Loss]:
    nodes = list(run.nodes.values())
    listed = run.look(cloud_region(node.machine.ref) for node in nodes)
    by_id = {(cloud_region(machine.ref), machine.ref.id): machine for machine in listed}
    now = run.clock.now()
    for node in nodes:
        if machine := by_id.get((cloud_region(node.machine.ref), node.machine.ref.id)):
            _update(node, machine, now)
    end(run, run.strays(listed))  # from an interrupted run, and not visible when this one began

    losses = {node.machine.slot: loss for node in nodes if (loss := _death(node, now))}
    # The next command takes an unlisted machine for lost, so a launch's own reply is not enough.
    waiting = [n for n in nodes if n.seen_at is not None and n.machine.slot not in losses and not n.ready]
    running = [node for node in waiting if node.machine.state == "running"]
    losses |= _finish(run, [node for node in running if not node.finished])
    in_parallel(lambda node: _reach(run, node), [node for node in running if node.finished])
    # Judged after the probe, so that time spent elsewhere never condemns a node that answers.
    for node in nodes:
        if not node.ready and now - node.since >= run.timeouts.boot:
            fault = "never accepted SSH" if node.finished else "never started"
            losses.setdefault(
                node.machine.slot, (f"{fault} in {run.timeouts.boot} s (timeouts.boot)", "error")
            )
    return losses


def _update(node: PendingNode, machine: Machine, now: float) -> None:
    """Listings lag, so they don't take away what an earlier answer gave."""
    known = node.machine
    node.seen_at = now
    node.machine = replace(
        machine,
        public_ip=machine.public_ip or known.public_ip,
        private_ip=machine.private_ip or known.private_ip,
        group=machine.group or known.group,
    )


def _death(node: PendingNode, now: float) -> Loss | None:
    machine = node.machine
    if machine.preempted or machine.state not in ("pending", "running"):
        fate = "preempted" if machine.preempted else "stopped" if machine.state == "stopped" else "terminated"
        return f"{fate} while booting{f' ({machine.reason})' if machine.reason else ''}", "no-capacity"
    if node.seen_at is None:
        return (
            ("accepted, but never appeared", "no-capacity") if now - node.since > NEVER_SEEN_SECONDS else None
        )
    return ("vanished while booting", "no-capacity") if now - node.seen_at > VISIBLE_SECONDS else None


def _finish(run: LaunchState, nodes: list[PendingNode]) -> dict[int, Loss]:
    def finish_at(site: CloudRegion) -> dict[int, Loss]:
        machines = [node.machine for node in nodes if cloud_region(node.machine.ref) == site]
        try:
            finished = with_retries(lambda: run.clouds[site[0]].finish_boot(machines), run.clock)
        except InUse:
            return {}
        except NoCapacity as error:
            return {machine.slot: (f"could not be set up: {error}", "no-capacity") for machine in machines}
        for machine in finished:
            run.nodes[machine.slot].machine = machine
            run.nodes[machine.slot].finished = True
        return {}

    results = in_parallel(finish_at, {cloud_region(node.machine.ref) for node in nodes})
    return {slot: loss for losses in results for slot, loss in losses.items()}


def _reach(run: LaunchState, node: PendingNode) -> None:
    machine = node.machine
    account = run.accounts[machine.ref.backend]
    by_private_address = account.jump or not account.public_ips
    if not run.order.shim:
        node.ready = True
    elif machine.public_ip or (by_private_address and machine.private_ip):
        heard = run.probe(machine, account)
        if isinstance(heard, ProbeFailed):
            node.silence = heard.reason
        else:
            node.contact, node.ready, run.answered = heard, True, True


def _give_up(run: LaunchState, losses: dict[int, Loss]) -> None:
    alike: dict[tuple[LaunchCandidate, Loss], list[int]] = {}
    for slot, loss in losses.items():
        alike.setdefault((run.nodes[slot].place, loss), []).append(slot)
    for (place, (cause, event)), slots in alike.items():
        run.fail(place, f"{format_node_names(run.order.fleet, slots)} {cause}", event)
    silent = [run.nodes[slot] for slot, (_, event) in losses.items() if event == "error"]
    drop(run, [node for slot, node in run.nodes.items() if run.order.cluster or slot in losses])
    # One bad machine among good ones says little about its place.
    for place in {place for place, _ in alike} & {node.place for node in run.nodes.values()} & run.tried:
        run.last_resorts.setdefault(place, True)
    _limit_silence(run, [node for node in silent if node.finished])


def _limit_silence(run: LaunchState, silent: list[PendingNode]) -> None:
    """While no machine has answered, the fault most likely lies on our side, and each round is paid for."""
    if not silent or run.answered:
        return
    run.unanswered.update(node.machine.slot for node in silent)
    rounds = max(run.unanswered.values())
    if rounds >= MOST_SILENT_ROUNDS:
        raise CloudError(
            f"machines booted {rounds} times and none accepted SSH, so more would only cost money. "
            "Check that this computer's network and the nodes' firewall allow port 22, and the backend's "
            f"`user`, `image`, `public_ips` and `proxy_jump`. The last try: {silent[-1].silence}"
        )
    if rounds == MOST_SILENT_ROUNDS - 1:  # the last round is for another type or region
        run.pass_over(node.place for node in silent)
