"""Calls a node's shim on behalf of a resource, and takes volumes off a node safely."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gpufleet.archive.objects import ArchiveError
from gpufleet.clouds.disks import detach, find_attachment
from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.hosts.probe import probe_host
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.access import Keyring, Route
from gpufleet.model.cloud import Ref
from gpufleet.model.nodes import ProbeOk
from gpufleet.model.tasks import TaskReport
from gpufleet.planning.jobs.removal import any_active, goes_with_shim
from gpufleet.planning.jobs.tasks import task_volumes
from gpufleet.planning.nodes.checks import unlisted_error
from gpufleet.planning.nodes.routes import at_present_address
from gpufleet.resources.support.archiving import (
    Unarchived,
    archive_of,
    archive_reported,
    archive_tasks,
    insist,
    warn_of,
)
from gpufleet.resources.support.base import log
from gpufleet.resources.support.node_handle import NodeHandle
from gpufleet.resources.support.session import PendingRemoval, Session


def keys_for(route: Route | None, keyring: Keyring) -> Keyring:
    """Returns the private keys that the route needs, so that a resource stores no others."""
    return {hop.key: keyring[hop.key] for hop in (route.hops if route else ()) if hop.key in keyring}


@contextmanager
def connect_shim(session: Session, handle: NodeHandle, keys: Keyring) -> Iterator[ShimClient]:
    """Yields a client of the node's shim. Raises a HostError if the host can't be used."""
    if handle.route is None:
        raise Unreachable(f"{handle.node} has no address.")
    with session.open_transport(handle.route, keys, handle.timeouts.connect) as transport:
        yield ShimClient(transport)


def clean_up(
    session: Session, handle: NodeHandle, keys: Keyring, what: str, action: Callable[[ShimClient], object]
) -> None:
    """Undoes something on a host that may be gone.

    No error in reaching a cloud node stops this, or it would stop the terminate that follows.
    """
    if _is_down(session, handle, keys, cached=True):
        return
    try:
        with connect_shim(session, _as_listed(session, handle), keys) as shim:
            action(shim)
    except HostError as error:
        if _is_down(session, handle, keys, cached=False):
            return
        if not handle.machine and not isinstance(error, Unreachable):
            raise HostError(
                f"Could not remove {what} from {handle.node}: {error}\nIf the host is no longer yours, "
                "forget this resource with `pulumi state delete URN`; `pulumi stack --show-urns` lists them."
            ) from error
        log(f"warning: {what} on {handle.node} is forgotten, and may still be there: {error}")


def is_being_terminated(session: Session, handle: NodeHandle) -> bool:
    """Returns whether the node is a machine that this operation does not keep.

    Its tasks are then stopped and not erased, so that they can still be read if the terminate fails.
    """
    return handle.machine is not None and handle.machine not in session.declared.machines


def remove_tasks(
    session: Session, handle: NodeHandle, keys: Keyring, owner: str, ids: Sequence[str] = ()
) -> None:
    """Removes the owner's tasks of these ids, or all of them, unless a Tasks resource has taken them over.

    That may have the host under another uid, if its route was edited. Where the node's Shim goes too, this
    only signals them, and that delete waits for them.
    """
    declared, terminating = session.declared, is_being_terminated(session, handle)
    shim_stays = any(place == handle.place for _, place, _ in declared.shims)

    def finish(task_ids: list[str]) -> None:
        def wait_for(shim: ShimClient) -> None:
            if terminating:
                shim.stop(owner, task_ids)
            else:
                archive_and_remove(session, handle, shim, owner, task_ids)

        clean_up(session, handle, keys, "the jobs", wait_for)

    def remove(shim: ShimClient) -> None:
        listed = ids or [task.id for task in shim.observe().tasks if task.owner == owner]
        unwanted = [task_id for task_id in listed if (owner, task_id) not in declared.tasks]
        if terminating or not shim_stays:
            # The pause keeps another Scheduler's queue from taking the GPUs that this frees.
            report = shim.stop(owner, unwanted, pause=terminating, wait=False)
            if any_active(report, owner, unwanted) and (terminating or goes_with_shim(report, owner)):
                session.defer_removal(PendingRemoval(owner, handle.place, finish, unwanted))
                return
        if not terminating:
            archive_and_remove(session, handle, shim, owner, unwanted)

    if (owner, handle.place) not in declared.nodes_with_tasks:
        clean_up(session, handle, keys, "the jobs", remove)


def archive_and_remove(
    session: Session, handle: NodeHandle, shim: ShimClient, owner: str, ids: Sequence[str]
) -> None:
    """Removes the tasks once the archive has them. An `up` keeps the others, and raises for them."""
    unarchived = archive_tasks(session, handle, shim, owner, ids)
    try:
        insist(session, handle, unarchived, "it is not removed")
    except ArchiveError:
        shim.stop(owner, unarchived)
        shim.remove(owner, [task_id for task_id in ids if task_id not in unarchived])
        raise
    shim.remove(owner, ids)


def archive_machine(session: Session, handle: NodeHandle, shim: ShimClient) -> Unarchived:
    """Stops and archives all tasks of a machine that is about to go, while their volumes are mounted."""
    return (
        archive_reported(session, handle, shim, signal_all_tasks(shim)) if archive_of(session, handle) else {}
    )


def signal_all_tasks(shim: ShimClient) -> Sequence[TaskReport]:
    """Empties the queues of a machine that is about to go, and signals its tasks without waiting for them.

    Returns all the tasks that it had, ended ones too.
    """
    listed = shim.observe().tasks
    tasks = [task for task in listed if task.active or task.state == "queued"]
    for owner in sorted({task.owner for task in tasks}):
        shim.stop(owner, [task.id for task in tasks if task.owner == owner], pause=True, wait=False)
    return listed


class StillMounted(HostError):
    """A volume was left attached, since we could not log in to unmount it."""


def release_volume(
    session: Session, handle: NodeHandle, keys: Keyring, volume: str, disk: Ref | None, force: bool
) -> None:
    """Stops the jobs that use a volume on this node, archives them, unmounts it and detaches it.

    GCP and Azure pull a disk from under its mount if asked, so only `force` gets past a failed unmount.
    """
    assert handle.account and handle.machine
    cloud, answered = session.cloud(handle.account), False
    try:
        # A machine that has been started since the last listing has mounted the volume again.
        if not all(_is_down(session, handle, keys, cached) for cached in (True, False)):
            with connect_shim(session, _as_listed(session, handle), keys) as shim:
                own = [task for task in shim.observe().tasks if task.owner == handle.owner]
                users, answered = [task for task in own if volume in task_volumes(task)], True
                shim.stop(handle.owner, [task.id for task in users if task.active or task.state == "queued"])
                unarchived = archive_reported(session, handle, shim, users)
                warn_of(handle, unarchived, f"the outputs that it has on volume {volume} stay only there")
                shim.unmount(handle.owner, volume)
    except HostError as error:
        if disk and not find_attachment(cloud, disk, handle.machine):
            return
        if not _is_down(session, handle, keys, cached=False):
            if not force:
                raise (HostError if answered else StillMounted)(
                    f"Volume {volume} was left attached to {handle.node}, since it could not be unmounted: "
                    f"{error}\nTry again, or set force_detach: true on the volume, which risks unwritten "
                    "data."
                ) from error
            log(f"warning: volume {volume} is detached from {handle.node} without an unmount: {error}")
    if disk:
        detach(cloud, disk, handle.machine, force, handle.timeouts)


def _as_listed(session: Session, handle: NodeHandle) -> NodeHandle:
    """Returns the handle with the address at which the cloud lately listed its machine."""
    if not (handle.machine and handle.account and handle.route):
        return handle
    machine = session.find_machine(handle.account, handle.owner, handle.machine, cached=True)
    return replace(handle, route=at_present_address(handle.route, machine)) if machine else handle


def _is_down(session: Session, handle: NodeHandle, keys: Keyring, cached: bool) -> bool:
    """Returns whether the cloud says that the node's machine is not running, or with `cached` lately said."""
    if not (handle.machine and handle.account):
        return False
    if handle.machine in session.terminated:
        return True
    machine = session.find_machine(handle.account, handle.owner, handle.machine, cached)
    if machine is None and handle.route and handle.place not in session.confirmed_gone:
        # Under another account's credentials every machine looks gone, and `destroy` would forget them all.
        if isinstance(
            probe_host(handle.route, keys, handle.timeouts.connect, session.open_transport), ProbeOk
        ):
            if cached:  # it may be newer than the listing
                return _is_down(session, handle, keys, cached=False)
            raise GpufleetError(unlisted_error(handle.node, handle.machine))
        session.confirmed_gone.add(handle.place)  # so that an operation waits for it only once
    return machine is None or machine.state != "running"
