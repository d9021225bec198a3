"""Attaches one volume to one machine, and mounts it there."""

from dataclasses import dataclass, replace

from gpufleet.clouds.disks import attach
from gpufleet.hosts.errors import HostError
from gpufleet.model.cloud import Attachment, Ref
from gpufleet.model.tasks import VolumeMount
from gpufleet.resources.support.base import Props, Provider, Resource, log, pack
from gpufleet.resources.support.shim_access import NodeHandle, StillMounted, connect_shim, release_volume


@dataclass(frozen=True)
class VolumeAttachmentArgs:
    address: NodeHandle
    volume: str
    disk: Ref | None = None  # None in preview, until it is made
    size_gb: int | None = None
    ours: bool = False  # we made the disk
    read_only: bool = False
    force_detach: bool = False
    reachable: bool = True
    ready: bool = False


@dataclass(frozen=True)
class Mounted:
    attachment: Attachment
    size_gb: int | None = None  # that the filesystem was grown to


_Props = Props[VolumeAttachmentArgs]


class VolumeAttachmentProvider(Provider[VolumeAttachmentArgs]):
    args_type = VolumeAttachmentArgs

    def decide(self, old: _Props | None, new: _Props) -> dict[str, str]:
        self.session.declared.attachments.add((new.args.disk, new.args.address.place))
        return {}

    def needs_replacing(self, old: _Props, new: _Props) -> bool:
        return old.args.address.place != new.args.address.place

    def has_work(self, old: _Props, new: _Props) -> bool:
        edited = replace(old.args, ready=new.args.ready, reachable=new.args.reachable) != new.args
        return edited or old.keys != new.keys or _must_mount(old, new.args)

    def apply(self, old: _Props | None, new: _Props) -> str | None:
        args, handle = new.args, new.args.address
        if not _must_mount(old, args):
            return old.raw.get("result") if old else None
        assert args.disk and handle.account and handle.machine
        cloud = self.session.cloud(handle.account)
        attachment = attach(cloud, args.disk, handle.machine, args.read_only, handle.timeouts)
        mount = VolumeMount(handle.owner, args.volume, attachment.device, args.ours, args.read_only)
        try:
            with connect_shim(self.session, handle, new.keys) as shim:
                shim.mount(mount)
        except HostError as error:
            mounted = old and old.get("result", Mounted)
            if not (mounted and args.ready):
                raise
            # Jobs can use it as it is, so the rest of the deploy goes on.
            log(f"warning: volume {args.volume} keeps its old size until an `up` can grow it: {error}")
            return pack(mounted)
        return pack(Mounted(attachment, args.size_gb))

    def remove(self, old: _Props) -> None:
        args = old.args
        if (args.disk, args.address.place) in self.session.declared.attachments:
            return
        try:
            release_volume(self.session, args.address, old.keys, args.volume, args.disk, args.force_detach)
        except StillMounted as error:
            # Failing would keep a dead node billing. Its terminate shuts it down, and so frees the disk.
            log(f"warning: {error}")


def _must_mount(old: _Props | None, args: VolumeAttachmentArgs) -> bool:
    mounted = old and old.get("result", Mounted)
    return args.reachable and not (args.ready and mounted and mounted.size_gb == args.size_gb)


class VolumeAttachment(Resource, module="gpufleet", name="VolumeAttachment"):
    provider_type = VolumeAttachmentProvider
