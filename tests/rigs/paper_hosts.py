"""Shims that only keep books, behind an emulated cloud's machines. For tests too many to have real hosts."""

import json
import time
from dataclasses import dataclass, field, replace

from gpufleet.hosts.bundle import shim_version
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.hosts.transport import Completed
from gpufleet.model.codec import decode, encode
from gpufleet.model.hardware import Cpu, HostFacts
from gpufleet.model.tasks import HostReport, MountReport, Task, TaskReport
from gpufleet.shim.calls import REPLY


class PaperHosts:
    """`connect` is a session's `open_transport`."""

    def __init__(self, rig):
        self.rig = rig
        self.shims = {}  # by machine, not by id: a cloud may give a new machine an old one's
        self.started = []  # the job of each task that was ever started
        self.is_cut_off = lambda: False

    def connect(self, route, keyring, timeout):
        machine = next((m for m in self.rig.machines() if m.address == route.target.hostname), None)
        if machine is None or machine.state != "running" or self.is_cut_off():
            raise Unreachable(f"{route.identity} does not answer.")
        host_key = f"key of {machine.address}"
        if route.target.pinned_key not in (None, host_key):
            raise HostError(f"The host key of {route.identity} has changed.")
        route = replace(route, target=replace(route.target, pinned_key=host_key))
        return _Connection(route, self.shims.setdefault(machine, _Shim(self, machine)))

    def running(self):
        """Returns the machine and the job of each task that runs."""
        shims = [self.shims[machine] for machine in self.rig.machines() if machine in self.shims]
        return [(shim.machine.id, task.job) for shim in shims for task in shim.tasks.values() if task.active]


class _Refusal(Exception):
    pass


@dataclass
class _Shim:
    hosts: PaperHosts
    machine: object
    holders: set = field(default_factory=set)
    tasks: dict = field(default_factory=dict)
    mounts: dict = field(default_factory=dict)

    def observe(self):
        rig = self.hosts.rig
        shape = rig.offer(rig.types[self.machine.instance_type]).shape
        return HostReport(
            HostFacts(shape, tuple(map(Cpu, range(shape.cpus))), (self.machine.private_address,)),
            time.time(),
            shim_version=shim_version() if self.holders else None,
            shim_running=bool(self.holders),
            holders=tuple(self.holders),
            shim_id=self.machine.id,
            tasks=tuple(self.tasks.values()),
            mounts=tuple(self.mounts.values()),
        )

    def install(self, holder):
        self.holders.add(holder)
        return self.observe()

    def uninstall(self, **_):
        self.holders, self.tasks, self.mounts = set(), {}, {}

    def start(self, task, **_):
        task = decode(json.dumps(task), Task)
        if task.id not in self.tasks:
            taken = {gpu for other in self.tasks.values() if other.active for gpu in other.share.gpus}
            unmounted = {bind.volume for bind in task.program.binds if bind.volume} - self.mounts.keys()
            if not self.holders or taken & set(task.share.gpus) or unmounted:
                raise _Refusal(f"{task.id} lacks the shim, its GPUs or a mount")
            self.tasks[task.id] = TaskReport(
                task.id, task.owner, task.job, task.share, "running", task.labels
            )
            self.hosts.started.append(task.job)
        return self.tasks[task.id]

    def stop(self, ids, **_):
        self.tasks |= {id_: replace(self.tasks[id_], state="stopped") for id_ in ids if id_ in self.tasks}

    def remove(self, ids, **_):
        self.tasks = {id_: task for id_, task in self.tasks.items() if id_ not in ids}

    def mount(self, mount):
        attachments = [disk.attachments.get(self.machine.id) for disk in self.hosts.rig.disks()]
        links = {link for item in attachments if item and item.state == "attached" for link in item.links}
        if links.isdisjoint(mount["device"]["links"]):
            raise _Refusal(f"no device for volume {mount['volume']}")
        self.mounts[mount["volume"]] = MountReport(mount["owner"], mount["volume"], True, mount["read_only"])

    def unmount(self, volume, **_):
        self.mounts.pop(volume, None)


class _Connection:
    def __init__(self, route, shim):
        self.route, self.name, self._shim = route, route.identity, shim

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def run(self, argv, stdin, timeout):
        request = json.loads(stdin[stdin.rindex(b'{"call"') :])
        try:
            result = getattr(self._shim, request.pop("call"))(**request)
            reply = {"result": result and json.loads(encode(result))}
        except _Refusal as refusal:
            reply = {"error": str(refusal)}
        return Completed(0, REPLY + json.dumps(reply).encode() + b"\n", b"")
