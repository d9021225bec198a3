"""How a resource gets to the shim of its node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds.disks import detach, is_attached
from gpufleet.errors import GpufleetError
from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.hosts.probe import probe_host
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.access import Keyring, Route
from gpufleet.model.cloud import Account, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.model.nodes import Node, ProbeOk
from gpufleet.planning.jobs.tasks import task_volumes
from gpufleet.planning.nodes.checks import unlisted_error
from gpufleet.resources.declared import declare, is_declared
from gpufleet.resources.support.base import log
from gpufleet.resources.support.session import cloud_of, find_machine, login_only


@dataclass(frozen=True)
class NodeHandle:
    owner: str  # of the machine
    node: str
    place: str
    route: Route | None = None  # None in preview, for a node that is still to be bought
    machine: Ref | None = None
    account: Account | None = None
    timeouts: Timeouts = Timeouts()


def handle_of(node: Node, owner: str, account: Account | None, timeouts: Timeouts) -> NodeHandle:
    machine = node.machine
    return NodeHandle(
        owner=machine.owner if machine else owner,
        node=node.name,
        place=node.uid,
        route=node.route,
        machine=node.ref,
        account=account and login_only(account),
        timeouts=timeouts,
    )


def keys_for(route: Route | None, keyring: Keyring) -> Keyring:
    hops = (route.target, route.jump) if route else ()
    return {hop.key: keyring[hop.key] for hop in hops if hop and hop.key in keyring}


@contextmanager
def connect_shim(address: NodeHandle, keys: Keyring) -> Iterator[ShimClient]:
    if address.route is None:
        raise Unreachable(f"{address.node} has no address.")
    with open_transport(address.route, keys, address.timeouts.connect) as transport:
        yield ShimClient(transport)


def clean_up(address: NodeHandle, keys: Keyring, what: str, action: Callable[[ShimClient], None]) -> None:
    """Undo something on a host that may be gone.

    No fault in reaching a cloud node stops this, or it would stop the terminate that follows.
    """
    if _is_down(address, keys):
        return
    try:
        with connect_shim(address, keys) as shim:
            action(shim)
    except HostError as error:
        if not address.machine and not isinstance(error, Unreachable):
            raise HostError(
                f"Could not remove {what} from {address.node}: {error}\nIf the host is no longer yours, "
                "forget this resource with `pulumi state delete URN`; `pulumi stack --show-urns` lists them."
            ) from error
        log(f"warning: {what} on {address.node} is forgotten, and may still be there: {error}")


class StillMounted(HostError):
    """We could not get in to unmount a volume, so it was left attached."""


def release_volume(address: NodeHandle, keys: Keyring, volume: str, disk: Ref | None, force: bool) -> None:
    """Stop its jobs, unmount it and detach it.

    GCP and Azure pull a disk from under its mount if asked, so only `force` gets past a failed unmount.
    """
    assert address.account and address.machine
    cloud, answered = cloud_of(address.account), False
    try:
        if not _is_down(address, keys):
            with connect_shim(address, keys) as shim:
                tasks = [task for task in shim.observe().tasks if task.owner == address.owner and task.active]
                answered = True
                shim.stop(address.owner, [task.id for task in tasks if volume in task_volumes(task)])
                shim.unmount(address.owner, volume)
    except HostError as error:
        if disk and not is_attached(cloud, disk, address.machine, SYSTEM_CLOCK):
            return
        if not force:
            raise (HostError if answered else StillMounted)(
                f"Volume {volume} was left attached to {address.node}, since it could not be unmounted: "
                f"{error}\nTry again, or set force_detach: true on the volume, which risks unwritten data."
            ) from error
        log(f"warning: volume {volume} is detached from {address.node} without an unmount: {error}")
    if disk:
        detach(cloud, disk, address.machine, force, address.timeouts, SYSTEM_CLOCK)


def _is_down(address: NodeHandle, keys: Keyring) -> bool:
    if not (address.machine and address.account):
        return False
    machine = find_machine(address.account, address.owner, address.machine)
    if machine is None and address.route and not is_declared("gone", address.place):
        # Under another account's credentials every machine looks gone, and `destroy` would forget them all.
        if isinstance(probe_host(address.route, keys, address.timeouts.connect), ProbeOk):
            raise GpufleetError(unlisted_error(address.node, address.machine))
        declare("gone", address.place)  # so that a run waits for it only once
    return machine is None or machine.state != "running"
