"""A real sshd behind each machine of an emulated cloud, and a loop device behind each disk. Needs root."""

import os
import random
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.rigs.gpus import FakeGpus
from tests.rigs.sshd import SshHost

USER = "ubuntu"
DISK_BYTES_PER_GB = 16 << 20  # small enough to format at once


class MachineHost(SshHost):
    """It sees only its own disks under /dev/disk, as a machine would."""

    def _namespace(self):
        self.disks = self.folder / "disks"
        self.disks.mkdir(exist_ok=True)
        os.makedirs("/dev/disk", exist_ok=True)
        bind = f'mount --bind {shlex.quote(str(self.disks))} /dev/disk && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", bind, "sh", *super()._namespace()]


class CloudHosts:
    """`hosts` and `gpus` are by machine id. A machine for which `deaf(machine)` holds never accepts SSH."""

    def __init__(self, rig, folder):
        self.rig, self.folder = rig, Path(folder)
        self.hosts, self.gpus, self.devices = {}, {}, {}
        self.deaf = lambda machine: False
        self.gpu_count = lambda machine: rig.types[machine.instance_type].gpu_count
        self.journal = []  # ("detach" or "terminate", machine id), as they take effect
        self._prefix = f"127.{random.SystemRandom().randint(80, 250)}.{os.getpid() % 250}"

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        start_machine = self.rig.start_machine

        def start(machine):
            self.rig.on_launch = lambda *_: self._boot(machine)
            return start_machine(machine)

        self.rig.start_machine = start
        self.rig.on_terminate = self._power_off
        self.rig.on_attach, self.rig.on_detach, self.rig.on_resize = self._attach, self._detach, self._resize
        return self

    def __exit__(self, *exception):
        del self.rig.start_machine
        self.rig.reset()
        for host in self.hosts.values():
            host.close()
        for disk, machine in list(self.devices):
            self._unplug(disk, machine)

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
        number = len(self.hosts) + 1
        host = MachineHost(self.folder / f"machine-{number}", f"{self._prefix}.{number}", 22, user=USER)
        host.authorize(machine.public_key)
        kind = self.rig.types[machine.instance_type]
        if kind.gpu_count:
            memory = int(kind.gpu_memory_gib * 1024 * 0.96)
            name = f"NVIDIA {kind.gpu_name}"
            self.gpus[machine.id] = FakeGpus(host.bin, self.gpu_count(machine), name=name, memory_mib=memory)
        self.hosts[machine.id] = host
        if not self.deaf(machine):
            host.start()
        return host.address

    def _power_off(self, machine_id):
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
