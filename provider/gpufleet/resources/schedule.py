"""Decides which job runs where. Creates come before deletes in Pulumi, so it also frees what they need."""

from dataclasses import dataclass, field

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.errors import GpufleetError
from gpufleet.hosts.probe import survey
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.cloud import Account
from gpufleet.model.desired import Timeouts
from gpufleet.model.nodes import Silence
from gpufleet.model.runs import Mount, Timetable
from gpufleet.parallel import in_parallel
from gpufleet.planning.jobs.plan import Agenda, make_timetable, nodes_to_ask, unschedulable_errors
from gpufleet.resources.support.base import Props, Provider, Resource, pack, say
from gpufleet.resources.support.observe import find_disks
from gpufleet.resources.support.session import Clouds
from gpufleet.resources.support.shim_access import Address, address_of, clean_up, release_volume, visit


@dataclass(frozen=True)
class ScheduleArgs:
    agenda: Agenda
    accounts: dict[str, dict[str, Account]] = field(default_factory=dict)  # by owner and backend
    timeouts: Timeouts = Timeouts()


class ScheduleProvider(Provider[ScheduleArgs]):
    args_type = ScheduleArgs

    def decide(self, old: Props[ScheduleArgs] | None, new: Props[ScheduleArgs]) -> dict[str, str]:
        agenda = new.args.agenda
        previous = old.need("decision", Timetable) if old else Timetable()
        current, departed = nodes_to_ask(agenda, previous)
        # What Offers could not reach a moment ago is not waited for again.
        asked = [node for node in current if node.reachable]
        asked += [node for node in departed if node.place not in agenda.ended]
        sightings = survey(asked, {**(old.keys if old else {}), **new.keys}, new.args.timeouts.connect)
        faults = [
            f"{node.name}: {sighting.reason}"
            for node in current
            if isinstance(sighting := sightings.get(node.place), Silence) and sighting.stops_deploy(node)
        ]
        timetable = make_timetable(agenda, previous, sightings, SYSTEM_CLOCK.now())
        if faults := faults or unschedulable_errors(timetable.unplaced):
            raise GpufleetError("\n".join(faults))
        return {"decision": pack(timetable)}

    def has_work(self, old: Props[ScheduleArgs], new: Props[ScheduleArgs]) -> bool:
        timetable = new.need("decision", Timetable)
        started = timetable.serial != old.need("decision", Timetable).serial
        return bool(started or timetable.stops or timetable.releases) or old.keys != new.keys

    def apply(self, old: Props[ScheduleArgs] | None, new: Props[ScheduleArgs]) -> None:
        args, timetable = new.args, new.need("decision", Timetable)
        owner, keys = args.agenda.owner, {**(old.keys if old else {}), **new.keys}
        accounts = dict(old.args.accounts) if old else {}
        accounts |= {who: {**accounts.get(who, {}), **theirs} for who, theirs in args.accounts.items()}
        nodes = {node.place: node for node in (*timetable.departed, *timetable.nodes)}

        def address(place: str) -> Address:
            node = nodes[place]
            account = accounts.get(node.machine.owner, {}).get(node.backend) if node.machine else None
            return address_of(node, owner, account, args.timeouts)

        def stop(place: str) -> None:
            def stop_tasks(shim: ShimClient) -> None:
                shim.stop(owner, timetable.stops[place])

            say(f"Stopping {', '.join(timetable.stops[place])} on {nodes[place].name}")
            if nodes[place] in timetable.departed:
                clean_up(address(place), keys, "a job", stop_tasks)
            else:
                with visit(address(place), keys) as shim:
                    stop_tasks(shim)

        def release(mount: Mount) -> None:
            say(f"Detaching volume {mount.volume} from {mount.node}")
            disk = disks.get(mount.volume)
            force = any(volume.force_detach for volume in timetable.volumes if volume.name == mount.volume)
            release_volume(address(mount.place), keys, mount.volume, disk.ref if disk else None, force)

        in_parallel(stop, timetable.stops)
        # Offers hands on no disk for a volume that was dropped.
        lacking = {mount.volume for mount in timetable.releases} - args.agenda.disks.keys()
        sought = [volume for volume in timetable.volumes if volume.name in lacking]
        disks = args.agenda.disks | find_disks(
            sought, {}, owner, Clouds(accounts.get(owner, {})), SYSTEM_CLOCK
        )
        in_parallel(release, timetable.releases)


class Schedule(Resource, module="gpufleet", name="Schedule"):
    provider_type = ScheduleProvider
