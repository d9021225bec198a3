"""Makes, grows and deletes a volume's disk, or only registers one of the user's.

planning/volumes/protection.py decides what is refused and what a delete does.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gpufleet.clock import wait_until
from gpufleet.clouds import teardown
from gpufleet.clouds.disks import delete_disk
from gpufleet.clouds.errors import InUse
from gpufleet.clouds.launch.state import VISIBLE_SECONDS
from gpufleet.clouds.protocol import Storage
from gpufleet.errors import GpufleetError
from gpufleet.model import desired
from gpufleet.model.cloud import Account, Disk, DiskRequest, Ref
from gpufleet.model.job_plan import DiskLocation
from gpufleet.model.workloads import knows_volumes_by_size, takes_volumes_at_launch
from gpufleet.planning.volumes.protection import (
    drop_error,
    edit_errors,
    missing_disk_error,
    on_delete,
    register_errors,
)
from gpufleet.resources.support.base import Props, Provider, Resource, log, pack
from gpufleet.resources.support.session import Session


@dataclass(frozen=True)
class VolumeArgs:
    owner: str
    volume: desired.Volume
    account: Account
    site: DiskLocation  # only for making it
    tags: dict[str, str] = field(default_factory=dict)
    timeouts: desired.Timeouts = desired.Timeouts()
    found: Disk | None = None  # by Offers, in this operation


class VolumeProvider(Provider[VolumeArgs]):
    """Makes or finds the disk, and stores it as `result`. Every edit that would replace it is refused."""

    args_type = VolumeArgs

    def decide(self, old: Props[VolumeArgs] | None, new: Props[VolumeArgs]) -> dict[str, str]:
        args = new.args
        self.session.declared.add_volumes(args.owner, [args.volume])
        if args.found:
            _refuse(register_errors(args.volume, args.found, args.owner))
        return {}

    def has_work(self, old: Props[VolumeArgs], new: Props[VolumeArgs]) -> bool:
        args, volume, made = new.args, new.args.volume, old.need("result", Disk)
        disk = (
            args.found
            if args.found and args.found.ref == made.ref
            else _find_unseen(self.session, old.args, args, made)
        )
        drifted = disk is None or (not volume.volume_id and disk.retained != bool(volume.retain))
        if disk and knows_volumes_by_size(volume.backend) and not disk.attachments:
            drifted |= disk.size_gb < (volume.size_gb or 0)
        # The account's own tags are only for what is made beside a new disk, such as its resource group.
        account = replace(old.args.account, tags=args.account.tags)
        return drifted or replace(old.args, account=account, site=args.site, found=args.found) != args

    def apply(self, old: Props[VolumeArgs] | None, new: Props[VolumeArgs]) -> str:
        args, volume = new.args, new.args.volume
        cloud = self.session.cloud(args.account)
        if volume.volume_id:
            if not (disk := _find(cloud, args, volume.volume_id)):
                raise GpufleetError(
                    f"volumes.{volume.name}: {volume.volume_id} does not exist in {volume.region}."
                )
            return pack(replace(disk, attachments=()))
        assert volume.size_gb
        if known := old.need("result", Disk) if old else args.found:
            if not (disk := _find(cloud, args, known.ref.id)):
                raise GpufleetError(missing_disk_error(volume.name, known))
        else:
            disk = cloud.create_disk(_request(args))
        dropped = sorted(old.args.tags.keys() - args.tags.keys()) if old else []
        # A disk that an earlier `up` left or retained has that `up`'s tags.
        if (old.args.tags != args.tags if old else args.found) or disk.retained != bool(volume.retain):
            cloud.retag_disk(disk.ref, args.tags, dropped)
        if disk.attachments and knows_volumes_by_size(volume.backend):  # it grows once its node is gone
            return pack(replace(disk, retained=bool(volume.retain), attachments=()))
        # An earlier `up` may have only begun it, and the filesystem must not be grown to the old size.
        if disk.size_gb < volume.size_gb or (old and old.args.volume.size_gb != volume.size_gb):
            cloud.retrying(InUse).grow_disk(disk.ref, volume.size_gb)
        return pack(replace(disk, size_gb=volume.size_gb, retained=bool(volume.retain), attachments=()))

    def remove(self, old: Props[VolumeArgs]) -> None:
        args, volume, made = old.args, old.args.volume, old.get("result", Disk)
        declared = self.session.declared
        if made is None or volume.volume_id or (args.owner, volume.name) in declared.volumes:
            return
        cloud = self.session.cloud(args.account)
        disk = _find(cloud, args, made.ref.id)
        where = f"{made.ref.backend} {made.ref.zone or made.ref.region}"
        if disk is None:
            log(f"warning: volume {volume.name} is forgotten: this account has no {made.ref.id} in {where}.")
            return
        action = on_delete(volume, disk, during_up=bool(declared.owners))
        if action == "retain":
            if not disk.retained:  # the sweep goes by the tag
                cloud.retag_disk(disk.ref, args.tags, [])
            log(f"Volume {volume.name} is retained as {disk.ref.id} in {where}.")
        elif action == "refuse":
            raise GpufleetError(drop_error(volume.name, disk))
        else:
            _delete(self.session, args, disk)


def _find_unseen(session: Session, old: VolumeArgs, new: VolumeArgs, made: Disk) -> Disk | None:
    """Returns a disk that Offers did not see, and refuses the edits that Offers would have.

    Offers learns of a disk only in the `up` after the one that made it.
    """
    disk = _find(session.cloud(old.account), old, made.ref.id)
    if disk:
        _refuse(edit_errors(new.volume, old.volume, disk))
    elif not new.volume.volume_id:
        log(f"warning: {missing_disk_error(new.volume.name, made)}")
    return disk


def _delete(session: Session, args: VolumeArgs, disk: Disk) -> None:
    cloud = session.cloud(args.account)

    def holders(found: Disk | None) -> list[Ref]:
        """Returns our machines that have it, such as an interrupted `up`'s or one that has yet to end."""
        refs = [attachment.machine for attachment in found.attachments] if found else []
        return [ref for ref in refs if session.find_machine(args.account, args.owner, ref)]

    def goes_with_its_machines() -> bool:
        refs = holders(cloud.find_disk(disk.ref.region, disk.ref.id))
        going = {ref: ref.id for ref in refs if ref not in session.declared.machines}
        teardown.terminate(cloud, going, args.timeouts, True, args.owner)
        try:
            cloud.delete_disk(disk.ref)
        except InUse:  # a machine has it from its launch, and may not be listed yet
            return False
        return True

    if not takes_volumes_at_launch(disk.ref.backend):
        for ref in holders(disk):
            cloud.retrying(InUse).detach(disk.ref, ref, True)  # force can't harm a deleted disk
    elif wait_until(goes_with_its_machines, cloud.clock, VISIBLE_SECONDS):
        return
    delete_disk(cloud, disk.ref, args.timeouts)


def _refuse(errors: Iterable[str]) -> None:
    if text := "\n".join(errors):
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


def _find(cloud: Storage, args: VolumeArgs, disk_id: str) -> Disk | None:
    return cloud.find_disk(args.volume.region, disk_id)


class Volume(Resource, module="gpufleet", name="Volume"):
    provider_type = VolumeProvider
