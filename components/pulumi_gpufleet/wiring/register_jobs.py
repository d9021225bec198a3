"""Registers Schedule, then the volumes, their attachments and the jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.model import desired
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import RETAIN_TAG, Account, Disk
from gpufleet.model.codec import encode
from gpufleet.model.runs import JobPlan, Run
from gpufleet.model.tasks import TaskReport
from gpufleet.planning.capacity.termination import terminated_by_launch, terminated_by_offers
from gpufleet.planning.jobs.plan import JobInputs
from gpufleet.planning.jobs.runs import update_run
from gpufleet.planning.jobs.tasks import task_of
from gpufleet.planning.volumes.zones import zones_beside
from gpufleet.resources.job import Job, JobArgs
from gpufleet.resources.schedule import Schedule, ScheduleArgs
from gpufleet.resources.support.session import login_only
from gpufleet.resources.support.shim_access import handle_of, keys_for
from gpufleet.resources.volume import Volume, VolumeArgs
from gpufleet.resources.volume_attachment import Mounted, VolumeAttachment, VolumeAttachmentArgs
from pulumi_gpufleet.wiring.context import Context, stack_tag
from pulumi_gpufleet.wiring.register_fleets import RegisteredFleets
from pulumi_gpufleet.wiring.registration import child_of, register_planner, result_of


@dataclass
class RegisteredJobs:
    """The job plan as it was carried out, with the volumes' disks and devices."""

    job_plan: JobPlan = field(default_factory=JobPlan)
    disks: dict[str, Disk] = field(default_factory=dict)
    devices: dict[tuple[str, str], str] = field(default_factory=dict)  # by volume and node


async def register_jobs(
    context: Context,
    parent: pulumi.Resource,
    all_fleets: Sequence[RegisteredFleets],
    plan: CapacityPlan | None,
) -> RegisteredJobs:
    """Registers Schedule, awaits its job plan, and registers the resources that carry that out.

    `plan` is that of an Offers which knew these jobs. A Scheduler on its own has none.
    """
    return await _JobRegistrar(context, parent, all_fleets).register(plan)


class _JobRegistrar:
    """Holds what the steps of `register_jobs` share."""

    def __init__(
        self, context: Context, parent: pulumi.Resource, all_fleets: Sequence[RegisteredFleets]
    ) -> None:
        self.context, self.parent, self.all_fleets = context, parent, all_fleets
        self.fleets_by_node = {
            node.name: fleets for fleets in all_fleets for node in fleets.nodes if not node.bare
        }
        self.offers = [fleets.offers for fleets in all_fleets]
        self.timeouts = context.desired.timeouts
        self.result = RegisteredJobs()

    async def register(self, plan: CapacityPlan | None) -> RegisteredJobs:
        context = self.context
        accounts = {
            fleets.owner: {backend: login_only(account) for backend, account in fleets.accounts.items()}
            for fleets in self.all_fleets
        }
        args = ScheduleArgs(self._job_inputs(plan), accounts, self.timeouts)
        keys = {name: key for fleets in self.all_fleets for name, key in fleets.keyring.items()}
        shims = [fleets.resources[node][-1] for node, fleets in self.fleets_by_node.items()]
        opts = child_of(self.parent, context.claim, *self.offers, *shims)
        self.schedule, job_plan = await register_planner(
            lambda file: Schedule(context.name, args, opts, keys=keys, decision_file=file), JobPlan
        )
        self.by_uid = {node.uid: node for node in job_plan.nodes}
        self.result = RegisteredJobs(job_plan, dict(args.agenda.disks))

        volumes = await self._register_volumes()
        attachments = self._register_attachments(volumes)
        jobs = {
            job.name: self._register_job(job, attachments)
            for job in context.desired.jobs
            if job.name in job_plan.runs
        }
        for key, attachment in attachments.items():
            if mounted := await result_of(attachment, Mounted):
                self.result.devices[key] = mounted.attachment.name
        runs = {
            job.name: await self._run_after_start(job, jobs[job.name])
            for job in context.desired.jobs
            if job.name in jobs
        }
        self.result.job_plan = replace(job_plan, runs=runs)
        return self.result

    def _job_inputs(self, plan: CapacityPlan | None) -> JobInputs:
        """Returns Schedule's inputs. Raises if `--target` left the capacity plan's volumes out of date."""
        context = self.context
        all_nodes = [node for fleets in self.all_fleets for node in fleets.nodes]
        nodes = tuple(node for node in all_nodes if not node.bare)
        inputs = JobInputs(context.owner, context.desired.jobs, nodes, fleet_envs=context.env_fingerprints)
        if plan is None:
            return inputs
        if plan.volumes != context.desired.volumes:  # the engine skipped Offers, which checks such edits
            raise GpufleetError("The stack's volumes have changed. Run without --target.")
        ended = [node for node in plan.leaving if node.status == "terminated"]
        ended += terminated_by_offers(plan, context.desired)
        ended += [
            node for fleet in context.desired.cloud_fleets for node in terminated_by_launch(plan, fleet.name)
        ]
        return replace(
            inputs,
            ended=tuple(node.uid for node in ended),
            volumes=context.desired.volumes,
            disks=plan.disks,
            spare_zones=zones_beside(plan.spare_zones, context.desired.volumes, all_nodes),
            finished={job: run for job, run in plan.runs.items() if run.finished},
            unplaced=plan.unplaced,
        )

    async def _register_volumes(self) -> dict[str, Volume]:
        """Registers each volume that the job plan has a zone for, and notes the disks that they made."""
        context, volumes = self.context, {}
        accounts = {name: account for fleets in self.all_fleets for name, account in fleets.accounts.items()}
        for volume in context.desired.volumes:
            if location := self.result.job_plan.disks.get(volume.name):
                found = self.result.disks.get(volume.name)
                # A preview may not know the backend.
                account = accounts.get(volume.backend) or Account(volume.backend)
                tags = {
                    **volume.tags,
                    **account.tags,
                    **stack_tag(),
                    RETAIN_TAG: str(bool(volume.retain)).lower(),
                }
                login = login_only(account)
                args = VolumeArgs(context.owner, volume, login, location, tags, self.timeouts, found)
                opts = child_of(context.root, *self.offers)
                volumes[volume.name] = Volume(context.child_name(volume.name), args, opts)
        for name, resource in volumes.items():
            if (disk := await result_of(resource, Disk)) and name not in self.result.disks:
                self.result.disks[name] = disk
        return volumes

    def _register_attachments(self, volumes: Mapping[str, Volume]) -> dict[tuple[str, str], VolumeAttachment]:
        """Registers an attachment for each mount, and returns them by volume and node."""
        specs = {volume.name: volume for volume in self.context.desired.volumes}
        attachments = {}
        first: dict[str, VolumeAttachment] = {}  # the others wait for it, or two hosts would format one disk
        for mount in self.result.job_plan.mounts:
            node, volume = self.by_uid[mount.place], specs[mount.volume]
            disk = self.result.disks.get(mount.volume)
            fleets = self.fleets_by_node[node.name]
            args = VolumeAttachmentArgs(
                address=handle_of(node, self.context.owner, fleets.accounts[node.backend], self.timeouts),
                volume=volume.name,
                disk=disk.ref if disk else None,
                size_gb=volume.size_gb or (disk.size_gb if disk else None),
                ours=not volume.volume_id,
                read_only=mount.read_only,
                force_detach=volume.force_detach,
                reachable=node.reachable is not False,
                ready=mount.ready,
            )
            dependencies = volumes[volume.name], first.get(volume.name), *fleets.resources[node.name]
            opts = child_of(self.parent, self.schedule, *dependencies)
            name = self.context.child_name(f"{volume.name}@{node.name}")
            keys = keys_for(node.route, fleets.keyring)
            attachments[volume.name, node.name] = VolumeAttachment(name, args, opts, keys=keys)
            if args.reachable:
                first.setdefault(volume.name, attachments[volume.name, node.name])
        return attachments

    def _register_job(
        self, job: desired.Job, attachments: Mapping[tuple[str, str], VolumeAttachment]
    ) -> dict[int, Job]:
        """Registers a Job for each allocation, in the job's startup order, and returns them by rank."""
        context, run = self.context, self.result.job_plan.runs[job.name]
        ranks = [rank for rank, allocation in enumerate(run.ranks) if allocation.place in self.by_uid]
        resources: dict[int, Job] = {}
        for rank in reversed(ranks) if job.startup_order == "workers-first" else ranks:
            allocation = run.ranks[rank]
            node = self.by_uid[allocation.place]
            fleets = self.fleets_by_node[node.name]
            payload = ""
            if allocation.active and not run.finished and run.fingerprint == job.fingerprint:
                env = context.envs[node.fleet].values
                payload = encode(task_of(job, context.programs[job.name], run, rank, context.owner, env))
            handle = handle_of(node, context.owner, fleets.accounts.get(node.backend), self.timeouts)
            args = JobArgs(handle, context.owner, run.task_id(rank), context.upload_digests.get(job.name, ""))
            earlier: list[Job | None] = []
            if job.startup_order == "master-first":
                earlier = [resources.get(0)]
            elif job.startup_order == "workers-first" and rank == 0:
                earlier = list(resources.values())
            mounts = [attachments.get((volume, node.name)) for volume in allocation.volumes]
            dependencies = *fleets.resources[node.name], *mounts, *earlier, *context.sources
            opts = child_of(self.parent, self.schedule, *dependencies)
            name = context.child_name(f"{job.name}.{rank}" if rank else job.name)
            keys = keys_for(node.route, fleets.keyring)
            resources[rank] = Job(name, args, opts, keys=keys, payload=payload)
        return resources

    async def _run_after_start(self, job: desired.Job, resources: Mapping[int, Job]) -> Run:
        """Returns the job's run, updated with what the shims answered when they got its tasks.

        Schedule has not seen those tasks yet.
        """
        run, reports = self.result.job_plan.runs[job.name], {}
        for rank, resource in resources.items():
            report = await result_of(resource, TaskReport)
            if report and run.ranks[rank].state == "assigned" and report.id == run.task_id(rank):
                reports[rank] = self.by_uid[run.ranks[rank].place], report
        if not reports:
            return run
        started = update_run(run, job, reports, now=0.0)
        return replace(started, reason=run.reason or started.reason)
