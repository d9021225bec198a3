"""The interface through which a supervisor runs a task, as a process or in a container."""

from __future__ import annotations

import os
import subprocess
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple, Sequence

from . import devices, logs, ports, volumes
from .errors import JobError
from .folder import Json
from .tasks import Task

if TYPE_CHECKING:
    from .frames import Frame

    Child = subprocess.Popen[bytes]
    WaitForStep = Callable[[Child, str, Callable[[str], None]], str]


class Bind(NamedTuple):
    source: str
    target: str
    read_only: bool


def spawn(argv: Sequence[str], **options: Any) -> Child:
    """Starts a process whose two output streams come through one pipe, in the order written."""
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        **options,
    )


def script(commands: list[str]) -> str:
    """Joins commands with `&&`. The braces let a command end in a comment, a here-document or `&`."""
    return " && ".join(f"{{ :\n{command}\n}}" for command in commands)


def resolve(path: str, home: str, working_dir: str) -> str:
    """Returns the absolute path that a path in a task's definition means."""
    if path == "~" or path.startswith("~/"):
        path = home + path[1:]
    return "/" + os.path.normpath(os.path.join(working_dir, path)).lstrip("/")


class Driver(ABC):
    """Starts, signals and clears one try of a task."""

    def __init__(self, task: Task, definition: Json) -> None:
        self.task = task
        self.definition = definition
        self.program: Json = definition["program"]
        self.share: Json = definition["share"]
        self.ports = ports.as_listened_on(self.program["ports"])
        self.folder = ""  # its repo, or else its working directory, once it has started

    @abstractmethod
    def start(self, wait_for_step: WaitForStep) -> Child:
        """Starts the job, and returns the process whose output is the job's and which ends with it."""

    @abstractmethod
    def terminate(self, child: Child) -> None:
        """Sends SIGTERM to all of the job's processes."""

    @abstractmethod
    def is_running(self, child: Child) -> bool: ...

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def result(self, status: int) -> tuple[int, str]:
        """Returns the exit code, and any words to add to it."""

    @abstractmethod
    def clear(self) -> None:
        """Leaves nothing of the job running. It needs no earlier `start` in this process."""

    @abstractmethod
    def exec_argv(self, command: list[str]) -> list[str]:
        """Returns the argv that runs a command, or else a shell, inside the running job."""

    @abstractmethod
    def outputs(self, paths: list[str]) -> Iterator[Frame]:
        """Yields the files at these paths from the job's working directory, as outputs.py's frames."""

    def reattach(self) -> Child | None:
        """Returns a new process to watch, if the job has outlived the last one."""
        return None

    def binds(self) -> Iterator[Bind]:
        """Yields the job's binds with their paths on the host, and prepares those paths."""
        for bind in self.program["binds"]:
            if bind["volume"]:
                source = self.volume_path(bind["volume"])
            else:
                source = os.path.expanduser(bind["host_path"])
            if not os.path.exists(source):
                if bind["optional"]:
                    continue
                if bind["read_only"] or bind["volume"]:  # a new one would never have anything to read
                    raise JobError(f"{source} does not exist on the host: create it, or set `optional: true`")
                from . import host_directories

                host_directories.make(source)
                if os.path.exists(source):  # or else it is only closed to this user, and may be old
                    logs.append(self.task.log, os.fsencode(f"gpufleet: made {source} on the host\n"))
            yield Bind(source, bind["path"], bind["read_only"])

    def volume_path(self, name: str) -> str:
        path = volumes.restore(self.task.folder, self.definition["owner"], name)
        if path is None:
            raise JobError(f"volume {name} is not mounted on this host")
        return path

    def check_cuda_driver(self) -> None:
        """Logs a warning, or raises JobError, if the job's image is known to need a newer driver."""
        from . import cuda_driver

        if self.program.get("has_cuda_13") and (warning := cuda_driver.check(self.definition["gpus"])):
            logs.append(self.task.log, f"gpufleet: {warning}\n".encode())

    def variables(self, own: dict[str, str], working_dir: str, home: str, hostfile: str) -> dict[str, str]:
        """Returns the job's environment: `own`, then the paths, then its `env`, the later winning.

        The variables that choose GPUs come last, and have its own values counted within its GPUs.
        """
        repos = [
            resolve(upload["path"], home, working_dir) for upload in self.program["uploads"] if upload["repo"]
        ]
        self.folder = repos[0] if repos else working_dir
        paths = {
            "DSTACK_MPI_HOSTFILE": hostfile,
            "DSTACK_WORKING_DIR": working_dir,
            "DSTACK_REPO_DIR": self.folder,
        }
        for name, value in self.program["env"].items():
            if not name or "=" in name or "\0" in name + value:
                raise JobError(f"env {name!r} cannot be set: it has `=` in its name, or a NUL character")
        return {**own, **paths, **self.program["env"], **devices.visibility(self.with_devices)}

    @cached_property
    def with_devices(self) -> Json:
        """The definition, with its GPUs as the host has them for this try."""
        return devices.as_of_now(self.task.folder, self.definition)

    def out_of_memory(self) -> str:
        return f": out of memory (its share is {self.share['memory_mib']} MiB)"
