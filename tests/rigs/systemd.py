"""A Debian host with systemd and sshd, booted in a container. It needs root."""

import os
import socket
import subprocess
from contextlib import ExitStack
from ipaddress import IPv4Address
from pathlib import Path

from tests.rigs.processes import end, families, wait_until
from tests.rigs.sshd import PLAIN_UID, PLAIN_USER, Reachable, new_key

TREE = Path(__file__).resolve().parents[2] / ".tools/systemd-root"
CGROUP_ROOTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd")
# They would only slow the boot, or reach for a network.
MASKED_UNITS = (
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "console-getty.service",
    "e2scrub_reap.service",
    "ldconfig.service",
)


class SystemdHost(Reachable):
    """A host that `key_file` opens as root, and as `plain_user`, who has no sudo.

    `root` is its file system as seen from here, and programs in `bin` are on its PATH.
    """

    port, user, plain_user = 22, "root", PLAIN_USER

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.key_file, self.log = self.folder / "client_key", self.folder / "nspawn.log"
        self._container = None

    def __enter__(self):
        if not TREE.is_dir():
            raise RuntimeError(f"{TREE} is missing: run scripts/prepare-test-hosts")
        with ExitStack() as undo:
            self._hold_namespaces(undo)
            self._join_network()
            self._make_cgroups(undo)
            self._populate()
            undo.callback(self.stop)
            self.start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception):
        self._undo.close()

    def _hold_namespaces(self, undo):
        """Starts the process that holds the overlay and the network, and that ends when this one does."""
        for name in ("changes", "root"):
            (self.folder / name).mkdir(parents=True)
        # In memory, since each sync in the container would wait for all of this machine's disk.
        script = "mount -t tmpfs none changes && mkdir changes/upper changes/work"
        script += (
            ' && mount -t overlay none -o "lowerdir=$0,upperdir=changes/upper,workdir=changes/work" root'
        )
        script += " && echo ready && exec cat"
        command = ["unshare", "--mount", "--net", "sh", "-c", script, TREE]
        pipe = subprocess.PIPE
        self._holder = undo.enter_context(subprocess.Popen(command, cwd=self.folder, stdin=pipe, stdout=pipe))
        if not self._holder.stdout.readline():
            raise RuntimeError(f"cannot mount an overlay in {self.folder}")
        self._enter = ["nsenter", f"--target={self._holder.pid}", "--mount", "--net"]
        self._name = f"gpufleet{self._holder.pid}"
        self.root = Path(f"/proc/{self._holder.pid}/root{self.folder}/root")
        self.bin = self.root / "usr/local/bin"

    def _join_network(self):
        network = IPv4Address("10.0.0.0") + 4 * self._holder.pid
        self.address = str(network + 2)
        ours = [
            f"link add {self._name} type veth peer name host0 netns {self._holder.pid}",
            f"address add {network + 1}/30 dev {self._name}",
            f"link set {self._name} up",
        ]
        theirs = [f"address add {self.address}/30 dev host0", "link set host0 up", "link set lo up"]
        for prefix, commands in (([], ours), (self._enter, theirs)):
            subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def _make_cgroups(self, undo):
        """Makes its cgroups. Two systemds in one would take each other's services for their own."""
        self._cgroups = [
            Path(root, self._name) for root in CGROUP_ROOTS if Path(root, "cgroup.procs").exists()
        ]
        for cgroup in self._cgroups:
            cgroup.mkdir()
            undo.callback(cgroup.rmdir)

    def _populate(self):
        root = self.folder / "root"
        subprocess.run(
            [
                *self._enter,
                "chroot",
                root,
                "useradd",
                "--create-home",
                f"--uid={PLAIN_UID}",
                "--shell=/bin/bash",
                PLAIN_USER,
            ],
            check=True,
        )
        public = new_key(self.key_file)
        for home, uid in (("root", 0), (f"home/{PLAIN_USER}", PLAIN_UID)):
            authorized = self.root / home / ".ssh/authorized_keys"
            authorized.parent.mkdir(0o700, exist_ok=True)
            authorized.write_text(public + "\n")
            for path in (authorized.parent, authorized):
                os.chown(path, uid, uid)
        self.host_key = new_key(self.root / "etc/ssh/ssh_host_ed25519_key")
        for unit in MASKED_UNITS:
            (self.root / "etc/systemd/system" / unit).symlink_to("/dev/null")

    def start(self):
        join = "".join(f"echo $$ > {cgroup}/cgroup.procs && " for cgroup in self._cgroups)
        nspawn = ["systemd-nspawn", "--boot", f"--directory={self.folder}/root", f"--machine={self._name}"]
        nspawn += [
            "--register=no",
            "--keep-unit",
            "--console=passive",
            "--link-journal=no",
            "--resolv-conf=off",
        ]
        nspawn += [f"--network-namespace-path=/proc/{self._holder.pid}/ns/net"]
        # A /run of its own takes nspawn's locks and mounts, which a killed one would leave behind.
        script = f'{join}mount -t tmpfs none /run && exec "$@"'
        with self.log.open("w") as log:
            command = [*self._enter[:-1], "unshare", "--mount", "sh", "-c", script, "sh", *nspawn]
            self._container = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        wait_until(self._takes_logins, "the container to boot", 120)

    def _takes_logins(self):
        if self._container.poll() is not None:
            raise RuntimeError(f"systemd-nspawn ended: {self.log.read_text()}")
        try:
            socket.create_connection((self.address, self.port), 1).close()
        except OSError:
            return False
        init = next(p for p in self._processes() if p.parent == self._container.pid and p.name == "systemd")
        return not Path(f"/proc/{init.pid}/root/run/nologin").exists()

    def _processes(self):
        return families(lambda process: process.pid == self._container.pid)

    def stop(self, orderly=False):
        """Stops it as a power cut would, unless `orderly`, which lets systemd stop its services first."""
        if not self._container:
            return
        if orderly:
            self._container.terminate()
        elif self._container.poll() is None:
            end(self._processes())
        self._container.wait()
        self._container = None
        for cgroup in self._cgroups:
            for below, _, _ in os.walk(cgroup, topdown=False):
                if below != str(cgroup):
                    os.rmdir(below)

    def restart(self, orderly=False):
        self.stop(orderly)
        self.start()
