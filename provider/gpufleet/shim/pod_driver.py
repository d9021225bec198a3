"""Runs a task on a pod, as a process that finds things where it would in a container of its own."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from . import container_files, container_options, devices, logs, pod, pod_changes, processes
from .driver import resolve, spawn
from .errors import JobError
from .folder import Json, load, replace, save
from .pod_changes import Changes
from .process_driver import GUEST_FOLDER, ProcessDriver, account

if TYPE_CHECKING:
    from .driver import Child, WaitForStep
    from .frames import Frame


def obstacle(definition: Json) -> str:
    """Returns what the task needs that a pod can't give, or else nothing."""
    program = definition["program"]
    if not (program["commands"] or program["entrypoint"]):
        return "its image's own command: give it `commands` or `entrypoint`"
    if program["privileged"]:
        return "`privileged`"
    if definition.get("peers"):
        return "several nodes"
    for bind in program["binds"]:
        if bind["volume"] and bind["read_only"]:
            return f"volume {bind['volume']} read-only"
        if not bind["volume"] and not bind["optional"]:
            return f"the host's folder {bind['host_path']}"
    return ""


class PodDriver(ProcessDriver):
    """The cloud holds the pod to its CPUs and memory, and it runs one task at a time."""

    def start(self, wait_for_step: WaitForStep) -> Child:
        if need := obstacle(self.definition):
            raise JobError(f"its node is a container, which can't run a job that needs {need}")
        self.check_cuda_driver()
        self.task.launch_file.unlink(missing_ok=True)
        Changes(self.task).undo()
        pod_changes.delete(str(self._kept))
        save(self.task.launch_file, self._plan())
        child = spawn(self._enter())
        self._await_ready(child)
        return child

    @cached_property
    def with_devices(self) -> Json:
        """The job sees all of the pod's GPUs, as a process does its host's."""
        as_process = {**self.definition, "program": {**self.program, "image": None}}
        return devices.as_of_now(self.task.folder, as_process)

    @property
    def _kept(self) -> Path:
        """The folder whose `work` stands for the working directory once the job has ended."""
        return self.task.path / "outputs"

    def _plan(self) -> Json:
        image, program, user = pod.image(), self.program, self._user()
        usual = image["working_dir"] if program["image"] else f"{GUEST_FOLDER}/work"
        working_dir = resolve(program["working_dir"] or ".", user["home"], usual)
        self._place_files(user, working_dir)
        own = {**image["env"], **container_options.python_variables(program), "PWD": working_dir}
        if own.get("HOME", "/root") == "/root":
            own["HOME"] = user["home"]
        variables = self.variables(own, working_dir, user["home"], container_files.HOSTFILE)
        variables["PATH"] = container_options.search_path(program, variables.get("PATH"))
        return {
            "argv": self._argv(),
            "env": {**variables, processes.MARKER: self.task.unique_name},
            "working_dir": working_dir,
            "cpus": [],
            "binds": [],
            "user": user,
            "give": None,
            "sudo": False,
        }

    def _user(self) -> Json:
        user = account(self.program["user"])
        is_unknown_id = user["name"].isdigit() and ":" not in self.program["user"]
        return {**user, "gid": 0, "groups": [0]} if is_unknown_id else user  # as a container runtime has it

    def _place_files(self, user: Json, working_dir: str) -> None:
        """Gives the job its volumes, folders and files."""
        program, home = self.program, user["home"]
        volumes = [
            (resolve(bind["path"], home, working_dir), self.volume_path(bind["volume"]))
            for bind in program["binds"]
            if bind["volume"]
        ]
        changes = Changes(self.task)
        for path, source in sorted(volumes):
            changes.link(path, source, user)
        has_home = home != container_files.NO_HOME
        for folder in (home if has_home else "/", working_dir, program.get("virtualenv") or "/"):
            changes.make_folder(folder, user)
        destinations = {
            number: path
            for number, upload in enumerate(program["uploads"])
            for path in [resolve(upload["path"], home, working_dir)]
            if not (upload["skip_if_exists"] and os.path.isdir(path) and os.listdir(path))
        }
        changes.unpack(destinations, user)
        for path in program.get("outputs", ()):
            changes.expect(resolve(f"./{path}", home, working_dir))
        replace(Path(container_files.HOSTFILE), self.definition["hostfile"].encode(), 0o644)

    def _shell(self) -> str:
        return (self.program["shell"] or "/bin/sh") if self.program["image"] else super()._shell()

    def exec_argv(self, command: list[str]) -> list[str]:
        return self._enter(*(command or container_options.BEST_SHELL))

    def clear(self) -> None:
        self.kill()
        changes, plan = Changes(self.task), load(self.task.launch_file)
        try:
            try:
                if plan and (changes.exist() or not self._kept.exists()):
                    self._keep_outputs(plan["working_dir"], changes)
            finally:  # later, the same paths may be the next job's
                changes.undo()
        except OSError as error:
            logs.note(self.task.folder.log, f"{self.task.path.name}: its files were not all removed: {error}")

    def _keep_outputs(self, working_dir: str, changes: Changes) -> None:
        """Copies the outputs out of the next job's way. It may be cut short, and called again."""
        self._kept.mkdir(exist_ok=True)
        paths = (self.task.definition() or self.definition)["program"].get("outputs", ())
        for kept, path in sorted((os.path.normpath(self._kept / "work" / path), path) for path in paths):
            real = os.path.realpath(os.path.join(working_dir, path))
            # One that came with its parent may lie behind a link to the volume, where nothing may be written.
            if os.path.lexists(kept) or not os.path.exists(real):
                continue
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            will_go = changes.will_delete(real)
            try:
                pod_changes.copy(real, kept, as_hard_links=will_go)
            except OSError:  # a volume may hold more than the pod's disk
                (pod_changes.move if will_go else os.symlink)(real, kept)

    def outputs(self, paths: list[str]) -> Iterator[Frame]:
        from . import outputs

        plan = load(self.task.launch_file)
        if plan is None:
            raise JobError("it never ran")
        folder = str(self._kept / "work") if self._kept.exists() else plan["working_dir"]
        return outputs.of_folder(folder, paths)
