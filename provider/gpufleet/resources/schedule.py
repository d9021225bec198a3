"""Plans which job runs where, and frees the GPUs and volumes that new runs need.

It can't leave that to the old runs' own deletes, since Pulumi creates before it deletes.
"""

from dataclasses import dataclass, field

from gpufleet.errors import GpufleetError
from gpufleet.hosts.probe import probe_hosts
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.cloud import Account
from gpufleet.model.desired import Timeouts
from gpufleet.model.nodes import ProbeFailed
from gpufleet.model.runs import JobPlan, Mount
from gpufleet.parallel import in_parallel
from gpufleet.planning.jobs.plan import JobInputs, nodes_to_probe, plan_jobs, unschedulable_errors
from gpufleet.resources.support.base import Props, Provider, Resource, keys_of, log, pack
from gpufleet.resources.support.observe import find_disks
from gpufleet.resources.support.shim_access import (
    NodeHandle,
    clean_up,
    connect_shim,
    handle_of,
    release_volume,
)


@dataclass(frozen=True)
class ScheduleArgs:
    agenda: JobInputs  # stored under this name
    accounts: dict[str, dict[str, Account]] = field(default_factory=dict)  # by owner and backend
    timeouts: Timeouts = Timeouts()


class ScheduleProvider(Provider[ScheduleArgs]):
    """Makes the JobPlan. It is stored as `decision`, which is how runs are remembered."""

    args_type = ScheduleArgs

    def decide(self, old: Props[ScheduleArgs] | None, new: Props[ScheduleArgs]) -> dict[str, str]:
        session, inputs = self.session, new.args.agenda
        previous = old.need("decision", JobPlan) if old else JobPlan()
        current, departed = nodes_to_probe(inputs, previous)
        # What Offers could not reach a moment ago is not waited for again.
        to_probe = [node for node in current if node.reachable]
        to_probe += [node for node in departed if node.uid not in inputs.ended]
        probes = probe_hosts(to_probe, keys_of(old, new), new.args.timeouts.connect, session.open_transport)
        errors = [
            f"{node.name}: {probe.reason}"
            for node in current
            if isinstance(probe := probes.get(node.uid), ProbeFailed) and probe.stops_deploy(node)
        ]
        job_plan = plan_jobs(inputs, previous, probes, session.clock.now())
        if errors := errors or unschedulable_errors(job_plan.unplaced):
            raise GpufleetError("\n".join(errors))
        return {"decision": pack(job_plan)}

    def has_work(self, old: Props[ScheduleArgs], new: Props[ScheduleArgs]) -> bool:
        job_plan = new.need("decision", JobPlan)
        started = job_plan.serial != old.need("decision", JobPlan).serial
        return bool(started or job_plan.stops or job_plan.releases) or old.keys != new.keys

    def apply(self, old: Props[ScheduleArgs] | None, new: Props[ScheduleArgs]) -> None:
        session, args, job_plan = self.session, new.args, new.need("decision", JobPlan)
        owner, keys = args.agenda.owner, keys_of(old, new)
        accounts = dict(old.args.accounts) if old else {}
        accounts |= {who: {**accounts.get(who, {}), **theirs} for who, theirs in args.accounts.items()}
        nodes = {node.uid: node for node in (*job_plan.departed, *job_plan.nodes)}

        def handle(uid: str) -> NodeHandle:
            node = nodes[uid]
            account = accounts.get(node.machine.owner, {}).get(node.backend) if node.machine else None
            return handle_of(node, owner, account, args.timeouts)

        def stop(uid: str) -> None:
            def stop_tasks(shim: ShimClient) -> None:
                shim.stop(owner, job_plan.stops[uid])

            log(f"Stopping {', '.join(job_plan.stops[uid])} on {nodes[uid].name}")
            if nodes[uid] in job_plan.departed:
                clean_up(session, handle(uid), keys, "a job", stop_tasks)
            else:
                with connect_shim(session, handle(uid), keys) as shim:
                    stop_tasks(shim)

        def release(mount: Mount) -> None:
            log(f"Detaching volume {mount.volume} from {mount.node}")
            disk = disks.get(mount.volume)
            force = any(volume.force_detach for volume in job_plan.volumes if volume.name == mount.volume)
            release_volume(
                session, handle(mount.place), keys, mount.volume, disk.ref if disk else None, force
            )

        in_parallel(stop, job_plan.stops)
        # Offers hands on no disk for a volume that was dropped.
        lacking = {mount.volume for mount in job_plan.releases} - args.agenda.disks.keys()
        sought = [volume for volume in job_plan.volumes if volume.name in lacking]
        disks = args.agenda.disks | find_disks(sought, {}, owner, session.clouds(accounts.get(owner, {})))
        in_parallel(release, job_plan.releases)


class Schedule(Resource, module="gpufleet", name="Schedule"):
    provider_type = ScheduleProvider
