"""A real sshd behind each machine of an emulated cloud, and a loop device behind each disk. Needs root."""

import itertools
import os
import random
import shlex
import shutil
import subprocess
import threading
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.rigs.gpus import FakeGpus
from tests.rigs.processes import families
from tests.rigs.sshd import SshHost

USER = "ubuntu"
DISK_BYTES_PER_GB = 16 << 20  # small enough to format at once
# The tests' own /proc, on a machine. There `self/stat` starts with an id that they can use.
OUTER_PROC = "/run/outer-proc"
ECHO_PID = f"read pid _ 2>/dev/null < {OUTER_PROC}/self/stat || pid=$$; echo $pid"  # on any test host


class MachineHost(SshHost):
    """A host with namespaces of its own, which last from a boot until its power is cut.

    It sees only its own processes, and its own disks under /dev/disk.
    """

    def __init__(self, folder, address, env, port=22, user=USER):
        super().__init__(folder, address, port, user=user, env=env)
        self.disks = self.folder / "disks"
        self.disks.mkdir(exist_ok=True)
        self.add_tool("systemctl", "exit 1")  # a node's start-up must not change this machine's timers
        self.private_address = address
        self._unshare, self._init, self._daemons = None, None, []

    def _mounts(self):
        boot_id = self.folder / "boot_id"
        boot_id.write_text(f"{uuid.uuid4()}\n")
        for folder in ("/dev/disk", OUTER_PROC):
            os.makedirs(folder, exist_ok=True)
        return [
            f"mount --rbind /proc {OUTER_PROC}",
            "mount -t proc proc /proc",
            f"mount --bind {shlex.quote(str(boot_id))} /proc/sys/kernel/random/boot_id",
            f"mount --bind {shlex.quote(str(self.disks))} /dev/disk",
            *super()._mounts(),
        ]

    def _namespace(self):
        kinds = ["--mount", "--pid"]
        if not self._unshare:
            # As process 1, this `cat` reaps orphans by ignoring SIGCHLD. It ends when the tests do.
            script = " && ".join([*self._mounts(), "echo up", "exec env --ignore-signal=CHLD cat"])
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._unshare = subprocess.Popen(["unshare", *kinds, "--fork", "sh", "-c", script], **pipes)
            assert self._unshare.stdout.readline() == b"up\n", "the machine's mounts failed"
            (self._init,) = (
                Path(f"/proc/{self._unshare.pid}/task/{self._unshare.pid}/children").read_text().split()
            )
        return ["nsenter", f"--target={self._init}", *kinds]

    def cut_power(self):
        """Ends all of its processes and mounts, and keeps its files."""
        if self._unshare:
            # A daemon's arguments end with its verb and its folder.
            commands = [process.words("cmdline")[:-1] for process in families(self._started_here)]
            self._daemons = {tuple(words) for words in commands if words[-2:-1] == ["daemon"]}
            self.stop()
            self._unshare.communicate()
            self._unshare = None
        self.end_processes()

    def move_to(self, address):
        """Gives it this public address beside its private one, which drops its connections."""
        self._options = (
            [f"ListenAddress {self.private_address}:{self.port}"] if address != self.private_address else []
        )
        self.address = address
        if self._server:
            self.stop()
            self.start()

    def power_on(self, address):
        """Boots it with this public address. The shim's daemon comes back, as its systemd unit would."""
        self.move_to(address)
        null = subprocess.DEVNULL
        for argv in self._daemons:
            command = [*self._namespace(), shutil.which("setsid"), "--fork", *argv]
            subprocess.run(command, env=self.env, stdin=null, stdout=null, stderr=null, check=True)

    def close(self):
        self.cut_power()


class CloudHosts:
    """`hosts` and `gpus` are by machine id. A machine for which `deaf(machine)` holds never accepts SSH.

    Each has a PID namespace. A job's `$$` then means nothing to a test: see OUTER_PROC.
    """

    def __init__(self, rig, folder):
        self.rig, self.folder = rig, Path(folder)
        self.hosts, self.gpus, self.devices = {}, {}, {}
        self.env = {}  # for the logins of machines that boot later
        self.deaf = lambda machine: False
        self.gpu_count = lambda machine: rig.types[machine.instance_type].gpu_count
        self.journal = []  # ("detach", "stop", "start" or "terminate", machine id), as they take effect
        self._prefix = f"127.{random.SystemRandom().randint(80, 250)}.{os.getpid() % 250}"
        self._numbers, self._services = itertools.count(1), ExitStack()
        self._power_offs = self.folder / "power-offs"  # a pipe, for each `poweroff` to name its machine

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        start_machine = self.rig.start_machine

        def start(machine):
            self.rig.on_launch = lambda *_: self._boot(machine)
            return start_machine(machine)

        self.rig.start_machine = start
        self.rig.host_keys_of = lambda machine_id: [self.hosts[machine_id].host_key]
        self.rig.spare_address, self.rig.on_address = self._spare_address, self._move
        self.rig.on_stop, self.rig.on_start, self.rig.on_terminate = self._stop, self._start, self._terminate
        self.rig.on_attach, self.rig.on_detach, self.rig.on_resize = self._attach, self._detach, self._resize
        os.mkfifo(self._power_offs)
        self._listener = threading.Thread(target=self._pass_on_power_offs, daemon=True)
        self._listener.start()
        return self

    def __exit__(self, *exception):
        self._power_offs.write_text("\n")
        self._listener.join()
        self._power_offs.unlink()
        del self.rig.start_machine
        self.rig.reset()
        for host in self.hosts.values():
            host.close()
        self._services.close()
        for disk, machine in list(self.devices):
            self._unplug(disk, machine)

    def _pass_on_power_offs(self):
        # Open for writing too, so that it doesn't end with each writer.
        with open(os.open(self._power_offs, os.O_RDWR)) as pipe:
            while machine_id := pipe.readline().strip():
                if machine_id in self.rig.machine_by_id:
                    self.rig.power_off_from_guest(machine_id)

    def disk_file(self, disk_id, size_gb=None):
        path = self.folder / (disk_id.rpartition("/")[2] + ".img")
        size = (
            (size_gb or self.rig.disk_by_id[disk_id].size_gb) * DISK_BYTES_PER_GB
            if size_gb or not path.exists()
            else 0
        )
        if size:
            path.touch()
            os.truncate(path, size)
        return path

    def _boot(self, machine):
        number = next(self._numbers)
        env = self._services.enter_context(self.rig.metadata_service(machine.id)) if machine.identity else {}
        folder, address = self.folder / f"machine-{number}", f"{self._prefix}.{number}"
        host = MachineHost(folder, address, self.env | env, machine.ssh_port, machine.user or USER)
        host.add_tool("poweroff", f"echo {shlex.quote(machine.id)} > {shlex.quote(str(self._power_offs))}")
        host.authorize(machine.public_key)
        kind = self.rig.types[machine.instance_type]
        if kind.gpu_count:
            memory = int(kind.gpu_memory_gib * 1024 * 0.96)
            name = f"NVIDIA {kind.gpu_name}"
            self.gpus[machine.id] = FakeGpus(host.bin, self.gpu_count(machine), name=name, memory_mib=memory)
        self.hosts[machine.id] = host
        if not self.deaf(machine) and not machine.failure:
            host.start()
        return host.address

    def _spare_address(self):
        return f"{self._prefix}.{next(self._numbers)}"

    def _move(self, machine_id):
        self.hosts[machine_id].move_to(self.rig.machine_by_id[machine_id].address)

    def _stop(self, machine_id):
        self.journal.append(("stop", machine_id))
        self.hosts[machine_id].cut_power()

    def _start(self, machine_id):
        self.journal.append(("start", machine_id))
        machine, host = self.rig.machine_by_id[machine_id], self.hosts[machine_id]
        if not self.rig.keeps_address(machine):
            machine.address = self._spare_address()
        host.power_on(machine.address)
        if not self.deaf(machine):
            host.start()

    def _terminate(self, machine_id):
        self.journal.append(("terminate", machine_id))
        self.hosts[machine_id].close()
        for disk, machine in list(self.devices):
            if machine == machine_id:
                self._unplug(disk, machine)

    def _attach(self, disk_id, machine_id, links):
        device = _losetup("--find", "--show", self.disk_file(disk_id))
        paths = [self.hosts[machine_id].disks / link.removeprefix("/dev/disk/") for link in links]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(device)
        self.devices[disk_id, machine_id] = device, paths

    def _detach(self, disk_id, machine_id):
        """Refuses while it is mounted, which an exclusive open tells across mount namespaces."""
        if (disk_id, machine_id) in self.devices:
            try:
                os.close(os.open(self.devices[disk_id, machine_id][0], os.O_RDONLY | os.O_EXCL))
            except OSError:
                return False
            self._unplug(disk_id, machine_id)
            self.journal.append(("detach", machine_id))
        return True

    def _resize(self, disk_id, size_gb):
        self.disk_file(disk_id, size_gb)
        for (disk, _), (device, _) in self.devices.items():
            if disk == disk_id:
                _losetup("--set-capacity", device)

    def _unplug(self, disk_id, machine_id):
        device, paths = self.devices.pop((disk_id, machine_id))
        for path in paths:
            path.unlink()
        with suppress(subprocess.CalledProcessError):
            _losetup("--detach", device)


def _losetup(*args):
    return subprocess.run(["losetup", *args], capture_output=True, text=True, check=True).stdout.strip()
