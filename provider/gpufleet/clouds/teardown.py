"""Removes things from a cloud. Each function succeeds on what is gone, and fails on what it can't confirm."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from gpufleet.clock import poll_pause, wait_until
from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import RetryingCloud, retry
from gpufleet.model.cloud import AuxResource, Machine, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.planning.nodes.booting import boot_seconds
from gpufleet.planning.nodes.discovery import has_ended

READ_LAG_SECONDS = 2  # reads lag behind changes, so a second listing waits this long


def has_live_machines(cloud: Cloud, region: str, owner: str) -> bool:
    """Returns whether the owner has a machine in the region that is neither terminated nor on its way."""
    return not all(map(has_ended, cloud.machines(region, owner)))


def terminate(
    cloud: RetryingCloud, names: Mapping[Ref, str], timeouts: Timeouts, wait: bool, owner: str | None = None
) -> None:
    """Terminates machines through every error but a denial, and with `wait` returns once they are gone.

    `names` has each machine's node, for messages. `owner` only shortens the listings that `wait` makes.
    """
    adapter, clock = cloud.adapter, cloud.clock
    refs, left = list(names), list(names)
    deadline = clock.now() + timeouts.terminate

    def check_again() -> None:
        ids = {ref.id for ref in refs}
        regions = sorted({ref.region for ref in refs})
        listed = [m for region in regions for m in adapter.machines(region, owner) if m.ref.id in ids]
        present = {machine.ref.id for machine in listed if machine.state != "terminated"}
        left[:] = [ref for ref in refs if ref.id in present]
        # A cloud can answer "not found" for a machine so new that it only shows up afterwards.
        if missed := [machine.ref for machine in listed if not has_ended(machine)]:
            adapter.terminate(missed)

    def all_gone() -> bool:
        retry(check_again, clock, deadline - clock.now(), also=(CloudError,))
        return not left

    if not refs:
        return
    try:
        cloud.retrying(CloudError, seconds=timeouts.terminate).terminate(refs)
        if wait and not wait_until(all_gone, clock, deadline - clock.now()):
            raise CloudError(f"still there after {timeouts.terminate} s (timeouts.terminate)")
    except CloudError as error:
        machines = ", ".join(f"{names[ref]} ({ref.id} in {ref.backend} {ref.region})" for ref in left or refs)
        raise type(error)(f"Could not terminate {machines}, which may still be billing: {error}") from error


def delete_group(cloud: RetryingCloud, ref: Ref, timeouts: Timeouts) -> None:
    """Deletes a placement group, waiting for its last members to go."""
    try:
        cloud.retrying(InUse, seconds=timeouts.terminate).delete_group(ref)
    except CloudError as error:
        raise type(error)(_not_deleted(f"placement group {ref.id}", ref, error)) from error


def sweep(cloud: RetryingCloud, region: str, owner: str, timeouts: Timeouts) -> list[str]:
    """Removes all that `owner` has in the region, but for retained volumes. Returns what went.

    Each pass starts from the machines, since what keeps a thing in use can be one that did not show yet.
    """
    removed: dict[str, None] = {}
    started = cloud.clock.now()
    for turn in itertools.count():
        known = len(removed)
        machines = [m for m in _machines(cloud, region, owner) if m.state != "terminated"]
        terminate(cloud, {m.ref: m.name for m in machines}, timeouts, wait=True, owner=owner)
        removed |= {f"machine {m.name} ({m.ref.id})": None for m in machines if m.state != "terminating"}

        errors: dict[str, CloudError] = {}  # one stuck thing must not leave the others billing
        for name, ref, delete in _deletions(cloud, region, owner):
            try:
                delete()
                removed[name] = None
            except CloudError as error:
                errors[_not_deleted(name, ref, error)] = error

        if turn and not errors and len(removed) == known:
            break
        waited = cloud.clock.now() - started
        permanent = not all(isinstance(error, InUse) for error in errors.values())
        if permanent or (turn > 1 and waited >= timeouts.terminate):
            raise CloudError("\n".join(errors) or f"Things of this stack keep appearing in {region}.")
        cloud.clock.sleep(max(READ_LAG_SECONDS, poll_pause(waited)) if errors else READ_LAG_SECONDS)
    return list(removed)


def _deletions(cloud: Cloud, region: str, owner: str) -> Iterator[tuple[str, Ref, Callable[[], None]]]:
    """Yields each thing that a sweep deletes after the machines, with its name and the call to make."""
    for disk in cloud.disks(region, owner):
        if disk.owner == owner and not disk.retained:
            yield f"volume {disk.name} ({disk.ref.id})", disk.ref, partial(cloud.delete_disk, disk.ref)
    for group in cloud.groups(region, owner):
        if group.owner == owner:
            yield f"placement group {group.ref.id}", group.ref, partial(cloud.delete_group, group.ref)
    for resource in owned_aux_resources(cloud, region, owner):
        yield _describe(resource), resource.ref, partial(cloud.delete_aux_resource, resource)


def release_unused_addresses(cloud: RetryingCloud, region: str, owner: str, timeouts: Timeouts) -> list[str]:
    """Releases addresses that bill and serve no machine, such as a preempted node's. Returns what went."""

    def unused() -> list[AuxResource]:
        resources = owned_aux_resources(cloud, region, owner)
        return [resource for resource in resources if resource.kind == "address" and not resource.in_use]

    def may_need_one(machine: Machine) -> bool:
        young = cloud.clock.now() - machine.launched_at < boot_seconds(timeouts, machine)
        return machine.state == "pending" or (machine.state == "running" and young and not machine.public_ip)

    unused_before = unused()
    if not unused_before:
        return []
    # A launch makes an address first and binds it next, so one listing could catch it in between.
    cloud.clock.sleep(READ_LAG_SECONDS)
    if any(map(may_need_one, _machines(cloud, region, owner))):
        return []
    removed = []
    for address in unused():
        if address in unused_before:
            with suppress(InUse):
                cloud.delete_aux_resource(address)
                removed.append(_describe(address))
    return removed


def owned_aux_resources(cloud: Cloud, region: str, owner: str) -> list[AuxResource]:
    """Returns the owner's auxiliary resources. The tag is checked again, since they are to be deleted."""
    return [resource for resource in cloud.aux_resources(region, owner) if resource.owner == owner]


def _machines(cloud: Cloud, region: str, owner: str) -> list[Machine]:
    return [machine for machine in cloud.machines(region, owner) if machine.owner == owner]


def _describe(resource: AuxResource) -> str:
    return f"{resource.kind} {resource.ref.id}"


def _not_deleted(name: str, ref: Ref, error: CloudError) -> str:
    return f"Could not delete {name} in {ref.backend} {ref.region}: {error}"
