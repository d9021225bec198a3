"""Nodes and runs, as the scheduler sees them, and its placements as runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Disk
from gpufleet.model.desired import Job, Volume
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.placement import Host, Placement, Unplaced, UsedShare, VolumeState
from gpufleet.model.runs import Allocation, Mount, Run
from gpufleet.model.tasks import Share
from gpufleet.planning.jobs.reconcile import Reconciliation
from gpufleet.scheduler.blocks import block_count
from gpufleet.text import format_names


def total_blocks(node: Node) -> int | None:
    if node.shape is None:
        return None
    try:
        return block_count(node.shape, node.blocks)
    except GpufleetError as error:
        # A host that lost a GPU no longer divides. It is closed, and must not stop the deploy.
        if node.health == "failure":
            return 1
        raise GpufleetError(f"fleets.{node.fleet}: {node.uid}: {error}") from None


def hosts_of(
    nodes: Iterable[Node], ledger: Reconciliation, jobs: Sequence[Job], probes: Probes, owner: str
) -> tuple[Host, ...]:
    """Our own tasks outside the ledger hold nothing: they are stopped before anything starts."""
    ports = {job.name: job.host_ports for job in jobs}
    held = defaultdict(list)
    for run, _, rank in ledger.active_ranks():
        held[rank.place].append(UsedShare(run.job, rank.share, ports.get(run.job, ())))
    hosts = []
    for node in nodes:
        blocks = total_blocks(node)
        if node.bare or node.shape is None or blocks is None:
            continue
        host = Host(
            name=node.name,
            fleet=node.fleet,
            shape=node.shape,
            blocks=blocks,
            facts=node.facts,
            held=(*held[node.uid], *_held_by_others(node, probes, owner)),
            closed=_closed(node),
            cluster=node.cluster,
            backend=node.backend,
            region=node.offer.region if node.offer else None,
            zone=node.zone,
            hostname=node.hostname,
            offer=node.offer,
        )
        hosts.append(host)
    return tuple(hosts)


def _held_by_others(node: Node, probes: Probes, owner: str) -> Iterable[UsedShare]:
    report = report_of(node, probes)
    if report is None:
        return
    for task in report.tasks:
        if task.active and task.owner != owner:
            ports = tuple(port.host for port in task.ports if port.host)
            yield UsedShare(f"{task.job} (another stack's)", task.share, ports)
    if report.foreign_gpus:
        yield UsedShare("another user's job", Share((), report.foreign_gpus, (), 0))


def _closed(node: Node) -> str | None:
    if node.stopped:
        return "stopped"
    if node.reachable is False and node.status != "provisioning":
        return "unreachable"
    return "unhealthy" if node.health == "failure" else None


def mounts_of(
    runs: Iterable[Run], jobs: Sequence[Job], shared: Mapping[str, bool]
) -> dict[tuple[str, str], Mount]:
    """What the unfinished runs need, by volume and place. `shared` says which volumes are multi-attach.

    A single-attach volume is mounted writable, since each job has its own read-only view of it.
    """
    uses = {job.name: job.volumes for job in jobs}
    mounts: dict[tuple[str, str], Mount] = {}
    for run in runs:
        for rank in run.ranks if not run.finished else ():
            for number, volume in enumerate(rank.volumes if rank.active else ()):
                # A run that waits for its restart may have mounts that its job no longer lists.
                reads = number < len(uses[run.job]) and uses[run.job][number].read_only
                other = mounts.get((volume, rank.place))
                read_only = shared.get(volume, False) and reads and (other is None or other.read_only)
                mounts[volume, rank.place] = Mount(volume, rank.node, rank.place, read_only)
    return mounts


def multi_attach(volumes: Sequence[Volume], disks: Mapping[str, Disk]) -> dict[str, bool]:
    return {v.name: disks[v.name].multi_attach if v.name in disks else v.multi_attach for v in volumes}


def volume_states(
    volumes: Sequence[Volume], disks: Mapping[str, Disk], mounts: Iterable[Mount], nodes: Sequence[Node] = ()
) -> tuple[VolumeState, ...]:
    """Those of `nodes` that don't answer keep their disks, so nothing is bought for a job that needs one."""
    silent = {n.ref.id.lower(): n for n in nodes if n.ref and n.reachable is False and not n.stopped}
    held = {
        (name, node.uid): Mount(name, node.name, node.uid)
        for name, disk in disks.items()
        for attachment in disk.attachments
        if (node := silent.get(attachment.machine.id.lower()))
    }
    by_volume = defaultdict(list)
    for mount in (held | {(mount.volume, mount.place): mount for mount in mounts}).values():
        by_volume[mount.volume].append(mount)
    return tuple(_site(volume, disks.get(volume.name), by_volume[volume.name]) for volume in volumes)


def _site(volume: Volume, disk: Disk | None, mounts: Sequence[Mount]) -> VolumeState:
    if disk is None:
        site = VolumeState(
            volume.name, volume.backend, volume.region, volume.zone, volume.type, volume.multi_attach
        )
    else:
        ref = disk.ref
        site = VolumeState(volume.name, ref.backend, ref.region, ref.zone, disk.type, disk.multi_attach)
    # A reader keeps the mode of the writer that it shared its host with.
    writers = [m.node for m in mounts if not m.read_only or (disk and m.node in disk.writers)]
    # Under a name of no host, so a writer waits even beside a reader: not every cloud can change the mode.
    readers = [f"{mount.node} (read-only)" for mount in mounts if mount.node not in writers]
    (readers if site.multi_attach else writers).extend(disk.strangers if disk else ())
    return replace(site, readers=tuple(readers), writer=next(iter(writers), None))


def new_runs(
    placements: Mapping[str, Sequence[Placement]],
    ledger: Reconciliation,
    nodes: Iterable[Node],
    fleet_envs: Mapping[str, str],
    serial: int | None,
) -> dict[str, Run]:
    """With no `serial` they are forecasts."""
    by_name = {node.name: node for node in nodes}
    runs = {}
    for job in ledger.waiting:
        if job.name not in placements:
            continue
        ranks = []
        for placement in placements[job.name]:
            node = by_name[placement.node]
            env = fleet_envs.get(node.fleet, "")
            ranks.append(
                Allocation(node.name, node.uid, placement.share, placement.volumes, node.internal_ip, env)
            )
        run = Run(job.name, job.fingerprint, tuple(ranks), serial or 0, forecast=serial is None)
        if restart := ledger.restarts.get(job.name):
            retried = restart.ended.fingerprint == job.fingerprint
            run = replace(run, first_failed_at=restart.ended.first_failed_at if retried else None)
            run = replace(run, serial=serial or restart.ended.serial)
        runs[job.name] = run
    return runs


def pending_while_hosts_unknown(
    unplaced: Mapping[str, Unplaced], nodes: Iterable[Node]
) -> dict[str, Unplaced]:
    """No job is unschedulable while a host that we have never seen, or a broken one, might hold it."""
    unseen = [
        node.name for node in nodes if node.shape is None or (node.health == "failure" and not node.offer)
    ]
    if not unseen:
        return dict(unplaced)
    return {
        job: Unplaced("pending", f"{why.reason}; what {format_names(unseen)} can hold is not known yet")
        for job, why in unplaced.items()
    }
