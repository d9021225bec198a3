"""A disk that we made, or one of the user's that is only registered."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds.disks import delete_disk
from gpufleet.clouds.errors import InUse
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
from gpufleet.model import desired
from gpufleet.model.cloud import Account, Disk, DiskRequest
from gpufleet.model.runs import DiskLocation
from gpufleet.planning.volumes.protection import drop_error, edit_errors, missing_disk_error, register_errors
from gpufleet.resources.declared import declare, is_declared
from gpufleet.resources.support.base import Props, Provider, Resource, log, pack
from gpufleet.resources.support.session import cloud_of, find_machine


@dataclass(frozen=True)
class VolumeArgs:
    owner: str
    volume: desired.Volume
    account: Account
    site: DiskLocation  # only for making it
    tags: dict[str, str] = field(default_factory=dict)
    timeouts: desired.Timeouts = desired.Timeouts()
    found: Disk | None = None  # by Offers, in this run


def declare_volumes(owner: str, volumes: Iterable[desired.Volume]) -> None:
    """Marks this run as an `up`, which deletes none of these, whether or not they have a resource in it."""
    declare("up")
    declare("up", owner)
    for volume in volumes:
        declare("volume", owner, volume.name)


class VolumeProvider(Provider[VolumeArgs]):
    """Never replaced: every edit that would take that is refused."""

    args_type = VolumeArgs

    def decide(self, old: Props[VolumeArgs] | None, new: Props[VolumeArgs]) -> dict[str, str]:
        args = new.args
        declare_volumes(args.owner, [args.volume])
        if args.found:
            _refuse(register_errors(args.volume, args.found, args.owner))
        return {}

    def has_work(self, old: Props[VolumeArgs], new: Props[VolumeArgs]) -> bool:
        args, volume, made = new.args, new.args.volume, old.need("result", Disk)
        disk = args.found if args.found and args.found.ref == made.ref else _unseen(old.args, args, made)
        drifted = disk is None or (not volume.volume_id and disk.retained != bool(volume.retain))
        return drifted or replace(old.args, site=args.site, found=args.found) != args

    def apply(self, old: Props[VolumeArgs] | None, new: Props[VolumeArgs]) -> str:
        args, volume = new.args, new.args.volume
        cloud = cloud_of(args.account)
        if volume.volume_id:
            return pack(replace(_existing(args, volume.volume_id), attachments=()))
        assert volume.size_gb
        if known := old.need("result", Disk) if old else args.found:
            disk = _existing(args, known.ref.id)
        else:
            disk = with_retries(partial(cloud.create_disk, _request(args)), SYSTEM_CLOCK)
        dropped = sorted(old.args.tags.keys() - args.tags.keys()) if old else []
        # A disk that an earlier run left or retained has that run's tags.
        if (old.args.tags != args.tags if old else args.found) or disk.retained != bool(volume.retain):
            with_retries(partial(cloud.retag_disk, disk.ref, args.tags, dropped), SYSTEM_CLOCK)
        # An earlier run may have only begun it, and the filesystem must not be grown to the old size.
        if disk.size_gb < volume.size_gb or (old and old.args.volume.size_gb != volume.size_gb):
            with_retries(partial(cloud.grow_disk, disk.ref, volume.size_gb), SYSTEM_CLOCK, also=(InUse,))
        return pack(replace(disk, size_gb=volume.size_gb, retained=bool(volume.retain), attachments=()))

    def remove(self, old: Props[VolumeArgs]) -> None:
        args, volume, made = old.args, old.args.volume, old.need("result", Disk)
        if volume.volume_id or is_declared("volume", args.owner, volume.name):
            return
        cloud, disk = cloud_of(args.account), _find(args, made.ref.id)
        where = f"{made.ref.backend} {made.ref.zone or made.ref.region}"
        if disk is None:
            log(f"warning: volume {volume.name} is forgotten: this account has no {made.ref.id} in {where}.")
        elif volume.retain or disk.retained:
            if not disk.retained:  # the sweep goes by the tag
                with_retries(partial(cloud.retag_disk, disk.ref, args.tags, []), SYSTEM_CLOCK)
            log(f"Volume {volume.name} is retained as {disk.ref.id} in {where}.")
        elif volume.retain is None and is_declared("up"):
            # Offers refuses this in preview, unless it could not see the disk or its component was renamed.
            raise GpufleetError(drop_error(volume.name, disk))
        else:
            _delete(args, disk)


def _unseen(old: VolumeArgs, new: VolumeArgs, made: Disk) -> Disk | None:
    """Offers learns of a disk one run after it is made, and so has not judged an edit if it missed it."""
    disk = _find(old, made.ref.id)
    if disk:
        _refuse(edit_errors(new.volume, old.volume, disk))
    elif not new.volume.volume_id:
        raise GpufleetError(missing_disk_error(new.volume.name, made))
    return disk


def _delete(args: VolumeArgs, disk: Disk) -> None:
    cloud = cloud_of(args.account)
    for attachment in disk.attachments:
        # An interrupted run attached it, or its node doesn't answer. Force can't harm a disk that is deleted.
        if find_machine(args.account, args.owner, attachment.machine):
            with_retries(
                partial(cloud.detach, disk.ref, attachment.machine, True), SYSTEM_CLOCK, also=(InUse,)
            )
    delete_disk(cloud, disk.ref, args.timeouts, SYSTEM_CLOCK)


def _refuse(faults: Iterable[str]) -> None:
    if text := "\n".join(faults):
        raise GpufleetError(text)


def _request(args: VolumeArgs) -> DiskRequest:
    volume = args.volume
    assert volume.size_gb
    return DiskRequest(
        owner=args.owner,
        name=volume.name,
        region=volume.region,
        zone=args.site.zone,
        size_gb=volume.size_gb,
        type=args.site.type,
        iops=volume.iops,
        multi_attach=volume.multi_attach,
        encrypted=volume.encrypted,
        tags=args.tags,
    )


def _find(args: VolumeArgs, disk_id: str) -> Disk | None:
    return with_retries(lambda: cloud_of(args.account).find_disk(args.volume.region, disk_id), SYSTEM_CLOCK)


def _existing(args: VolumeArgs, disk_id: str) -> Disk:
    if disk := _find(args, disk_id):
        return disk
    raise GpufleetError(f"volumes.{args.volume.name}: {disk_id} does not exist in {args.volume.region}.")


class Volume(Resource, module="gpufleet", name="Volume"):
    provider_type = VolumeProvider
