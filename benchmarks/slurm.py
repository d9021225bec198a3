"""Runs shell commands on a private one-node Slurm, the peer of the hosts' queues.

Its settings are those of Slurm's High Throughput Computing Administration Guide: no accounting and no record
of completions, `sched/builtin` with `priority/basic`, a short MinJobAge, only errors logged, and ten threads
for munged. The guide's example values of `batch_sched_delay` and `sched_min_interval` put off each start by
seconds, to take hundreds of submissions a second. Here they are 0 and the default of 2 µs, which start the
next job soonest.

Even so, Slurm 22.05 starts queued jobs once a second. Jobs that take a whole number of seconds just miss that
moment each time, so give them lengths that vary by a second.
"""

import fcntl
import getpass
import os
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.install_peers import SLURM, is_installed

START_SECONDS, STOP_SECONDS = 30, 10
_SIOCSIFADDR = 0x8916

_CONFIG = """\
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
PluginDir={plugins}
PlugStackConfig={folder}/plugstack.conf
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
# The node has a CPU for each GPU, whatever this machine has.
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs={slots} Gres=gpu:{slots}
PartitionName=all Nodes=ALL Default=YES

AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
SchedulerType=sched/builtin
PriorityType=priority/basic
SchedulerParameters=batch_sched_delay=0
MinJobAge=2
SlurmctldDebug=error
SlurmdDebug=error
"""


class SlurmUnavailable(Exception):
    """Slurm can't run here. The message says what stopped it."""


def run_jobs(commands: list[str], slots: int) -> None:
    """Runs each command as a job with one GPU, on a node with `slots` of them. Returns when all have ended.

    The jobs are released together, once all are submitted, so the queue is full from the first start.
    """
    if not is_installed(SLURM):
        raise SlurmUnavailable("it is not installed; `make bench` fetches it where apt has it")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SlurmUnavailable("it listens on every address, so it needs scripts/isolated, as root")
    _add_loopback_address()
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, _Cluster(Path(folder), slots).up() as slurm:
        options = ("--parsable", "--hold", "--gres=gpu:1", "--output=/dev/null")
        ids = [slurm.run("sbatch", *options, "--wrap", command) for command in commands]
        if ids:
            slurm.run("scontrol", "release", ",".join(ids))
        slurm.wait_for_jobs()


def _add_loopback_address() -> None:
    """Gives the namespace 127.0.0.2. Slurm resolves with AI_ADDRCONFIG, which takes 127.0.0.1 for no IPv4."""
    request = struct.pack("16sH2x4s16x", b"lo:slurm", socket.AF_INET, socket.inet_aton("127.0.0.2"))
    try:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFADDR, request)
    except OSError as error:
        raise SlurmUnavailable(f"could not add a loopback address for it: {error}") from error


class _Cluster:
    """munged, slurmctld and slurmd, with all their files in one folder."""

    def __init__(self, folder: Path, slots: int) -> None:
        self._folder, self._slots = folder, slots
        self._plugins = next(SLURM.glob("usr/lib/*/slurm-wlm"))
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._env = {
            **os.environ,
            "PATH": f"{folder}:{SLURM}/usr/bin:{SLURM}/usr/sbin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{self._plugins}:{self._plugins.parent}",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }

    @contextmanager
    def up(self) -> Iterator["_Cluster"]:
        """Starts the daemons and waits for the node. Afterwards it ends the jobs that are left, and them."""
        self._fill_folder()
        folder = self._folder
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        with ExitStack() as stack:
            munge_socket = folder / "munge.socket"
            # Without --force it refuses a socket that other users can't reach.
            options = ("--foreground", "--force", "--num-threads=10", f"--socket={munge_socket}")
            stack.enter_context(self._daemon("munged", *options, *files))
            self._wait_until(munge_socket.exists, "munged did not start")
            stack.enter_context(self._daemon("slurmctld", "-D", "-i"))
            stack.enter_context(self._daemon("slurmd", "-D", "-d", f"{folder}/slurmstepd"))
            self._wait_until(lambda: self._node_state() == "idle", "its node did not come up")
            stack.callback(self._cancel_jobs)
            yield self

    def run(self, *command: str) -> str:
        """Returns the output of one of Slurm's commands."""
        done = subprocess.run(command, env=self._env, cwd=self._folder, capture_output=True, text=True)
        if done.returncode:
            raise self._failure(f"{command[0]} failed: {done.stderr.strip()}")
        return done.stdout.strip()

    def wait_for_jobs(self) -> None:
        """Returns when the queue is empty. Raises if Slurm can no longer empty it."""
        last_busy, last_length = time.monotonic(), 0
        while queue := self.run("squeue", "--noheader", "--format=%t %r").splitlines():
            self._check_daemons()
            if len(queue) != last_length or not all(line.startswith("PD") for line in queue):
                last_busy, last_length = time.monotonic(), len(queue)
            elif time.monotonic() - last_busy > START_SECONDS:
                raise self._failure(f"it starts no job ({queue[0]}), and its node is {self._node_state()}")
            time.sleep(1)

    def _node_state(self) -> str:
        return self.run("sinfo", "--noheader", "--format=%t")

    def _cancel_jobs(self) -> None:
        # A job's slurmstepd would outlive slurmd.
        with suppress(SlurmUnavailable):
            self.run("scancel", "--partition=all")
            self._wait_until(lambda: not self.run("squeue", "--noheader"), "its jobs did not end")

    def _fill_folder(self) -> None:
        folder = self._folder
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = {"controller_port": one.getsockname()[1], "node_port": other.getsockname()[1]}
        names = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser()}
        config = _CONFIG.format(folder=folder, plugins=self._plugins, slots=self._slots, **ports, **names)
        (folder / "slurm.conf").write_text(config)
        # Slurm counts a GPU only if it has a device file.
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{self._slots - 1}]\n")
        for index in range(self._slots):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        # They go by their own names, which Debian gives them with links that its install makes.
        for daemon in ("slurmctld", "slurmd", "slurmstepd"):
            (folder / daemon).symlink_to(next(SLURM.glob(f"usr/sbin/{daemon}*")))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "state").mkdir()
        (folder / "spool").mkdir()

    @contextmanager
    def _daemon(self, name: str, *args: str) -> Iterator[None]:
        command = ["setpriv", "--pdeathsig", "TERM", name, *args]  # it ends even if we are killed
        with (self._folder / f"{name}.log").open("wb") as log:
            # In its own session, Ctrl-C leaves it up to cancel the jobs.
            process = self._daemons[name] = subprocess.Popen(
                command, env=self._env, cwd=self._folder, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _wait_until(self, done: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not done():
            self._check_daemons()
            if time.monotonic() > deadline:
                raise self._failure(f"{otherwise} within {START_SECONDS} s")
            time.sleep(0.1)

    def _check_daemons(self) -> None:
        for name, process in self._daemons.items():
            if process.poll() is not None:
                raise self._failure(f"{name} exited with status {process.returncode}")

    def _failure(self, what: str) -> SlurmUnavailable:
        """Returns the error for `what`, with the last line of each daemon's log."""
        logs = [(self._folder / f"{name}.log").read_text(errors="replace") for name in self._daemons]
        return SlurmUnavailable("; ".join([what, *(log.splitlines()[-1] for log in logs if log)]))
