"""Shims that only keep books, on a cloud's machines and on own hosts. For tests too many to have real hosts.

They take their rules from the real shim, and their time from the test's clock.
"""

import base64
import io
import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from gpufleet.archive.objects import ArchiveError
from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.hosts.bundle import shim_version
from gpufleet.hosts.errors import HostKeyChanged, Unreachable
from gpufleet.hosts.transport import Completed
from gpufleet.model.codec import decode, encode
from gpufleet.model.hardware import Cpu, HostFacts, Shape
from gpufleet.model.node_settings import NodeSettings, Startup
from gpufleet.model.queues import Queue
from gpufleet.model.tasks import (
    Delivery,
    Drain,
    HealthCheck,
    HostReport,
    MountReport,
    Share,
    StartupReport,
    Task,
    TaskReport,
)
from gpufleet.shim import archive_format, drain, frames, occupancy, queue_rule, rules, shares, vacancy
from gpufleet.shim.calls import REPLY

_SCRIPT_FAILED = "its startup script exited with status 1"


def _nothing(*_):
    pass


def paper_key(machine_id, name="key"):
    """Returns the host key that a machine shows while its shim's `host_key` is `name`."""
    return f"ssh-ed25519 AAAA{base64.b64encode(f'{name} of {machine_id}'.encode()).decode()}"


class PaperHosts:
    """The hosts of an emulated cloud, if one is given, and those that are added.

    `connect` is a session's `open_transport`.
    """

    def __init__(self, rig=None, clock=SYSTEM_CLOCK):
        self.rig, self.clock = rig, clock
        self.shims = {}  # by machine, not by id: a cloud may give a new machine an old one's
        self.history = []  # each task that was ever started
        self.refusals = []  # why each task that could not start was refused
        self.uploaded = []  # the host and the size of each archive that was sent
        self.is_cut_off = lambda: False
        self.are_watched = False
        self.local = None  # the shim of the machine that deploys
        self.before_call = self.after_call = _nothing  # they get the shim and the call's name, and may raise
        self.on_queue = _nothing  # it gets the shim and the owner whose queue was replaced
        self.on_start = self.on_end = _nothing  # they get the task
        self.on_power_off = _nothing  # it gets the shim that is about to switch itself off
        self.bucket = None  # a PaperBucket, to which a shim sends once its settings name it
        self.run_script = lambda shim, script: (0, "")  # how long a startup script takes, and why it fails
        if rig:
            rig.host_keys_of = lambda machine_id: [paper_key(machine_id)]

    @property
    def started(self):
        """The job of each task that was ever started."""
        return [task.job for task in self.history]

    def add_host(self, address, shape, **more):
        """Adds a host that the emulated cloud doesn't know, and returns its shim."""
        host = Host(address, address, address)
        self.shims[host] = Shim(self, host, shape, **more)
        return self.shims[host]

    def connect(self, route, keyring, timeout):
        if route.target is None:
            return _Connection(route, self.local)
        shim = self._shim_at(route.target)
        if shim is None or not shim.answers() or self.is_cut_off():
            raise Unreachable(f"{route.identity} does not answer.")
        host_key = paper_key(shim.machine.id, shim.host_key)
        if route.target.pinned_key not in (None, host_key):
            raise HostKeyChanged(f"The host key of {route.identity} has changed.")
        return _Connection(replace(route, target=replace(route.target, pinned_key=host_key)), shim)

    def running(self):
        """Returns the machine and the job of each task that runs."""
        self.catch_up()
        machines = [*(self.rig.machines() if self.rig else ()), *self._added()]
        shims = [self.shims[machine] for machine in machines if machine in self.shims]
        return [(shim.machine.id, task.job) for shim in shims for task in shim.active_tasks()]

    def catch_up(self):
        """Does what the shims would have done by now."""
        for shim in list(self.shims.values()):
            shim.catch_up()

    def _added(self):
        return [machine for machine in list(self.shims) if isinstance(machine, Host)]

    def _shim_at(self, hop):
        if host := next((host for host in self._added() if host.address == hop.hostname), None):
            return self.shims[host]
        rig = self.rig
        machine = rig and next((machine for machine in rig.machines() if _admits(machine, hop)), None)
        if not machine or machine.state != "running":
            return None

        def devices():
            attachments = filter(None, (disk.attachments.get(machine.id) for disk in rig.disks()))
            attached = [item for item in attachments if item.state == "attached"]
            return {path for item in attached for path in (*item.links, item.folder) if path}

        shape = rig.offer(rig.types[machine.instance_type]).shape
        shim = Shim(self, machine, shape, devices, lambda: rig.power_off_from_guest(machine.id))
        if not (shim := self.shims.setdefault(machine, shim)).powered:
            shim.boot()
        return shim


def _admits(machine, hop):
    is_there = hop.hostname in (machine.address, machine.private_address) and hop.port == machine.ssh_port
    return is_there and machine.user in ("", hop.user)


@dataclass(frozen=True)
class Host:
    id: str
    address: str
    private_address: str


class PaperTask:
    """A task on a shim. It has the attributes of its `report`."""

    def __init__(self, shim, definition, was_queued=False):
        self.shim, self.definition, self.was_queued = shim, definition, was_queued
        self.report = TaskReport(
            definition.id, definition.owner, definition.job, definition.share, "starting", definition.labels
        )
        self._window_opened = self._retry_at = self.first_held_at = None
        self.log = f"the log of {definition.id}\n".encode()
        self.files = {}  # the data of its outputs, by path

    def __getattr__(self, name):
        return getattr(self.report, name)

    def __repr__(self):
        return f"{self.id} on {self.shim.machine.id}"

    @property
    def exists(self):
        """Whether its host still has its record and its log."""
        return self.shim.tasks.get((self.owner, self.id)) is self

    def variable(self, name):
        return self.definition.program.env.get(name)

    def pack(self, origin, max_run_mib):
        """Yields its files as the archive keeps them. Its outputs need its volumes to be mounted."""
        program = self.definition.program

        def outputs():
            is_readable = not self.shim.unmounted(self.owner, self.definition)
            for path, data in self.files.items() if is_readable else ():
                yield {"kind": "file", "path": path, "length": len(data), "first": True, "last": True}, data

        report = json.loads(encode(self.report, defaults=True))
        contents = archive_format.Contents(
            report,
            self.first_held_at,
            self.ended_at,
            program.secrets,
            lambda: [self.log],
            outputs if program.outputs else None,
        )
        return archive_format.pack(contents, origin, max_run_mib)

    def attempt(self, now):
        self._set(first_held_at=self.first_held_at or now)
        self.first_held_at = self.first_held_at or now
        self._set(state="running", starts=self.starts + 1, started_at=now, reason="", retrying=False)

    def exit(self, status=0):
        """Ends this attempt as its commands would."""
        assert self.state == "running", self.report
        if status:
            self.end_attempt("failed", f"exited with status {status}", exit_code=status)
        else:
            self.end_attempt("done", "", exit_code=0)
        self.shim.start_queued()

    def end_attempt(self, state, reason, **more):
        """Ends this attempt, and the task too unless its `retry` gives it another."""
        now = self.shim.hosts.clock.now()
        self._window_opened = rules.retry_window_start(self._window_opened, now - self.started_at, now)
        if rules.should_start_again(asdict(self.definition.program), state, self._window_opened, now):
            self._retry_at = now + 1
            self._set(state="starting", reason=f"will retry: {reason}", retrying=True, **more)
        else:
            self.finish(state, reason, **more)

    def finish(self, state, reason, at=None, **more):
        if self.active:
            ended_at = self.shim.hosts.clock.now() if at is None else at
            self._set(state=state, reason=reason, ended_at=ended_at, retrying=False, **more)
            self.shim.last_busy = max(self.shim.last_busy, ended_at)
            self.shim.hosts.on_end(self)
            self.shim.send(self)

    def stop(self, by="deploy"):
        self.finish("stopped", "stopped on request", stopped_by=by)

    def catch_up(self, now):
        if self.retrying and now >= self._retry_at and self.shim.has_started_up():
            self.attempt(max(self._retry_at, self.shim.booted_at))
        limit = self.definition.program.max_duration
        if self.state == "running" and limit is not None and now >= self.started_at + limit:
            reason = f"reached its max_duration of {limit} s"
            self.finish("stopped", reason, self.started_at + limit, stopped_by="max_duration")

    def _set(self, **changes):
        self.report = replace(self.report, **changes)


class Refusal(Exception):
    pass


@dataclass(eq=False)
class Shim:
    """One host. The methods from `observe` on are the calls that its client makes."""

    hosts: PaperHosts
    machine: object
    shape: Shape
    devices: Callable = set  # returns the links and folders of the disks that are attached
    poweroff: Callable = _nothing  # tells its cloud
    has_booted: Callable = lambda: True
    silent: bool = False  # it doesn't answer, and its tasks go on
    powered: bool = True
    host_key: str = "key"
    holders: set = field(default_factory=set)
    tasks: dict = field(default_factory=dict)  # by owner and id
    mounts: dict = field(default_factory=dict)  # by owner and volume
    queues: dict = field(default_factory=dict)  # by owner, in turn. Each has the entries that are left.
    pauses: dict = field(default_factory=dict)  # until when, by owner
    uploads: set = field(default_factory=set)
    last_busy: float = 0.0
    booted_at: float = 0.0
    settings: NodeSettings | None = None
    archive_error: str = ""
    sends_to: object = None  # the Archive that gets each run as it ends, as from a node with an identity
    sent: set = field(default_factory=set)  # the owner and id of each task that it knows to be there
    has_login: bool = False
    powered_off_at: float | None = None
    held_by: set = field(default_factory=set)  # connections
    held_until: float = 0.0
    startup: Startup | None = None
    scripts_run: list = field(default_factory=list)
    script_ends_at: float = 0.0
    script_error: str = ""
    health: HealthCheck = field(default_factory=HealthCheck)
    outside_processes: tuple = ()
    drain: Drain | None = None

    def __repr__(self):
        return self.machine.id

    def answers(self):
        return self.powered and not self.silent and self.has_booted()

    def startup_report(self):
        if not self.startup:
            return None
        if self.hosts.clock.now() < self.script_ends_at:
            return StartupReport("running", "script", self.startup.digest, output=("at work",))
        if self.script_error:
            return StartupReport(
                "failed", "script", self.startup.digest, _SCRIPT_FAILED, (self.script_error,)
            )
        return StartupReport("done", "fabric", self.startup.digest)

    def has_started_up(self):
        return self.hosts.clock.now() >= self.script_ends_at and not self.script_error

    def _start_up(self):
        if self.startup and self.startup.script:
            self.scripts_run.append(self.startup.script)
            seconds, self.script_error = self.hosts.run_script(self, self.startup.script)
            self.script_ends_at = self.hosts.clock.now() + seconds

    def active_tasks(self):
        return [task for task in self.tasks.values() if task.active]

    def idle_seconds(self):
        is_idle = self.holders and not self.active_tasks()
        return max(0.0, self.hosts.clock.now() - self.last_busy) if is_idle else 0.0

    def catch_up(self):
        for task in self.active_tasks() if self.powered else ():
            task.catch_up(self.hosts.clock.now())
        self.start_queued()
        self._send_pending()
        if self.has_login:
            self.last_busy = self.hosts.clock.now()
        if self.hosts.clock.now() >= self.power_off_time():
            self._switch_off()

    def _switch_off(self):
        now, is_archived = self.hosts.clock.now(), False
        if self._has_sent_all():
            with suppress(ArchiveError):
                path = archive_format.power_off_note(archive_format.node_uid(asdict(self.settings)))
                self.sends_to.put_document(self.settings.owner, path, {"at": now})
                is_archived = True
        if rules.may_power_off(asdict(self.settings.power_off), is_archived):
            self.hosts.on_power_off(self)
            self.powered, self.powered_off_at = False, now
            self.poweroff()

    def _send_pending(self):
        for key, task in self.tasks.items() if self.sends_to and self.powered else ():
            if key not in self.sent and not task.active:
                self.send(task)

    def _has_sent_all(self):
        return bool(self.sends_to) and self.sent >= self.tasks.keys()

    def power_off_time(self):
        """Returns when it switches itself off, if nothing happens until then."""
        permission = self.settings and self.settings.power_off and asdict(self.settings.power_off)
        if not (permission and self.powered and rules.may_power_off(permission, self._has_sent_all())):
            return math.inf
        if self.active_tasks() or self.has_ready_entry() or self.has_login or self.held_by:
            return math.inf
        return rules.power_off_time(
            permission, self.last_busy, self.booted_at, self.hosts.are_watched, self.held_until
        )

    def queued(self):
        """Returns the owner, the array and the entry of each task that waits."""
        return [(o, array, e) for o, q in self.queues.items() for array in q.arrays for e in array.entries]

    def has_ready_entry(self):
        return not self.drain and any(not self._is_blocked(owner, array) for owner, array, _ in self.queued())

    def set_drain(self, by):
        """Drains it in this user's name, or for None opens it again."""
        self.drain = by and Drain(by, self.hosts.clock.now())
        self.start_queued()

    def unusable_gpus(self):
        return {*self.health.failed_gpus, *(process.gpu for process in self.outside_processes)}

    def has_failed(self):
        return self.health.level == "failure" and not self.health.failed_gpus

    def start_queued(self):
        if (
            not self.queues
            or not self.powered
            or not self.has_started_up()
            or self.has_failed()
            or self.drain
            or any(t > self.hosts.clock.now() for t in self.pauses.values())
        ):
            return
        occupants = [queue_rule.Occupant(vars(t.share), *_needs(t.definition)) for t in self.active_tasks()]
        occupants += occupancy.of_unusable_gpus(self.unusable_gpus())
        queues = [
            queue_rule.StackQueue(
                queue.layout.as_json(),
                [
                    queue_rule.Waiting(
                        (owner, a, iter(a.entries)), len(a.entries), vars(a.request), a.priority, *_needs(a)
                    )
                    for a in queue.arrays
                    if not self._is_blocked(owner, a) and not self.unmounted(owner, a)
                ],
            )
            for owner, queue in self.queues.items()
        ]
        for (owner, array, entries), share in list(queue_rule.next_starts(queues, occupants)):
            entry, taken = next(entries), {int(task.variable("MASTER_PORT")) for task in self.active_tasks()}
            port = rules.free_master_port(share, taken)
            labels = array.labels | (
                {"master_port": str(port)} if port != rules.usual_master_port(share) else {}
            )
            gpus = len(share["gpus"])
            chosen = {**rules.gpu_count_variables(gpus, gpus), "MASTER_PORT": str(port)}
            program = replace(array.program, env=chosen | array.program.env | entry.env)
            hostfile = rules.with_slots(array.hostfile, gpus)
            self._dequeue(owner, {entry.id})
            self.queues[owner] = self.queues.pop(owner)
            self._start(
                Task(entry.id, owner, entry.job, Share(**share), program, labels, hostfile, array.files),
                was_queued=True,
            )

    def send(self, task):
        if self.sends_to and task.state != "lost":
            origin = {"node": self.machine.id, "stack": self.sends_to.settings.stack}
            with suppress(ArchiveError):
                self.sends_to.add(task.owner, task.id, task.pack(origin, self.sends_to.settings.max_run_mib))
                self.sent.add((task.owner, task.id))

    def shut_down(self):
        self.catch_up()
        self.powered = self.has_login = False
        self.held_by.clear()
        for task in self.active_tasks():
            if task.state == "running":
                task.end_attempt("lost", "the host shut down")

    def boot(self):
        self.powered, self.booted_at = True, self.hosts.clock.now()
        self._start_up()

    def reboot(self):
        self.shut_down()
        self.boot()

    def vanish(self):
        """Ends an added host for good, with all that is on it."""
        self.catch_up()
        tasks, self.powered, self.tasks, self.queues = self.active_tasks(), False, {}, {}
        del self.hosts.shims[self.machine]
        for task in tasks:
            task.finish("lost", "the host is gone")

    def observe(self):
        return self._report()

    def install(self, holder, startup=None):
        if not self.holders:
            self.startup = startup and Startup(**startup)
            self._start_up()
            self.last_busy = max(self.hosts.clock.now(), self.script_ends_at)
        self.holders.add(holder)
        return self._report()

    def configure(self, settings):
        self.settings = decode(json.dumps(settings), NodeSettings)
        bucket, ours = self.settings.bucket, self.hosts.bucket
        if bucket and ours and bucket.url == ours.location:
            self.sends_to = ours.as_archive(bucket)

    def uninstall(self, holder, **_):
        self.holders.discard(holder)
        staying = {other.partition("/")[0] for other in self.holders}
        for owner in {owner for owner, _ in [*self.tasks, *self.mounts]}.union(self.queues) - staying:
            if not staying or owner == holder.partition("/")[0]:
                self._vacate(owner)
                self.tasks = {key: task for key, task in self.tasks.items() if task.owner != owner}

    def missing_uploads(self, digests, **_):
        return [digest for digest in digests if digest not in self.uploads]

    def deliver(self, owner, tasks, queue, archives, layout, **_):
        self._require_shim()
        self.uploads |= {archive["digest"] for archive in archives}
        self.hosts.uploaded += [(self, archive["size"]) for archive in archives]
        ids, refused = [task["id"] for task in tasks], {}
        for definition in (decode(json.dumps(task), Task) for task in tasks):
            if known := self.tasks.get((owner, definition.id)):
                known.definition = replace(definition, share=known.share, files=known.definition.files)
            elif self.drain:
                refused[definition.id] = drain.refusal(vars(self.drain), definition.job)
            elif obstacle := self._obstacle_to(definition, layout):
                refused[definition.id] = f"job {definition.job} cannot start: {obstacle}"
            else:
                self._start(definition)
        if queue is not None:
            self.queues = {owner: None} | self.queues if owner not in self.queues else self.queues
            self.queues[owner] = queue = decode(json.dumps(queue), Queue)
            for array in queue.arrays:
                ids += [entry.id for entry in array.entries]
                if array.files and array.files not in self.uploads:
                    refused |= {entry.id: "its files were not sent" for entry in array.entries}
            self._dequeue(owner, {*refused, *(id_ for whose, id_ in self.tasks if whose == owner)})
            self.hosts.on_queue(self, owner)
        self.hosts.refusals += refused.values()
        self.pauses.pop(owner, None)
        self.start_queued()
        return Delivery(tuple(self.tasks[owner, i].report for i in ids if (owner, i) in self.tasks), refused)

    def stop(self, owner, ids, take_back=(), pause=False, by="deploy", **_):
        for whose, array, entry in self.queued() if by == "user" else ():
            if whose == owner and entry.id in ids:
                definition = Task(
                    entry.id, owner, entry.job, self._size(owner, array), array.program, array.labels
                )
                self.tasks[owner, entry.id] = task = PaperTask(self, definition)
                task._set(state="stopped", stopped_by=by, ended_at=self.hosts.clock.now())
        self._dequeue(owner, {*ids, *take_back})
        if pause:
            self.pauses[owner] = self.hosts.clock.now() + 120
        for task in self.active_tasks():
            if task.owner == owner and task.id in ids:
                task.stop(by)
        self.start_queued()
        return self._report()

    def vacate(self, owner):
        self._vacate(owner)
        return self._report()

    def remove(self, owner, ids, **_):
        self._dequeue(owner, set(ids))
        for id_ in ids:
            if task := self.tasks.get((owner, id_)):
                task.stop()
                del self.tasks[owner, id_]
        self.start_queued()

    def read(self, what, owner, ids, origin, max_run_mib):
        """Returns the frames that follow its reply."""
        assert what == "runs", what
        out = io.BytesIO()
        for id_ in ids:
            task = self.tasks.get((owner, id_))
            if task is None or task.active:
                frames.write(out, {"id": id_, "why": "active" if task else "missing"})
                continue
            try:
                for name, data in task.pack(origin, max_run_mib):
                    frames.write(out, {"id": id_, "name": name}, data)
            except archive_format.TooLarge as error:
                frames.write(out, {"id": id_, "why": "too-large", "text": str(error)})
        return out.getvalue()

    def mark_sent(self, owner, ids, **_):
        self.sent |= {(owner, id_) for id_ in ids}

    def mount(self, mount):
        self._require_shim()
        device = mount["device"]
        names = [*device["links"], device.get("folder"), f"by-size/{device.get('size_gb')}"]
        if self.devices().isdisjoint(names):
            raise Refusal(f"no device for volume {mount['volume']}")
        key = mount["owner"], mount["volume"]
        self.mounts[key] = MountReport(*key, True, mount["read_only"])

    def unmount(self, owner, volume):
        for task in self.active_tasks():
            if task.owner == owner and volume in _volumes_of(task.definition):
                raise Refusal(f"cannot unmount volume {volume}: job {task.job} is using it")
        self.mounts.pop((owner, volume), None)

    def _require_shim(self):
        if not self.holders:
            raise Refusal("no shim is installed")

    def _start(self, definition, was_queued=False):
        started = self.tasks[definition.owner, definition.id] = PaperTask(self, definition, was_queued)
        started.attempt(self.hosts.clock.now())
        self.hosts.history.append(started)
        self.hosts.on_start(started)

    def _dequeue(self, owner, ids):
        if queue := self.queues.get(owner):
            arrays = (
                replace(a, entries=tuple(e for e in a.entries if e.id not in ids)) for a in queue.arrays
            )
            self.queues[owner] = replace(queue, arrays=tuple(array for array in arrays if array.entries))

    def _is_blocked(self, owner, array):
        return any(getattr(self.tasks.get((owner, id_)), "state", None) != "done" for id_ in array.after)

    def _size(self, owner, array):
        return Share(**shares.queued_share(self.queues[owner].layout.as_json(), vars(array.request)))

    def unmounted(self, owner, definition):
        return [name for name in _volumes_of(definition) if (owner, name) not in self.mounts]

    def _queued_reports(self):
        for owner, queue in self.queues.items():
            for array in queue.arrays:
                share, blocked = self._size(owner, array), self._is_blocked(owner, array)
                for entry in array.entries:
                    yield TaskReport(
                        entry.id, owner, entry.job, share, "queued", array.labels, blocked=blocked
                    )

    def _obstacle_to(self, definition, layout):
        if definition.files and definition.files not in self.uploads:
            return "its files were not sent"
        if unusable := self.unusable_gpus().intersection(definition.share.gpus):
            return f"GPU {min(unusable)} cannot be used"
        for other in self.active_tasks():
            if shared := rules.conflict(asdict(definition.share), asdict(other.share)):
                return f"{shared} is held by job {other.job}"
        held = [vars(other.share) for other in self.active_tasks()]
        if layout and not vacancy.is_enough(layout, vars(definition.share), held):
            return "other jobs have taken its room"
        unmounted = self.unmounted(definition.owner, definition)
        return unmounted and f"volume {unmounted[0]} is not mounted"

    def _vacate(self, owner):
        self.queues = {whose: queue for whose, queue in self.queues.items() if owner not in (None, whose)}
        for task in self.active_tasks():
            if owner in (None, task.owner):
                task.stop()
        self.mounts = {key: mount for key, mount in self.mounts.items() if owner not in (None, mount.owner)}

    def _report(self):
        startup, health = self.startup_report(), self.health
        if startup and startup.script_failed:
            health = HealthCheck("failure", f"{startup.error}: {self.script_error}")
        return HostReport(
            HostFacts(
                self.shape, tuple(map(Cpu, range(self.shape.cpus))), (self.machine.private_address,), "docker"
            ),
            self.hosts.clock.now(),
            shim_version=shim_version() if self.holders else None,
            shim_running=bool(self.holders),
            holders=tuple(sorted(self.holders)),
            shim_id=self.machine.id,
            tasks=(*(task.report for task in self.tasks.values()), *self._queued_reports()),
            uploads=tuple(sorted(self.uploads)),
            mounts=tuple(self.mounts.values()),
            idle_seconds=self.idle_seconds(),
            has_login=self.has_login and not self.active_tasks(),
            booted_at=self.booted_at,
            powered_off_at=self.powered_off_at,
            settings=self.settings,
            archive_error=self.archive_error,
            health=health,
            health_history=(health,),
            startup=startup,
            outside_processes=self.outside_processes,
            drain=self.drain,
        )


def _volumes_of(definition):
    return [bind.volume for bind in definition.program.binds if bind.volume]


def _needs(definition):
    """Returns the host's ports that a task or an array takes, and whether it never ends."""
    program = definition.program
    ports = occupancy.fixed_ports({"image": program.image, "ports": list(map(vars, program.ports))})
    return ports, program.restart_always


def _as_json(result):
    return result if result is None or isinstance(result, dict | list | bool) else json.loads(encode(result))


class _Connection:
    def __init__(self, route, shim):
        self.route, self.name, self._shim = route, route.identity, shim

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        shim = self._shim
        if self in shim.held_by and shim.hosts.are_watched:
            shim.held_until = shim.hosts.clock.now()
        shim.held_by.discard(self)

    def hold(self):
        self._shim.held_by.add(self)
        return True

    def run(self, argv, stdin, timeout):
        stream = stdin if isinstance(stdin, bytes) else stdin.read()
        size, _, rest = stream.partition(b"\n")  # the shim's code comes first, and any files last
        request = json.loads(rest[int(size) :].partition(b"\n")[0])
        shim, hosts, call = self._shim, self._shim.hosts, request.pop("call")
        hosts.before_call(shim, call)
        shim.catch_up()
        self._require_answer()
        try:
            result = getattr(self if call == "hold" else shim, call)(**request)
            reply, rest = (
                ({"result": None}, result) if call == "read" else ({"result": _as_json(result)}, b"")
            )
        except Refusal as refusal:
            reply, rest = {"error": str(refusal)}, b""
        hosts.after_call(shim, call)
        self._require_answer()
        return Completed(0, REPLY + json.dumps(reply).encode() + b"\n" + rest, b"")

    def stream(self, argv, stdin):
        yield self.run(argv, stdin, None).stdout

    def _require_answer(self):
        if not self._shim.answers():
            raise Unreachable(f"{self.name} does not answer.")
