"""Removal from a cloud. Each function succeeds on what is gone, and fails on what it can't confirm."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from gpufleet.clock import Clock, poll_pause, wait_until
from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import with_retries
from gpufleet.model.cloud import AuxResource, Machine, Ref
from gpufleet.model.desired import Timeouts

SECOND_LOOK_SECONDS = 2  # reads lag behind changes
BILLING_LEFTOVERS = ("address",)


def terminate(
    cloud: Cloud,
    refs: Sequence[Ref],
    names: Sequence[str],
    timeouts: Timeouts,
    clock: Clock,
    wait: bool,
    owner: str | None = None,
) -> None:
    """`names` go with `refs`, for messages. `owner` only shortens the listings that `wait` makes."""
    label = dict(zip(refs, names, strict=True))
    left = list(refs)
    deadline = clock.now() + timeouts.terminate

    def insist(call: Callable[[], None]) -> None:
        with_retries(call, clock, deadline - clock.now(), also=(CloudError,))

    def look() -> None:
        wanted = {ref.id for ref in refs}
        regions = sorted({ref.region for ref in refs})
        listed = [m for region in regions for m in cloud.machines(region, owner) if m.ref.id in wanted]
        present = {machine.ref.id for machine in listed if machine.state != "terminated"}
        left[:] = [ref for ref in refs if ref.id in present]
        # A cloud can answer "not found" for a machine so new that it only shows up afterwards.
        if missed := [m.ref for m in listed if m.state not in ("terminating", "terminated")]:
            cloud.terminate(missed)

    def gone() -> bool:
        insist(look)
        return not left

    if not refs:
        return
    try:
        insist(lambda: cloud.terminate(refs))
        if wait and not wait_until(gone, clock, deadline - clock.now()):
            raise CloudError(f"still there after {timeouts.terminate} s (timeouts.terminate)")
    except CloudError as error:
        machines = ", ".join(f"{label[ref]} ({ref.id} in {ref.backend} {ref.region})" for ref in left or refs)
        raise type(error)(f"Could not terminate {machines}, which may still be billing: {error}") from error


def delete_group(cloud: Cloud, ref: Ref, timeouts: Timeouts, clock: Clock) -> None:
    try:
        with_retries(lambda: cloud.delete_group(ref), clock, timeouts.terminate, also=(InUse,))
    except CloudError as error:
        raise type(error)(_not_deleted(f"placement group {ref.id}", ref, error)) from error


def sweep(cloud: Cloud, region: str, owner: str, timeouts: Timeouts, clock: Clock) -> list[str]:
    """Remove all that `owner` has in the region, but for retained volumes. Returns what went.

    Each pass starts from the machines, since what keeps a thing in use can be one that did not show yet.
    """
    removed: dict[str, None] = {}
    started = clock.now()
    for turn in itertools.count():
        known = len(removed)
        machines = [m for m in _machines(cloud, region, owner, clock) if m.state != "terminated"]
        terminate(cloud, [m.ref for m in machines], [m.name for m in machines], timeouts, clock, True, owner)
        removed |= {f"machine {m.name} ({m.ref.id})": None for m in machines if m.state != "terminating"}

        faults: dict[str, CloudError] = {}  # one stuck thing must not leave the others billing
        for name, ref, delete in _deletions(cloud, region, owner, clock):
            try:
                with_retries(delete, clock)
                removed[name] = None
            except CloudError as error:
                faults[_not_deleted(name, ref, error)] = error

        if turn and not faults and len(removed) == known:
            break
        waited = clock.now() - started
        hopeless = not all(isinstance(error, InUse) for error in faults.values())
        if hopeless or (turn > 1 and waited >= timeouts.terminate):
            raise CloudError("\n".join(faults) or f"Things of this stack keep appearing in {region}.")
        clock.sleep(max(SECOND_LOOK_SECONDS, poll_pause(waited)) if faults else SECOND_LOOK_SECONDS)
    return list(removed)


def _deletions(
    cloud: Cloud, region: str, owner: str, clock: Clock
) -> Iterator[tuple[str, Ref, Callable[[], None]]]:
    for disk in with_retries(lambda: cloud.disks(region, owner), clock):
        if disk.owner == owner and not disk.retained:
            yield f"volume {disk.name} ({disk.ref.id})", disk.ref, partial(cloud.delete_disk, disk.ref)
    for group in with_retries(lambda: cloud.groups(region, owner), clock):
        if group.owner == owner:
            yield f"placement group {group.ref.id}", group.ref, partial(cloud.delete_group, group.ref)
    for aux_resource in _aux_resources(cloud, region, owner, clock):
        yield _describe(aux_resource), aux_resource.ref, partial(cloud.delete_aux_resource, aux_resource)


def release_unused_addresses(
    cloud: Cloud, region: str, owner: str, timeouts: Timeouts, clock: Clock
) -> list[str]:
    """Remove helpers that bill and serve no machine, such as the address of a preempted node."""

    def idle() -> list[AuxResource]:
        aux_resources = _aux_resources(cloud, region, owner, clock)
        return [item for item in aux_resources if item.kind in BILLING_LEFTOVERS and not item.in_use]

    def may_need_one(machine: Machine) -> bool:
        young = clock.now() - machine.launched_at < timeouts.boot
        return machine.state == "pending" or (machine.state == "running" and young and not machine.public_ip)

    suspects = idle()
    if not suspects:
        return []
    # A launch makes an address first and binds it next, so one look could catch it in between.
    clock.sleep(SECOND_LOOK_SECONDS)
    if any(map(may_need_one, _machines(cloud, region, owner, clock))):
        return []
    removed = []
    for aux_resource in idle():
        if aux_resource in suspects:
            with suppress(InUse):
                with_retries(partial(cloud.delete_aux_resource, aux_resource), clock)
                removed.append(_describe(aux_resource))
    return removed


def _machines(cloud: Cloud, region: str, owner: str, clock: Clock) -> list[Machine]:
    return [
        item for item in with_retries(lambda: cloud.machines(region, owner), clock) if item.owner == owner
    ]


def _aux_resources(cloud: Cloud, region: str, owner: str, clock: Clock) -> list[AuxResource]:
    return [
        item
        for item in with_retries(lambda: cloud.aux_resources(region, owner), clock)
        if item.owner == owner
    ]


def _describe(aux_resource: AuxResource) -> str:
    return f"{aux_resource.kind} {aux_resource.ref.id}"


def _not_deleted(name: str, ref: Ref, error: CloudError) -> str:
    return f"Could not delete {name} in {ref.backend} {ref.region}: {error}"
