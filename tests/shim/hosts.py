"""A host on this machine with a home of its own, and short ways to run tasks on any host."""

import json
import os
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpufleet.hosts import bundle, uploads
from gpufleet.hosts.errors import HostError
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.hosts.transport import LocalTransport
from gpufleet.model.queues import Block, Layout, Queue, QueueEntry, ShareRequest, TaskArray
from gpufleet.model.tasks import Program, Share, Task
from tests.rigs.host_python import host_python
from tests.rigs.processes import end, families, wait_until
from tests.rigs.sshd import NO_DOCKER_DAEMON, SYSTEM_PATH

OWNER = "stack-a"
HOLDER = f"{OWNER}/node"
NOTE = "echo $NAME >> ~/starts"
HOLD = "until [ -e ~/go-$NAME ]; do sleep 0.02; done"


def task(
    name, *commands, owner=OWNER, blocks=(), gpus=(), cpus=(), memory_mib=0, whole_host=False, **program
):
    share = Share(blocks, gpus, cpus, memory_mib, whole_host)
    return Task(name, owner, name, share, Program(commands, **program), hostfile="10.0.0.1 slots=2\n")


def with_files(holder):
    """Returns a task or an array with the digest of its uploads."""
    return replace(holder, files=uploads.digest(holder.program.uploads)) if holder.program.uploads else holder


def array(names, *commands, blocks=1, priority=0, after=(), labels=None, **program):
    """Returns an array with an entry for each name, which it gets as NAME."""
    entries = tuple(QueueEntry(name, name, {"NAME": name}) for name in names)
    bare = TaskArray(Program(commands, **program), ShareRequest(blocks), entries, labels or {})
    return with_files(replace(bare, priority=priority, after=tuple(after)))


def queue(*arrays, blocks=1, gpus=False, block_memory_mib=0):
    """Returns a queue for a host of that many blocks, each with one GPU or none."""
    parts = tuple(Block((number,) if gpus else (), ()) for number in range(blocks))
    return Queue(Layout(parts, block_memory_mib), arrays)


def awkward_name(number):
    """Returns a folder name that is long, and hard to quote."""
    return f'a $host\'s, "100%" {number} {"x" * 60}'


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Driver(ShimClient):
    def send(self, *tasks, queue=None, owner=OWNER):
        """Delivers tasks and a queue with their files. Returns each id's report, or why it was refused."""
        holders = [*tasks, *(queue.arrays if queue else ())]
        packers = {each.files: partial(uploads.pack, each.program.uploads) for each in holders if each.files}
        delivery = self.deliver(owner, tasks, queue, packers)
        return {**{report.id: report for report in delivery.reports}, **delivery.refused}

    def start(self, task):
        """Starts one task and returns its report, or raises the refusal."""
        (answer,) = self.send(task, owner=task.owner).values()
        if isinstance(answer, str):
            raise HostError(answer)
        return answer

    def launch(self, task):
        return self.start(with_files(task))

    def states(self):
        return {report.id: report.state for report in self.observe().tasks}

    def await_states(self, **wanted):
        wait_until(lambda: wanted.items() <= self.states().items(), f"the tasks to be {wanted}")

    def report(self, name, owner=OWNER):
        return next((t for t in self.observe().tasks if (t.id, t.owner) == (name, owner)), None)

    def log(self, name, owner=OWNER, **options):
        return b"".join(self.logs(owner, name, **options)).decode()

    def output(self, task):
        """Runs the task to its end, and returns what it printed."""
        report = self.launch(task)
        assert report.state != "failed" or report.exit_code is not None, report.reason
        return self.log(task.id, task.owner, follow=True)

    def finish(self, task):
        self.launch(task)
        self.log(task.id, task.owner, follow=True)
        return self.report(task.id, task.owner)

    def await_log(self, name, text, owner=OWNER):
        """Returns the log once it holds the text."""
        seen = ""
        for chunk in self.logs(owner, name, follow=True):
            seen += chunk.decode()
            if text in seen:
                return seen
        raise AssertionError(f"{name} ended without printing {text!r}: {seen!r} {self.report(name, owner)}")


def variant(host, **changes):
    """Returns a client of another version, whose modules have that text added."""
    modules = bundle.modules()
    changed = {name: modules[name] + text for name, text in changes.items()}
    return Driver(host.transport, bundle.pack({**modules, **changed}))


class LocalHost(Driver):
    def __init__(self, folder, env=None):
        self.home, self.bin = folder / "home", folder / "bin"
        self.state = self.home / ".gpufleet"
        self.home.mkdir(parents=True)
        self.bin.mkdir()
        (self.bin / "python3").symlink_to(host_python())
        self.add_tool("systemctl", "exit 1")  # keeps the shim off this machine's own systemd
        self.transport = LocalTransport(
            {"HOME": str(self.home), "PATH": f"{self.bin}:{SYSTEM_PATH}", **NO_DOCKER_DAEMON, **(env or {})}
        )
        super().__init__(self.transport)

    def add_tool(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def task_folder(self, name):
        return next(self.state.glob(f"tasks/{name}.*"))

    def daemon_pid(self):
        return json.loads((self.state / "daemon.json").read_text())["pid"]

    def starts(self):
        """Returns the names that tasks have added to ~/starts with NOTE."""
        path = self.home / "starts"
        return path.read_text().split() if path.exists() else []

    def release(self, *names):
        """Lets tasks that wait in HOLD go on."""
        for name in names:
            (self.home / f"go-{name}").touch()

    def dispatcher_pid(self):
        return json.loads((self.state / ".shim.queue/dispatcher.json").read_text())["pid"]

    def supervisor_pid(self, name):
        return json.loads((self.task_folder(name) / "status.json").read_text())["supervisor"]["pid"]

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid), "a killed process to end")

    def processes(self):
        return families(lambda process: f"HOME={self.home}" in process.words("environ"))

    def power_off(self):
        """Ends every process, and makes the state look as if an earlier boot had written it."""
        while processes := self.processes():
            end(processes)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        records = ("*.json", ".shim.queue/*.json", "tasks/*/status.json")
        for path in (path for pattern in records for path in self.state.glob(pattern)):
            path.write_text(path.read_text().replace(boot, "an-earlier-boot"))

    def reset(self):
        """Removes the tasks, mounts and files that a test left, and keeps the shim."""
        for folder in self.state.glob("tasks/*"):
            status, spec = (json.loads((folder / name).read_text()) for name in ("status.json", "task.json"))
            if status["ended_at"] and not spec["program"]["image"]:
                shutil.rmtree(folder, ignore_errors=True)  # quicker than a call
        if specs := [json.loads(path.read_text()) for path in self.state.glob("tasks/*/task.json")]:
            self.remove(OWNER, [spec["id"] for spec in specs])
        for record in self.state.glob("volumes/*/volume.json"):
            self.unmount(OWNER, json.loads(record.read_text())["volume"])
        for path in [*self.home.iterdir(), *self.bin.iterdir()]:
            if path.name not in (self.state.name, "python3", "systemctl"):
                path.unlink()

    def close(self):
        """Ends every process. An uninstall first frees any mounts, which would outlive them."""
        if any(self.state.glob("volumes/*")):
            with suppress(HostError):
                self.uninstall(HOLDER)
        self.power_off()

    def files(self):
        """Returns enough of every file to tell that it was written."""
        paths = (path for path in self.home.rglob("*") if path.name not in ("health.json", "shim.log"))
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.is_file()}
