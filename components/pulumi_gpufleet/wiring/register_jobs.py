"""Schedule, then the volumes, their attachments and the jobs."""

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
from pulumi_gpufleet.wiring.context import Setup, stack_tag
from pulumi_gpufleet.wiring.register_fleets import Capacity
from pulumi_gpufleet.wiring.registration import decided, result_of, under


@dataclass
class Scheduled:
    job_plan: JobPlan = field(default_factory=JobPlan)
    disks: dict[str, Disk] = field(default_factory=dict)
    devices: dict[tuple[str, str], str] = field(default_factory=dict)  # by volume and node


async def schedule(
    setup: Setup, parent: pulumi.Resource, capacities: Sequence[Capacity], decision: CapacityPlan | None
) -> Scheduled:
    """`decision` is that of an Offers which knew these jobs."""
    return await _Wiring(setup, parent, capacities).run(decision)


class _Wiring:
    def __init__(self, setup: Setup, parent: pulumi.Resource, capacities: Sequence[Capacity]) -> None:
        self.setup, self.parent, self.capacities = setup, parent, capacities
        self.sources = {node.name: source for source in capacities for node in source.nodes if not node.bare}
        self.offers = [source.offers for source in capacities]
        self.done = Scheduled()

    async def run(self, decision: CapacityPlan | None) -> Scheduled:
        setup = self.setup
        accounts = {
            source.owner: {backend: login_only(account) for backend, account in source.accounts.items()}
            for source in self.capacities
        }
        args = ScheduleArgs(self._agenda(decision), accounts, setup.wants.timeouts)
        keys = {name: key for source in self.capacities for name, key in source.keyring.items()}
        shims = [source.resources[node][-1] for node, source in self.sources.items()]
        opts = under(self.parent, setup.claim, *self.offers, *shims)
        self.schedule, job_plan = await decided(
            lambda box: Schedule(setup.name, args, opts, keys=keys, decision_file=box), JobPlan
        )
        self.nodes = {node.uid: node for node in job_plan.nodes}
        self.done = Scheduled(job_plan, dict(args.agenda.disks))

        volumes = await self._volumes()
        attachments = self._attachments(volumes)
        jobs = {
            job.name: self._job(job, attachments) for job in setup.wants.jobs if job.name in job_plan.runs
        }
        for key, attachment in attachments.items():
            if mounted := await result_of(attachment, Mounted):
                self.done.devices[key] = mounted.attachment.name
        runs = {
            job.name: await self._as_started(job, jobs[job.name])
            for job in setup.wants.jobs
            if job.name in jobs
        }
        self.done.job_plan = replace(job_plan, runs=runs)
        return self.done

    def _agenda(self, decision: CapacityPlan | None) -> JobInputs:
        setup = self.setup
        everyone = [node for source in self.capacities for node in source.nodes]
        nodes = tuple(node for node in everyone if not node.bare)
        agenda = JobInputs(setup.owner, setup.wants.jobs, nodes, fleet_envs=setup.env_fingerprints)
        if decision is None:
            return agenda
        if decision.volumes != setup.wants.volumes:  # the engine skipped Offers, which judges such edits
            raise GpufleetError("The stack's volumes have changed. Run without --target.")
        ended = [node for node in decision.leaving if node.status == "terminated"]
        ended += terminated_by_offers(decision, setup.wants)
        ended += [
            node for fleet in setup.wants.cloud_fleets for node in terminated_by_launch(decision, fleet.name)
        ]
        return replace(
            agenda,
            ended=tuple(node.uid for node in ended),
            volumes=setup.wants.volumes,
            disks=decision.disks,
            spare_zones=zones_beside(decision.spare_zones, setup.wants.volumes, everyone),
            finished={job: run for job, run in decision.runs.items() if run.finished},
            unplaced=decision.unplaced,
        )

    async def _volumes(self) -> dict[str, Volume]:
        setup, volumes = self.setup, {}
        accounts = {name: account for source in self.capacities for name, account in source.accounts.items()}
        for volume in setup.wants.volumes:
            if site := self.done.job_plan.disks.get(volume.name):
                found = self.done.disks.get(volume.name)
                # A preview may not know the backend.
                account = accounts.get(volume.backend) or Account(volume.backend)
                tags = {
                    **volume.tags,
                    **account.tags,
                    **stack_tag(),
                    RETAIN_TAG: str(bool(volume.retain)).lower(),
                }
                args = VolumeArgs(
                    setup.owner, volume, login_only(account), site, tags, setup.wants.timeouts, found
                )
                volumes[volume.name] = Volume(setup.child(volume.name), args, under(setup.root, *self.offers))
        for name, resource in volumes.items():
            if (disk := await result_of(resource, Disk)) and name not in self.done.disks:
                self.done.disks[name] = disk
        return volumes

    def _attachments(self, volumes: Mapping[str, Volume]) -> dict[tuple[str, str], VolumeAttachment]:
        specs = {volume.name: volume for volume in self.setup.wants.volumes}
        attachments = {}
        first: dict[str, VolumeAttachment] = {}  # the others wait for it, or two hosts would format one disk
        for mount in self.done.job_plan.mounts:
            node, volume, disk = (
                self.nodes[mount.place],
                specs[mount.volume],
                self.done.disks.get(mount.volume),
            )
            source = self.sources[node.name]
            args = VolumeAttachmentArgs(
                address=handle_of(
                    node, self.setup.owner, source.accounts[node.backend], self.setup.wants.timeouts
                ),
                volume=volume.name,
                disk=disk.ref if disk else None,
                size_gb=volume.size_gb or (disk.size_gb if disk else None),
                ours=not volume.volume_id,
                read_only=mount.read_only,
                force_detach=volume.force_detach,
                reachable=node.reachable is not False,
                ready=mount.ready,
            )
            earlier = volumes[volume.name], first.get(volume.name), *source.resources[node.name]
            opts = under(self.parent, self.schedule, *earlier)
            name = self.setup.child(f"{volume.name}@{node.name}")
            keys = keys_for(node.route, source.keyring)
            attachments[volume.name, node.name] = VolumeAttachment(name, args, opts, keys=keys)
            if args.reachable:
                first.setdefault(volume.name, attachments[volume.name, node.name])
        return attachments

    def _job(
        self, job: desired.Job, attachments: Mapping[tuple[str, str], VolumeAttachment]
    ) -> dict[int, Job]:
        setup, run = self.setup, self.done.job_plan.runs[job.name]
        numbers = [number for number, rank in enumerate(run.ranks) if rank.place in self.nodes]
        ranks: dict[int, Job] = {}
        for number in reversed(numbers) if job.startup_order == "workers-first" else numbers:
            rank = run.ranks[number]
            node = self.nodes[rank.place]
            source = self.sources[node.name]
            payload = ""
            if rank.active and not run.finished and run.fingerprint == job.fingerprint:
                env = setup.envs[node.fleet].values
                payload = encode(task_of(job, setup.programs[job.name], run, number, setup.owner, env))
            address = handle_of(node, setup.owner, source.accounts.get(node.backend), setup.wants.timeouts)
            args = JobArgs(address, setup.owner, run.task_id(number), setup.files.get(job.name, ""))
            earlier: list[Job | None] = []
            if job.startup_order == "master-first":
                earlier = [ranks.get(0)]
            elif job.startup_order == "workers-first" and number == 0:
                earlier = list(ranks.values())
            mounts = [attachments.get((volume, node.name)) for volume in rank.volumes]
            opts = under(
                self.parent, self.schedule, *source.resources[node.name], *mounts, *earlier, *setup.sources
            )
            name = setup.child(f"{job.name}.{number}" if number else job.name)
            ranks[number] = Job(name, args, opts, keys=keys_for(node.route, source.keyring), payload=payload)
        return ranks

    async def _as_started(self, job: desired.Job, ranks: Mapping[int, Job]) -> Run:
        """A rank that Schedule has not seen yet, as the shim answered when it got it."""
        run, seen = self.done.job_plan.runs[job.name], {}
        for number, resource in ranks.items():
            report = await result_of(resource, TaskReport)
            if report and run.ranks[number].state == "assigned" and report.id == run.task_id(number):
                seen[number] = self.nodes[run.ranks[number].place], report
        if not seen:
            return run
        started = update_run(run, job, seen, now=0.0)
        return replace(started, reason=run.reason or started.reason)
