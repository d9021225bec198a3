"""Runs a task that has an image, in a Docker or Podman container."""

from __future__ import annotations

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from . import commands, container_files, container_options, container_outputs, ports, processes
from .container_images import ImageSource
from .driver import Driver, spawn
from .errors import JobError
from .folder import Json, replace, save
from .runtime import SECONDS, Runtime

if TYPE_CHECKING:
    from .driver import Child, WaitForStep
    from .frames import Frame
    from .tasks import Task

RESTART_SECONDS = 180


def _has_started(state: Json) -> bool:
    return not state.get("StartedAt", "0001").startswith("0001")


class ContainerDriver(Driver):
    def __init__(self, task: Task, definition: Json) -> None:
        super().__init__(task, ports.as_seen_in_container(definition))

    @property
    def _name(self) -> str:
        return self.task.unique_name

    @property
    def _runtime(self) -> Runtime:
        return Runtime(*self.task.status()["runtime"])

    def start(self, wait_for_step: WaitForStep) -> Child:
        self.task.update(runtime=Runtime.find())
        if self.task.status()["starts"] > 1:
            self.clear()  # the runtime may have been down when the last attempt ended
        runtime, program = self._runtime, self.program
        self.check_cuda_driver()
        binds = list(self.binds())
        image = ImageSource(self.task, self.definition, runtime, wait_for_step).get()
        places = container_files.find_places(runtime, self._name, image, program, binds)
        options, self.ports = ports.container_network(self.definition)
        options += [f"--workdir={places.working_dir}", *container_options.share(runtime, self.with_devices)]
        options += [*container_options.mounts(places.binds), *container_options.privileges(program)]
        options += container_options.shared_memory(self.definition, places.binds)
        options += container_options.command(runtime, program, image["Id"])
        self._create(options, self._variables(image.get("Config") or {}, places))
        container_files.copy_in(runtime, self.task, self.definition, places)
        return self._start()

    def _variables(self, config: Json, places: container_files.Places) -> dict[str, str]:
        of_image = dict(entry.partition("=")[::2] for entry in config.get("Env") or [])
        own = container_options.python_variables(self.program)
        if self.program["user"] and places.user.name and of_image.get("HOME") == "/root":
            own["HOME"] = places.user.home  # where its files are, and where it may write
        variables = self.variables(own, places.working_dir, places.user.home, container_files.HOSTFILE)
        path = container_options.search_path(self.program, variables.get("PATH") or of_image.get("PATH"))
        if self.definition.get("peers"):
            from .peer_client import container_path

            path = container_path(path)
        return {**variables, "PATH": path}

    def _create(self, arguments: list[str], variables: dict[str, str]) -> None:
        # A file of variables cannot hold line breaks. Those values go through the client's own environment.
        awkward = {
            name: value for name, value in variables.items() if len(value) > 8000 or set(value) & set("\r\n")
        }
        lines = "".join(f"{name}={value}\n" for name, value in variables.items() if name not in awkward)
        with tempfile.TemporaryDirectory(dir=self.task.path) as private:
            replace(Path(private, "env"), lines.encode())
            argv = [commands.find(self._runtime.name), "create", f"--name={self._name}", "--log-driver=none"]
            argv += ["--env-file=env", *(f"--env={name}" for name in awkward)]
            save(Path(private, "plan"), {"argv": [*argv, *arguments], "env": awkward})
            enter = self.task.folder.command("enter", f"{private}/plan")
            created = commands.run(
                commands.as_root(enter) if self._runtime.sudo else enter, SECONDS, cwd=private
            )
        if not created.ok:
            raise JobError(f"cannot create its container: {created.error_text}")

    def _state(self) -> Json:
        return (self._runtime.inspect("container", self._name) or {}).get("State") or {}

    def _is_up(self) -> bool:
        """Returns whether the container runs.

        It waits for a daemon that is restarting, which shows no container though they may all be running.
        """
        state = self._state()
        if not state:
            processes.wait_until(
                lambda: self._runtime.run("version", timeout=60).ok or processes.host_is_going_down(),
                RESTART_SECONDS,
            )
        return bool((state or self._state()).get("Running"))

    def _start(self) -> Child:
        child = spawn(self._runtime.argv("start", "--attach", self._name))

        def has_started() -> bool:
            return _has_started(self._state())

        processes.wait_until(lambda: child.poll() is not None or has_started(), SECONDS)
        if child.poll() and not has_started():
            assert child.stdout
            raise JobError(f"cannot start its container: {child.stdout.read().decode(errors='replace')}")
        return child

    def reattach(self) -> Child | None:
        """Attaches again if the container still runs.

        The client ends when Docker's daemon restarts, while the container may live on.
        """
        if not self._is_up():
            return None
        time.sleep(1)
        return spawn(self._runtime.argv("attach", "--no-stdin", "--sig-proxy=false", self._name))

    def terminate(self, child: Child) -> None:
        if child.poll() is None:
            self._runtime.run("kill", "--signal=TERM", self._name, timeout=30)
            shell = container_options.shell(self.program)
            if shell:
                self._runtime.run("exec", "--user=0", self._name, shell, "-c", "kill -TERM -1", timeout=30)

    def is_running(self, child: Child) -> bool:
        return child.poll() is None

    def kill(self) -> None:
        self._runtime.run("kill", self._name)

    def result(self, status: int) -> tuple[int, str]:
        state = self._state()
        return state.get("ExitCode", status or 1), self.out_of_memory() if state.get("OOMKilled") else ""

    def clear(self) -> None:
        if self.task.status().get("runtime"):
            with suppress(OSError):  # a full disk must not keep the container
                self._save_outputs()

            def is_gone() -> bool:
                return self._runtime.remove(self._name).ok or not self._is_up()

            processes.wait_until(is_gone, None)

    def exec_argv(self, command: list[str]) -> list[str]:
        terminal = ["--tty"] if os.isatty(0) else []
        inside = command or container_options.BEST_SHELL
        return self._runtime.argv("exec", "--interactive", *terminal, self._name, *inside)

    def _working_dir(self) -> str | None:
        """Returns the container's working directory, or None if there is none that has run."""
        container = self._runtime.inspect("container", self._name)
        if container is None or not _has_started(container.get("State") or {}):
            return None
        return str(container["Config"].get("WorkingDir") or "/")

    def _save_outputs(self) -> None:
        paths = (self.task.definition() or self.definition)["program"].get("outputs")
        working_dir = paths and self._working_dir()
        if working_dir:
            self.kill()  # one whose supervisor has died may still run
            container_outputs.keep(self._runtime, self.task, working_dir, paths)

    def outputs(self, paths: list[str]) -> Iterator[Frame]:
        if not self.task.status().get("runtime"):
            raise JobError("it never ran")
        working_dir = self._working_dir() if self.task.is_active() else None
        yield from container_outputs.read(self._runtime, self.task, working_dir, paths)
