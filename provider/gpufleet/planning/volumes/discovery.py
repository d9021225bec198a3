"""Finds which disk belongs to a volume, and which machines have it attached."""

from collections.abc import Sequence
from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import VOLUME_TAG, Disk
from gpufleet.model.desired import Volume
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.spec.unknown import holds_unknown


def can_be_looked_up(volume: Volume) -> bool:
    """Returns whether all that identifies the volume's disk is known, which in a preview it may not be."""
    return not holds_unknown([volume.backend, volume.region, volume.volume_id])


def tagged_disk(name: str, listed: Sequence[Disk]) -> Disk | None:
    """Returns the listed disk that has this volume's tags, if any. Raises if there are several.

    A copy, as from a backup, can carry a disk's tags. A guess between the two could be the stale one.
    """
    disks = [disk for disk in listed if disk.name == name]
    if len(disks) > 1:
        ids = " and ".join(sorted(disk.ref.id for disk in disks))
        raise GpufleetError(
            f"volumes.{name}: {ids} each carry its tags. Take the tag {VOLUME_TAG} off the copy."
        )
    return disks[0] if disks else None


def with_disk_users(name: str, disk: Disk, nodes: Sequence[Node], probes: Probes, owner: str) -> Disk:
    """Returns the disk with its attachments to machines that have no shim of ours, and with its writers."""
    ours = {node.machine.ref.key for node in nodes if node.machine and not node.bare}
    foreign_attachments = [
        attachment.machine.id or "another machine"
        for attachment in disk.attachments
        if attachment.machine.key not in ours
    ]
    writers = [
        node.name
        for node in nodes
        if (report := report_of(node, probes))
        for mount in report.mounts
        if (mount.owner, mount.volume) == (owner, name) and not mount.read_only
    ]
    return replace(disk, strangers=tuple(sorted(foreign_attachments)), writers=tuple(writers))
