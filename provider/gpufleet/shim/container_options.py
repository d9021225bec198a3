"""The options with which a task's container is created: its share, mounts, variables and command."""

from __future__ import annotations

import json
import os

from . import devices
from .driver import Bind, script
from .folder import Json
from .runtime import Runtime

BEST_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash || exec sh"]
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # for an image that sets none
_SHM = "/dev/shm"
# As process 1 a shell ignores SIGTERM. With the trap it waits for the running command, and starts no more.
_TRAP = "trap 'exit 143' TERM; "


def share(runtime: Runtime, definition: Json) -> list[str]:
    """Returns the options that hold a container to its share. `definition` is from `devices.as_of_now`."""
    usable, cpus, mib = runtime.limits(), definition["share"]["cpus"], definition["share"]["memory_mib"]
    options = devices.container_options(definition["gpus"], runtime.name)
    # A rootless container may not raise the limit, and would fail to start.
    if devices.need_locked_memory(definition["gpus"]) and not runtime.is_rootless():
        options.append("--ulimit=memlock=-1:-1")
    if cpus and "cpuset" in usable:
        options.append("--cpuset-cpus=" + ",".join(map(str, cpus)))
    elif cpus:
        os.sched_setaffinity(0, cpus)  # a rootless container descends from us
    if mib and "memory" in usable:
        options += [f"--memory={mib}m", f"--memory-swap={mib}m"]
    if runtime.name == "podman" and "memory" in usable:
        options.append("--pids-limit=-1")  # its default of 2048 threads is too few for a large host
    return options


def mounts(binds: list[Bind]) -> list[str]:
    return [
        "--mount=" + _csv("type=bind", f"source={source}", f"target={target}", *["readonly"] * read_only)
        for source, target, read_only in binds
    ]


def _csv(*fields: str) -> str:
    return ",".join(
        '"' + field.replace('"', '""') + '"' if set(field) & set(',"\n') else field for field in fields
    )


def shared_memory(definition: Json, binds: list[Bind]) -> list[str]:
    """Returns the options for /dev/shm. The runtimes' own is noexec, where compiled code can't run."""
    if any(gpu["vendor"] == "intel" for gpu in definition["gpus"]):  # its libraries count on the host's
        return ["--ipc=host"]
    if any(bind.target == _SHM for bind in binds):
        return []
    # Any default of ours could be less than the host's administrator chose. The memory limit covers it.
    mib = definition["program"]["shm_size_mib"]
    return [f"--tmpfs={_SHM}:exec,mode=1777" + (f",size={mib}m" if mib else "")]


def privileges(program: Json) -> list[str]:
    user = [f"--user={program['user']}"] if program["user"] else []
    return user + (["--privileged"] if program["privileged"] else [])


def python_variables(program: Json) -> dict[str, str]:
    virtualenv = program.get("virtualenv")
    return {"PYTHONUNBUFFERED": "1", **({"VIRTUAL_ENV": virtualenv} if virtualenv else {})}


def search_path(program: Json, given: str | None) -> str:
    """Returns a job's PATH, given the one in its `env` or else its image."""
    path = given or _USUAL_PATH
    return f"{program['virtualenv']}/bin:{path}" if program.get("virtualenv") else path


def shell(program: Json) -> str | None:
    """Returns the shell for the commands, or None where the image's or the job's entrypoint runs."""
    uses_shell = program["commands"] and not program["entrypoint"]
    return program["shell"] or "/bin/sh" if uses_shell else None


def command(runtime: Runtime, program: Json, image: str) -> list[str]:
    """Returns the last arguments: the entrypoint, the image, and what the entrypoint gets."""
    if own_shell := shell(program):
        return [f"--entrypoint={own_shell}", image, "-c", _TRAP + script(program["commands"])]
    if program["entrypoint"]:
        first, *rest = program["entrypoint"]
        entrypoint = json.dumps([first]) if runtime.name == "podman" else first
        return [f"--entrypoint={entrypoint}", image, *rest, *program["commands"]]
    return [image]
