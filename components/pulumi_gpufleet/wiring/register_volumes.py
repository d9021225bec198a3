"""Registers the volumes and their attachments by a job plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pulumi

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import RETAIN_TAG, Account, Disk
from gpufleet.model.job_plan import DiskLocation, JobPlan
from gpufleet.model.workloads import takes_volumes_at_launch
from gpufleet.planning.jobs import progress
from gpufleet.planning.volumes.zones import disk_locations
from gpufleet.resources.support.session import login_only
from gpufleet.resources.support.shim_access import keys_for
from gpufleet.resources.volume import Volume, VolumeArgs
from gpufleet.resources.volume_attachment import Mounted, VolumeAttachment, VolumeAttachmentArgs
from pulumi_gpufleet.wiring.context import Context, stack_tag
from pulumi_gpufleet.wiring.register_fleets import RegisteredFleets
from pulumi_gpufleet.wiring.registration import child_of, result_of


class RegisteredVolumes:
    """A component's volumes and attachments, with the disks and devices that they made."""

    def __init__(self, context: Context, parent: pulumi.Resource) -> None:
        self._context, self._parent = context, parent
        self._volumes: dict[str, Volume] = {}
        self._unusable: set[str] = set()
        self.disks: dict[str, Disk] = {}
        self.attachments: dict[tuple[str, str], VolumeAttachment] = {}  # by volume and uid
        self.devices: dict[tuple[str, str], str] = {}  # by volume and node

    async def register_before_launches(self, fleets: RegisteredFleets) -> None:
        """Registers the volumes that a cloud takes only in a launch, and hands them to the fleets."""
        volumes = [v for v in self._context.desired.volumes if takes_volumes_at_launch(v.backend)]
        if volumes:
            locations = disk_locations(volumes, fleets.plan.disks, {}, {}, {})
            await self._register_volumes(locations, fleets.plan, [fleets])
            fleets.volumes = dict(self._volumes)
            fleets.disks = {name: disk.ref for name, disk in self.disks.items() if name not in self._unusable}

    async def register(
        self,
        plan: JobPlan,
        capacity: CapacityPlan,
        all_fleets: Sequence[RegisteredFleets],
        fleets_by_node: Mapping[str, RegisteredFleets],
        schedule: pulumi.Resource,
    ) -> JobPlan:
        """Registers the volumes that now have a zone, and the attachments to these nodes.

        Returns the plan without the starts whose mounts failed.
        """
        await self._register_volumes(plan.disks, capacity, all_fleets)
        plan = progress.without_volumes(plan, self._unusable)
        failed = await self._register_attachments(plan, fleets_by_node, schedule)
        return progress.after_failed_mounts(plan, failed)

    async def _register_volumes(
        self,
        locations: Mapping[str, DiskLocation],
        capacity: CapacityPlan,
        all_fleets: Sequence[RegisteredFleets],
    ) -> None:
        context, new = self._context, {}
        accounts = {name: account for fleets in all_fleets for name, account in fleets.accounts.items()}
        self.disks |= capacity.disks
        for volume in context.desired.volumes:
            if volume.name in capacity.lost_volumes or volume.backend in capacity.failed_backends:
                self._unusable.add(volume.name)  # the update fails, so its resources stay as they are
            elif volume.name not in self._volumes and (location := locations.get(volume.name)):
                # A preview may not know the backend.
                account = accounts.get(volume.backend) or Account(volume.backend)
                retain = str(bool(volume.retain)).lower()
                tags = {**volume.tags, **account.tags, **stack_tag(), RETAIN_TAG: retain}
                found, timeouts = capacity.disks.get(volume.name), context.desired.timeouts
                login = replace(login_only(account), kms_keys=account.kms_keys, tags=account.tags)
                args = VolumeArgs(context.owner, volume, login, location, tags, timeouts, found)
                opts = child_of(context.root, *(fleets.offers for fleets in all_fleets))
                new[volume.name] = Volume(context.child_name(volume.name), args, opts)
        self._volumes |= new
        for name, resource in new.items():
            if await context.faults.add_from(context.root, resource) and name not in self.disks:
                self._unusable.add(name)
            elif disk := await result_of(resource, Disk):
                self.disks.setdefault(name, disk)

    async def _register_attachments(
        self, plan: JobPlan, fleets_by_node: Mapping[str, RegisteredFleets], schedule: pulumi.Resource
    ) -> set[tuple[str, str]]:
        """Registers an attachment for each mount, and returns those that failed, by volume and uid."""
        context, new = self._context, {}
        specs = {volume.name: volume for volume in context.desired.volumes}
        nodes = {node.uid: node for node in plan.nodes if node.name in fleets_by_node}
        first: dict[str, VolumeAttachment] = {}  # the others wait for it, or two hosts would format one disk
        for mount in plan.mounts:
            if mount.place not in nodes or mount.volume in self._unusable:
                continue
            node, volume, disk = nodes[mount.place], specs[mount.volume], self.disks.get(mount.volume)
            fleets = fleets_by_node[node.name]
            args = VolumeAttachmentArgs(
                address=fleets.handle(node),
                volume=volume.name,
                disk=disk.ref if disk else None,
                size_gb=volume.size_gb or (disk.size_gb if disk else None),
                ours=not volume.volume_id,
                read_only=mount.read_only,
                force_detach=volume.force_detach,
                reachable=node.reachable is not False,
                ready=mount.ready,
            )
            dependencies = self._volumes[volume.name], first.get(volume.name), *fleets.resources[node.name]
            opts = child_of(self._parent, schedule, *dependencies)
            name, keys = (
                context.child_name(f"{volume.name}@{node.name}"),
                keys_for(node.route, fleets.context.keyring),
            )
            new[mount] = self.attachments[mount.volume, mount.place] = VolumeAttachment(
                name, args, opts, keys=keys
            )
            if args.reachable:
                first.setdefault(volume.name, new[mount])
        failed = set()
        for mount, attachment in new.items():
            if await context.faults.add_from(context.root, attachment) and not mount.ready:
                failed.add((mount.volume, mount.place))
            elif mounted := await result_of(attachment, Mounted):
                self.devices[mount.volume, mount.node] = mounted.attachment.name
        return failed
