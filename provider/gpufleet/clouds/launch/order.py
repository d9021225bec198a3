"""Carries out an order: get its nodes somewhere, or fail having kept nothing."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gpufleet.clock import Clock
from gpufleet.clouds.errors import AccessDenied, CloudError, NoCapacity
from gpufleet.clouds.launch.acquire import Launcher
from gpufleet.clouds.launch.boot import wait_for_boots
from gpufleet.clouds.launch.rollback import delete_unused_resources, roll_back, terminate_untracked
from gpufleet.clouds.launch.state import CloudRegion, LaunchState, Probe
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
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

FIRST_RETRY_PAUSE = 15
LONGEST_RETRY_PAUSE = 120


class _Short(NoCapacity):
    """Every offer was tried."""


def launch(
    order: Order,
    *,
    owner: str,
    public_key: str,
    accounts: Mapping[str, Account],
    clouds: Mapping[str, Cloud],
    timeouts: Timeouts,
    max_offers: int,
    probe: Probe,
    clock: Clock,
    progress: Callable[[str], None],
    touched: set[CloudRegion] | None = None,
) -> list[LaunchedNode]:
    """Returns at least `order.required` ready nodes, in slot order.

    `probe` and `progress` are called from threads. `touched` gains the sites where it may have made things.
    """
    if not _wanted(order):
        return []
    run = LaunchState(order, owner, public_key, accounts, clouds, timeouts, probe, clock, progress)
    if touched is not None:
        run.touched = touched
    candidates = launch_candidates(order, max_offers)
    try:
        _fill(run, candidates)
        delete_unused_resources(run)
    except BaseException as error:
        report = _report(run, candidates, error)
        faults = roll_back(run)
        delete_unused_resources(run)
        if not isinstance(error, GpufleetError):
            for fault in faults:
                progress(fault)
            raise
        if faults or run.stuck:
            faults.append("Run `pulumi up` again to adopt or end what is left, or see `gpufleet orphans`.")
        elif run.emptied:
            faults.append("The machines that this run bought were terminated.")
        kind = next((kind for kind in (NoCapacity, AccessDenied) if isinstance(error, kind)), CloudError)
        raise kind("\n".join([report, *faults])) from error
    if not _is_filled(run):
        progress(_report(run, candidates, None))
    return [
        LaunchedNode(node.machine, node.place.offer, *(node.contact or (None, None)))
        for _, node in sorted(run.nodes.items())
    ]


def _wanted(order: Order) -> int:
    return sum(len(batch.slots) for batch in order.batches)


def _is_filled(run: LaunchState) -> bool:
    return is_filled(run.order, run.standing().held)


def _fill(run: LaunchState, candidates: Sequence[LaunchCandidate]) -> None:
    order, retry = run.order, _retry(run, candidates)
    deadline = run.clock.now() + (retry.duration if retry else 0)
    pause = FIRST_RETRY_PAUSE
    buyer = Launcher(run)
    buyer.adopt()
    while True:
        _try_everywhere(run, buyer, candidates)
        left = deadline - run.clock.now()
        if _is_filled(run) or left <= 0 or not _worth_retrying(run, retry, candidates):
            break
        run.progress(
            f"Have {len(run.nodes)} of {_wanted(order)} new nodes. Trying again in {min(pause, left):.0f} s; "
            f"giving up in {left / 60:.0f} min"
        )
        run.clock.sleep(min(pause, left))
        pause = min(2 * pause, LONGEST_RETRY_PAUSE)
        _start_over(run, candidates)
    if len(run.nodes) < order.required:
        raise _Short
    if run.unconfirmed_tokens:
        terminate_untracked(run)


def _try_everywhere(run: LaunchState, buyer: Launcher, candidates: Sequence[LaunchCandidate]) -> None:
    while True:
        if attempts := next_attempts(run.order, candidates, run.standing()):
            in_parallel(buyer.attempt, attempts)
        elif len(run.nodes) < run.order.required or all(node.ready for node in run.nodes.values()):
            return
        else:
            wait_for_boots(run)


def _retry(run: LaunchState, candidates: Sequence[LaunchCandidate]) -> Retry | None:
    """A slot that our old node gave up can take minutes to return, so that is waited for unasked."""
    retry = run.order.retry
    if not any(place.offer.reservation and place.offer.reservation.returning for place in candidates):
        return retry
    events, duration = (retry.events, retry.duration) if retry else ((), 0)
    return Retry((*events, "no-capacity"), max(duration, run.timeouts.boot))


def _worth_retrying(run: LaunchState, retry: Retry | None, candidates: Sequence[LaunchCandidate]) -> bool:
    """Waiting doesn't help against the budget, but a reservation's slots can come free."""
    events = run.events | ({"no-capacity"} if any(place.offer.reservation for place in candidates) else set())
    return retry is not None and not events.isdisjoint(retry.events)


def _start_over(run: LaunchState, candidates: Sequence[LaunchCandidate]) -> None:
    run.tried.clear()
    run.last_resorts.clear()
    run.events.clear()
    reserved = {pool: place.offer.backend for place in candidates if (pool := reservation_key(place.offer))}
    for pool, backend in reserved.items():
        name, region, zone, instance_type = pool
        found = with_retries(partial(run.clouds[backend].reservations, [name], [region]), run.clock)
        free = sum(
            item.free
            for item in found
            if (item.zone, item.instance_type, item.state) == (zone, instance_type, "active")
        )
        run.reserved_slots[pool] = free + sum(
            reservation_key(node.place.offer) == pool for node in run.nodes.values()
        )


def _report(run: LaunchState, candidates: Sequence[LaunchCandidate], error: BaseException | None) -> str:
    order = run.order
    attempts = [line + (f" ({count} times)" if count > 1 else "") for line, count in run.failures.items()]
    passed_over = []
    if error is None or isinstance(error, _Short):
        need = f", and needs {order.required}" if error else ""
        together = " in one zone" if order.cluster else ""
        lines = [f"Fleet {order.fleet} got {len(run.nodes)} of {_wanted(order)} new nodes{together}{need}."]
        passed_over = explain_untried_offers(order, candidates, run.standing())
        if not candidates:
            lines.append("It has no offer to try.")
    else:
        lines = [f"Fleet {order.fleet} stopped launching: {error}"]
    for title, items in (("Attempts:", attempts), ("Not tried:", passed_over)):
        if items:
            lines += [title, *(f"  - {item}" for item in items)]
    return "\n".join(lines)
