"""Turns nodes, runs and volumes into the scheduler's input."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Disk
from gpufleet.model.desired import Job, Volume
from gpufleet.model.hardware import Shape
from gpufleet.model.job_plan import Mount
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.placement import Host, Unplaced, UsedShare, VolumeState
from gpufleet.model.queues import Layout
from gpufleet.model.tasks import Share
from gpufleet.model.workloads import sells_containers
from gpufleet.planning.jobs.others import (
    foreign_jobs,
    name_of_foreign_job,
    name_of_task,
    ready_jobs_of_others,
)
from gpufleet.planning.jobs.runs import Runs, active_allocations
from gpufleet.planning.jobs.tasks import reported_master_port
from gpufleet.planning.nodes.status import is_unreachable
from gpufleet.planning.volumes.attachments import Mounts
from gpufleet.scheduler.blocks import block_count
from gpufleet.scheduler.topology import has_slices, lay_out
from gpufleet.shim.gpu_indices import label
from gpufleet.shim.shares import unusable_share
from gpufleet.text import format_names


def total_blocks(node: Node) -> int | None:
    """Returns how many blocks the node has, or None until its shape is known. Raises if it doesn't divide."""
    if node.shape is None:
        return None
    try:
        return block_count(node.shape, node.blocks)
    except GpufleetError as error:
        # A host that lost a GPU no longer divides. It takes no new job, and must not stop the operation.
        if node.health == "failure":
            return 1
        raise GpufleetError(f"fleets.{node.fleet}: {node.uid}: {error}") from None


def layout_of(node: Node) -> Layout:
    """Returns the blocks of a node whose shape is known."""
    assert node.shape
    return lay_out(node.shape, node.facts, total_blocks(node) or 1, node.blocks == "flexible")


def hosts_of(
    nodes: Iterable[Node], runs: Runs, jobs: Sequence[Job], foreign: Mapping[str, Sequence[UsedShare]]
) -> tuple[Host, ...]:
    """Returns the nodes that can run jobs as the scheduler's hosts, with the shares that are in use.

    The owner's tasks outside `runs` hold nothing, since they are stopped before anything starts.
    """
    declared = {job.name: job for job in jobs}
    used = defaultdict(list)
    for job, allocation in active_allocations(runs):
        if allocation.state != "queued":
            share = allocation.share
            used[allocation.place].append(
                UsedShare.of(declared[job], share) if job in declared else UsedShare(job, share)
            )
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
            held=_with_slices((*used[node.uid], *foreign.get(node.uid, ())), node.shape),
            closed=_why_closed(node),
            cluster=node.cluster,
            backend=node.backend,
            region=node.offer.region if node.offer else None,
            zone=node.zone,
            hostname=node.hostname,
            offer=node.offer,
            flexible=node.blocks == "flexible",
            workload=node.workload,
        )
        hosts.append(host)
    return tuple(hosts)


def _with_slices(held: Iterable[UsedShare], shape: Shape) -> tuple[UsedShare, ...]:
    """Returns the shares with the MIG slices of each GPU that one holds whole, as the first release's do."""
    if not has_slices(shape.gpus):
        return tuple(held)

    def widened(share: Share) -> Share:
        slices = (gpu.index for gpu in shape.gpus if gpu.slice_of in share.gpus)
        return replace(share, gpus=(*share.gpus, *slices))

    return tuple(replace(used, share=widened(used.share)) for used in held)


def foreign_shares(
    nodes: Iterable[Node], probes: Probes, owners: Collection[str]
) -> dict[str, tuple[UsedShare, ...]]:
    """Returns what other stacks' tasks and other users' jobs hold, and the unusable GPUs, by uid."""
    return {node.uid: held for node in nodes if (held := tuple(_foreign_shares(node, probes, owners)))}


def _foreign_shares(node: Node, probes: Probes, owners: Collection[str]) -> Iterator[UsedShare]:
    for gpu in node.failed_gpus:
        yield UsedShare(
            f"a failure of GPU {label(gpu)}", Share(**unusable_share([gpu])), endless=True, kind="failed"
        )
    report = report_of(node, probes)
    if report is None:
        return
    for task in report.tasks:
        if task.active and task.owner not in owners:
            ports = tuple(port.host for port in task.ports if port.host)
            name, port = name_of_task(task), reported_master_port(task)
            yield UsedShare(name, task.share, ports, port, "restart" in task.labels)
    for job in foreign_jobs(report):
        yield UsedShare(name_of_foreign_job(job), Share((), job.gpus, (), 0), endless=True)
    gpus_by_user = defaultdict(set)
    for process in report.outside_processes:
        gpus_by_user[process.user].add(process.gpu)
    for user, gpus in sorted(gpus_by_user.items()):
        name = f"{user}'s process outside gpufleet" if user else "a process outside gpufleet"
        yield UsedShare(name, Share(**unusable_share(gpus)), kind="outside")


class ForeignLoad(NamedTuple):
    """Other stacks' ready jobs in a node's queue."""

    size: float  # a full host counts as 1
    jobs: tuple[str, ...]


def foreign_loads(nodes: Iterable[Node], probes: Probes, owner: str) -> dict[str, ForeignLoad]:
    """Returns the load of other stacks' ready jobs on each node that has any, by name."""
    loads = {}
    for node in nodes:
        if (report := report_of(node, probes)) and (jobs := ready_jobs_of_others(report, [owner])):
            assert node.shape
            ready = (t for t in report.tasks if t.state == "queued" and not t.blocked and t.owner != owner)
            # Their blocks may be of another size than ours.
            size = sum(task.share.memory_mib for task in ready) / node.shape.memory_mib
            loads[node.name] = ForeignLoad(size, jobs)
    return loads


def _why_closed(node: Node) -> str | None:
    """Returns why the node takes no new job, or None if it takes them."""
    if node.stopped:
        return "stopped"
    if is_unreachable(node):
        return "unreachable"
    if node.drain:
        return "drained"
    return "unhealthy" if _has_failed(node) else None


def _has_failed(node: Node) -> bool:
    """Returns whether the whole host has failed. A new machine has with any GPU, so that it is given back."""
    return node.health == "failure" and (node.is_new or not node.failed_gpus)


def mounts_of(runs: Runs, jobs: Sequence[Job], multi_attach: Collection[str]) -> Mounts:
    """Returns the mounts that the runs' active allocations need.

    Only a volume in `multi_attach` is ever mounted read-only. Any other is mounted writable, since each job
    has its own read-only view of it.
    """
    uses = {job.name: job.volumes for job in jobs}
    mounts: Mounts = {}
    for job, allocation in active_allocations(runs):
        for index, volume in enumerate(allocation.volumes):
            # A run that waits for its restart may have mounts that its job no longer lists.
            only_reads = index < len(uses[job]) and uses[job][index].read_only
            other = mounts.get((volume, allocation.place))
            read_only = volume in multi_attach and only_reads and (other is None or other.read_only)
            mounts[volume, allocation.place] = Mount(volume, allocation.node, allocation.place, read_only)
    return mounts


def multi_attach_volumes(volumes: Sequence[Volume], disks: Mapping[str, Disk]) -> set[str]:
    """Returns the names of the multi-attach volumes. Once a volume has a disk, the disk decides."""
    return {v.name for v in volumes if (disks[v.name].multi_attach if v.name in disks else v.multi_attach)}


def volume_states(
    volumes: Sequence[Volume], disks: Mapping[str, Disk], mounts: Iterable[Mount], nodes: Sequence[Node] = ()
) -> tuple[VolumeState, ...]:
    """Returns where each volume is, and which hosts read and write it.

    Those of `nodes` that are unreachable keep their disks, so nothing is bought for a job that needs one.
    So do those that were bought with them.
    """
    unreachable = {n.ref.key: n for n in nodes if n.ref and n.reachable is False and not n.stopped}
    stuck = {
        (name, node.uid): Mount(name, node.name, node.uid)
        for name, disk in disks.items()
        for attachment in disk.attachments
        if (node := unreachable.get(attachment.machine.key))
    }
    stuck |= {
        (name, node.uid): Mount(name, node.name, node.uid)
        for node in nodes
        for name in (node.workload.volumes if node.workload else ())
    }
    by_volume = defaultdict(list)
    for mount in (stuck | {(mount.volume, mount.place): mount for mount in mounts}).values():
        by_volume[mount.volume].append(mount)
    return tuple(_volume_state(volume, disks.get(volume.name), by_volume[volume.name]) for volume in volumes)


def _volume_state(volume: Volume, disk: Disk | None, mounts: Sequence[Mount]) -> VolumeState:
    if disk is None:
        state = VolumeState(
            volume.name, volume.backend, volume.region, volume.zone, volume.type, volume.multi_attach
        )
    else:
        ref = disk.ref
        state = VolumeState(volume.name, ref.backend, ref.region, ref.zone, disk.type, disk.multi_attach)
    if sells_containers(state.backend):
        return replace(state, shared=True)
    # A reader keeps the mode of the writer that it shared its host with.
    writers = [m.node for m in mounts if not m.read_only or (disk and m.node in disk.writers)]
    # Under a name of no host, so a writer waits even beside a reader: not every cloud can change the mode.
    readers = [f"{mount.node} (read-only)" for mount in mounts if mount.node not in writers]
    foreign_attachments = disk.strangers if disk else ()
    (readers if state.multi_attach else writers).extend(foreign_attachments)
    return replace(state, readers=tuple(readers), writer=next(iter(writers), None))


def pending_while_hosts_unknown(
    unplaced: Mapping[str, Unplaced], nodes: Iterable[Node]
) -> dict[str, Unplaced]:
    """Returns `unplaced`, with every job pending if what some host can hold is not known.

    No job is unschedulable while a host that we have never seen, or a broken one, might hold it.
    """
    unknown = [node.name for node in nodes if node.shape is None or (_has_failed(node) and not node.offer)]
    if not unknown:
        return dict(unplaced)
    doubt = f"what {format_names(unknown)} can hold is not known yet"
    return {
        job: replace(why, status="pending", reason=f"{why.reason}; {doubt}") for job, why in unplaced.items()
    }
