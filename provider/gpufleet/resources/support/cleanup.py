"""Removes what no resource's own delete would remove, or not soon enough."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from gpufleet.clouds import teardown
from gpufleet.clouds.errors import CloudError
from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Account
from gpufleet.model.desired import ArchiveSettings, Timeouts
from gpufleet.model.nodes import Node
from gpufleet.model.tasks import HostTasks
from gpufleet.parallel import MAX_THREADS, in_parallel
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.planning.nodes.power import can_stop
from gpufleet.resources.support.archiving import Unarchived, unarchived_fault
from gpufleet.resources.support.base import log, noting
from gpufleet.resources.support.node_handle import NodeHandle, handle_of
from gpufleet.resources.support.session import Session
from gpufleet.text import format_names


@dataclass
class Vacated:
    """What came of vacating nodes, by uid."""

    reports: HostTasks = field(default_factory=dict)  # the last ones that they gave
    # By uid, the nodes that must not be terminated, each with any runs that the archive is known to lack.
    unarchived: dict[str, tuple[NodeHandle, Unarchived]] = field(default_factory=dict)

    def faults(self, stopped: Collection[str] = ()) -> list[str]:
        """Returns a fault for each of those nodes. The uids in `stopped` no longer bill."""
        return [
            unarchived_fault(replace(handle, price=0.0), runs, "its node is stopped, and keeps its disk")
            if uid in stopped
            else unarchived_fault(handle, runs, "its node is not terminated")
            for uid, (handle, runs) in sorted(self.unarchived.items())
        ]


def vacate_nodes(
    session: Session,
    nodes: Sequence[Node],
    owner: str,
    accounts: Mapping[str, Account],
    keys: Keyring,
    timeouts: Timeouts,
    archive: ArchiveSettings | None,
) -> Vacated:
    """Stops all jobs on the nodes, archives their runs and unmounts their volumes."""
    vacated = Vacated()
    if not (registered := [node for node in nodes if node.registered]):
        return vacated
    from gpufleet.hosts.shim_client import ShimClient
    from gpufleet.resources.support.shim_access import archive_machine, clean_up, signal_all_tasks

    with_tasks = {node.uid for node in registered if node.has_tasks}

    def signal(handle: NodeHandle) -> None:
        clean_up(session, handle, keys, "a job", signal_all_tasks)

    def vacate(handle: NodeHandle) -> None:
        # None until it is known, since `clean_up` passes over a node that is down or doesn't answer.
        runs: Unarchived | None = None if handle.place in with_tasks and archive else {}

        def action(shim: ShimClient) -> None:
            nonlocal runs
            runs = archive_machine(session, handle, shim) if runs is None else runs
            vacated.reports[handle.place] = shim.vacate().tasks

        clean_up(session, handle, keys, "a job", action)
        if runs or (runs is None and not _has_ended(session, handle)):
            vacated.unarchived[handle.place] = handle, runs or {}

    session.forget_listings()  # they may be older than the plan
    handles = [handle_of(node, owner, accounts[node.backend], timeouts, archive) for node in registered]
    in_parallel(signal, handles[MAX_THREADS:])  # these get a thread only once another node's jobs have ended
    in_parallel(vacate, handles)
    return vacated


def _has_ended(session: Session, handle: NodeHandle) -> bool:
    assert handle.account and handle.machine
    machine = session.find_machine(handle.account, handle.owner, handle.machine, cached=True)
    return machine is None or has_ended(machine) or machine.preempted


def terminate_nodes(
    session: Session,
    nodes: Sequence[Node],
    owner: str,
    accounts: Mapping[str, Account],
    timeouts: Timeouts,
    faults: list[str],
    wait: bool,
) -> list[str]:
    """Terminates machines ahead of their Instances, which a failed update never deletes. Returns their uids.

    A cloud that fails is added to `faults`, and holds up no other.
    """

    def terminate(backend: str) -> None:
        names = {node.ref: node.name for node in nodes if node.ref and node.backend == backend}
        with noting(faults):
            cleans = not keeps_aux_resources(backend)
            teardown.terminate(session.cloud(accounts[backend]), names, timeouts, wait or cleans, owner)
            session.terminated.update(names)
            if cleans:
                with tracking_launch(session, owner, accounts) as regions:
                    regions.update((backend, ref.region) for ref in names)

    if nodes:
        log(f"Releasing {format_names(node.name for node in nodes)}")
    in_parallel(terminate, {node.backend for node in nodes})
    return [node.uid for node in nodes if node.ref in session.terminated]


def stop_nodes(session: Session, nodes: Sequence[Node], accounts: Mapping[str, Account]) -> list[str]:
    """Stops those of the nodes that we could start again, and returns their uids."""

    def stop(node: Node) -> str | None:
        assert node.ref
        account = accounts[node.backend]
        try:
            if not can_stop(node) or session.missing_to_start(account, node.ref):
                return None
            session.cloud(account).stop([node.ref])
        except GpufleetError as error:
            log(f"warning: {node.name} could not be stopped: {error}")
            return None
        return node.uid

    return list(filter(None, in_parallel(stop, nodes)))


def keeps_aux_resources(backend: str) -> bool:
    """Returns whether unused auxiliary resources stay while their region has machines.

    A network's parts serve all of those. Any other cloud's, such as keys, go with the last that uses them.
    """
    return capabilities(backend).networks


def sweep(session: Session, account: Account, region: str, owner: str, timeouts: Timeouts) -> None:
    """Removes all that the owner has in the region, but for retained volumes."""
    for name in teardown.sweep(session.cloud(account), region, owner, timeouts):
        log(f"Removed {name} in {region}")


def release_unused_addresses(
    session: Session, account: Account, region: str, owner: str, timeouts: Timeouts
) -> None:
    """Releases addresses that serve no machine. A failure is only a warning."""
    try:
        for name in teardown.release_unused_addresses(session.cloud(account), region, owner, timeouts):
            log(f"Removed unused {name} in {region}")
    except CloudError as error:
        log(f"warning: could not check for unused addresses in {region}: {error}")


@contextmanager
def tracking_launch(
    session: Session, owner: str, accounts: Mapping[str, Account]
) -> Iterator[set[tuple[str, str]]]:
    """Yields a set for the backends and regions that a launch tries in vain, and cleans those afterwards.

    Fleets share their auxiliary resources, so the last launch to end cleans for all while none starts.
    """
    launches = session.launches
    regions: set[tuple[str, str]] = set()

    def clean(key: tuple[str, str, str]) -> None:
        _delete_unused_aux_resources(session, launches.unused_regions.pop(key), key[2], key[0])

    with launches.lock:
        launches.active += 1
    try:
        yield regions
    finally:
        with launches.lock:
            launches.active -= 1
            launches.unused_regions |= {
                (owner, backend, name): accounts[backend] for backend, name in regions
            }
            if not launches.active:
                in_parallel(clean, launches.unused_regions)


def _delete_unused_aux_resources(session: Session, account: Account, region: str, owner: str) -> None:
    cloud = session.cloud(account)
    try:
        if not (keeps_aux_resources(account.backend) and teardown.has_live_machines(cloud, region, owner)):
            for resource in teardown.owned_aux_resources(cloud, region, owner):
                if not resource.in_use:
                    cloud.delete_aux_resource(resource)
    except CloudError as error:
        log(f"What launches in {region} made on the side stays until `pulumi destroy`: {error}")
