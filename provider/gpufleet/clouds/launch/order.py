"""Carries out an order: gets its nodes somewhere, or fails having kept nothing.

planning/capacity/failover.py chooses what to try next. This is the loop that tries it.
"""

from collections.abc import Callable, Mapping, Sequence

from gpufleet.clock import Clock
from gpufleet.clouds.errors import AccessDenied, CloudError, NoCapacity, OutcomeUnknown, Throttled
from gpufleet.clouds.launch.acquire import Launcher
from gpufleet.clouds.launch.boot import wait_for_boots
from gpufleet.clouds.launch.host_keys import HostKeyChecks
from gpufleet.clouds.launch.rollback import (
    delete_unused_resources,
    roll_back,
    terminate_untracked,
    tokenless_regions,
)
from gpufleet.clouds.launch.state import CloudRegion, LaunchState, Probe
from gpufleet.clouds.retry import RetryingCloud
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Account
from gpufleet.model.desired import Timeouts
from gpufleet.model.orders import LaunchedNode, Order
from gpufleet.model.requirements import Retry
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.failover import (
    LaunchCandidate,
    explain_untried_offers,
    is_filled,
    launch_candidates,
    next_attempts,
    reservation_key,
)
from gpufleet.planning.nodes.booting import boot_seconds

FIRST_RETRY_PAUSE = 15
LONGEST_RETRY_PAUSE = 120


class _TooFewNodes(NoCapacity):
    """The launch tried every offer, and has fewer nodes than its order requires."""


def launch(
    order: Order,
    *,
    owner: str,
    public_key: str,
    accounts: Mapping[str, Account],
    clouds: Mapping[str, RetryingCloud],
    timeouts: Timeouts,
    max_offers: int,
    probe: Probe,
    clock: Clock,
    log: Callable[[str], None],
    touched: set[CloudRegion] | None = None,
    faults: list[str] | None = None,
) -> list[LaunchedNode]:
    """Returns at least `order.required` ready nodes, in slot order.

    `probe` and `log` are called from threads. `touched` gains the regions where it may have made things,
    and `faults` the images that kept it from filling the order.
    """
    if not _wanted(order):
        return []
    host_keys = HostKeyChecks(clouds, clock, _wanted(order))
    state = LaunchState(order, owner, public_key, accounts, clouds, timeouts, probe, clock, log, host_keys)
    if touched is not None:
        state.touched = touched
    candidates = launch_candidates(order, max_offers)
    try:
        _fill(state, candidates)
        delete_unused_resources(state)
    except BaseException as error:
        report = _report(state, candidates, error)
        problems = roll_back(state)
        delete_unused_resources(state)
        if not isinstance(error, GpufleetError):
            for problem in problems:
                log(problem)
            raise
        if problems or state.stuck:
            problems.append("Run `pulumi up` again to adopt or end what is left, or see `gpufleet orphans`.")
        elif state.emptied:
            problems.append("The machines that this run bought were terminated.")
        kind = next((kind for kind in (NoCapacity, AccessDenied) if isinstance(error, kind)), CloudError)
        raise kind("\n".join([report, *problems])) from error
    if not _is_filled(state):
        log(_report(state, candidates, None))
        if faults is not None:
            faults += state.bad_images.values()
    if note := host_keys.note(node.machine for node in state.nodes.values()):
        log(note)
    return [
        LaunchedNode(node.machine, node.candidate.offer, *(node.contact or (None, None)))
        for _, node in sorted(state.nodes.items())
    ]


def _wanted(order: Order) -> int:
    return sum(len(batch.slots) for batch in order.batches)


def _is_filled(state: LaunchState) -> bool:
    return is_filled(state.order, state.progress().held)


def _fill(state: LaunchState, candidates: Sequence[LaunchCandidate]) -> None:
    """Tries every candidate, and starts over for as long as `retry` allows."""
    order, retry = state.order, _retry(state, candidates)
    deadline = state.clock.now() + (retry.duration if retry else 0)
    pause = FIRST_RETRY_PAUSE
    launcher = Launcher(state)
    launcher.adopt()
    while True:
        _try_everywhere(state, launcher, candidates)
        left = deadline - state.clock.now()
        if _is_filled(state) or left <= 0 or not _worth_retrying(state, retry, candidates):
            break
        state.log(
            f"Have {len(state.nodes)} of {_wanted(order)} new nodes. "
            f"Trying again in {min(pause, left):.0f} s; giving up in {left / 60:.0f} min"
        )
        state.clock.sleep(min(pause, left))
        pause = min(2 * pause, LONGEST_RETRY_PAUSE)
        _start_over(state, candidates)
    if len(state.nodes) < order.required:
        raise _TooFewNodes
    if any(capabilities(backend).tokens for backend, _ in state.unconfirmed_tokens.values()):
        terminate_untracked(state)
    elif tokenless_regions(state):
        try:
            terminate_untracked(state)
        except (OutcomeUnknown, Throttled) as error:  # no reason to lose good nodes
            state.log(f"warning: could not look for duplicate machines, so run `pulumi up` again: {error}")


def _try_everywhere(state: LaunchState, launcher: Launcher, candidates: Sequence[LaunchCandidate]) -> None:
    while True:
        if attempts := next_attempts(state.order, candidates, state.progress()):
            in_parallel(launcher.attempt, attempts)
        elif len(state.nodes) < state.order.required or all(node.ready for node in state.nodes.values()):
            return
        else:
            wait_for_boots(state)


def _retry(state: LaunchState, candidates: Sequence[LaunchCandidate]) -> Retry | None:
    """Returns the order's `retry`, extended to wait for a reservation slot that our old node gave up."""
    retry = state.order.retry
    returning = [c.offer for c in candidates if c.offer.reservation and c.offer.reservation.returning]
    if not returning:
        return retry
    seconds = max(boot_seconds(state.timeouts, offer) for offer in returning)
    events, duration = (retry.events, retry.duration) if retry else ((), 0)
    return Retry((*events, "no-capacity"), max(duration, seconds))


def _worth_retrying(state: LaunchState, retry: Retry | None, candidates: Sequence[LaunchCandidate]) -> bool:
    """Returns whether waiting can help. It can't against the budget, but reserved slots can come free."""
    events = state.events | (
        {"no-capacity"} if any(candidate.offer.reservation for candidate in candidates) else set()
    )
    return retry is not None and not events.isdisjoint(retry.events)


def _start_over(state: LaunchState, candidates: Sequence[LaunchCandidate]) -> None:
    """Forgets what was tried, and reads the reservations' free slots again."""
    state.tried.clear()
    state.last_resorts.clear()
    state.events.clear()
    reserved = {
        key: candidate.offer.backend for candidate in candidates if (key := reservation_key(candidate.offer))
    }
    for key, backend in reserved.items():
        name, region, zone, instance_type = key
        found = state.clouds[backend].reservations([name], [region])
        free = sum(
            item.free
            for item in found
            if (item.zone, item.instance_type, item.state) == (zone, instance_type, "active")
        )
        state.reserved_slots[key] = free + sum(
            reservation_key(node.candidate.offer) == key for node in state.nodes.values()
        )


def _report(state: LaunchState, candidates: Sequence[LaunchCandidate], error: BaseException | None) -> str:
    """Returns what the launch got, what failed and what was not tried."""
    order = state.order
    attempts = [line + (f" ({count} times)" if count > 1 else "") for line, count in state.failures.items()]
    passed_over = []
    if error is None or isinstance(error, _TooFewNodes):
        need = f", and needs {order.required}" if error else ""
        together = " in one zone" if order.cluster else ""
        lines = [f"Fleet {order.fleet} got {len(state.nodes)} of {_wanted(order)} new nodes{together}{need}."]
        passed_over = explain_untried_offers(order, candidates, state.progress())
        lines += state.bad_images.values() if error else ()  # otherwise they are faults
        if not candidates:
            lines.append("It has no offer to try.")
    else:
        lines = [f"Fleet {order.fleet} stopped launching: {error}"]
    for title, items in (("Attempts:", attempts), ("Not tried:", passed_over)):
        if items:
            lines += [title, *(f"  - {item}" for item in items)]
    return "\n".join(lines)
