"""Serves one SSH connection inside a running task, on stdin and stdout."""

from __future__ import annotations

import os
import pwd
import shlex
import sys
from contextlib import suppress

from . import commands, connections, container_ssh, openssh, pod, processes
from .errors import JobError, Refusal
from .folder import CONTAINER_LOGIN, Folder, Json, digest, load, locked, replace
from .reading import require_running
from .supervisor import driver_of
from .tasks import Task

_START_SECONDS = 10
_SESSION_VARIABLES = ("SSH_ORIGINAL_COMMAND", "SSH_CONNECTION", "SSH_CLIENT", "SSH_TTY", "SSH_AUTH_SOCK")


def serve(folder: Folder, owner: str, task_id: str, public_key: str) -> None:
    """Becomes the server, or else tells the client's user why not."""
    try:
        processes.become(_server(folder, owner, task_id, public_key))
    except (JobError, Refusal, OSError) as error:
        sys.exit(f"gpufleet: {error}")


def _server(folder: Folder, owner: str, task_id: str, public_key: str) -> list[str]:
    task = Task.named(folder, owner, task_id)
    # A job may be reached a moment before its start is recorded. A longer wait comes with a reason.
    processes.wait_until(lambda: not _is_about_to_run(task), _START_SECONDS)
    require_running(folder, owner, task_id)
    definition = task.definition() or {}
    commands.adopt_environment(definition["environment"])
    os.chdir("/")  # on this machine we start in the client's folder, and Docker fails in one that is closed
    connections.add(task)
    if definition["program"]["image"] and not pod.is_this_host():
        container_ssh.install(task)
        return container_ssh.server_argv(task, public_key)
    return _server_on_host(task, definition, public_key)


def _is_about_to_run(task: Task) -> bool:
    report = task.report()
    return bool(report and report["state"] == "starting" and not report["reason"])


def _server_on_host(task: Task, definition: Json, public_key: str) -> list[str]:
    """Returns the argv of a server that runs as we do. Each of its sessions then enters the job."""
    server, files = openssh.server(), openssh.folder_of(task)
    keys = files / f"keys-{digest(public_key)}"
    with locked(files):
        host_key = openssh.host_key(task)
        if not keys.exists():
            replace(keys, f"{public_key}\n".encode())
    for path in openssh.empty_folders() if commands.is_root() else ():
        with suppress(OSError):  # sshd says so if it needs this one
            os.mkdir(path, 0o755)
    session = task.folder.command("session", task.path.name, program=task.folder.sshd_program)
    sftp = openssh.helper("sftp-server")
    arguments = openssh.arguments(
        str(host_key),
        str(keys),
        AllowUsers=CONTAINER_LOGIN if definition["program"]["image"] else _own_name(),
        ForceCommand=f"exec {shlex.join(session)}",
        Subsystem=sftp and f"sftp {sftp}",
        SetEnv="SHLVL=1",  # or else bash would read our ~/.bashrc on the way to the job
        UsePAM="yes" if _is_locked_root() else None,
        # They would be opened as us, and not as the job's user.
        AllowStreamLocalForwarding="no" if definition["program"]["user"] else None,
    )
    return [server, *arguments]


def _own_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise JobError(f"SSH into a process job needs an account, and user {os.getuid()} has none") from None


def _is_locked_root() -> bool:
    """Returns whether we are root with a locked password, whom sshd admits only through PAM."""
    with suppress(OSError), open("/etc/shadow") as accounts:
        return commands.is_root() and any(line.startswith("root:!") for line in accounts)
    return False


def enter_session(task: Task) -> None:
    """Becomes a session's shell or command, inside a process job."""
    definition = task.definition() or {}
    passed = {name: os.environ[name] for name in _SESSION_VARIABLES if name in os.environ}
    commands.adopt_environment({**definition["environment"], "TERM": os.environ.get("TERM", "dumb")})
    plan = load(task.launch_file)
    if plan["user"]["uid"] != os.getuid() and "SSH_AUTH_SOCK" in passed:
        agent = passed["SSH_AUTH_SOCK"]
        os.chmod(os.path.dirname(agent), 0o711)
        commands.run(commands.as_root(["chown", "-h", str(plan["user"]["uid"]), agent]))
    inside = ["/usr/bin/env", *map("=".join, passed.items()), "/bin/sh", "-c", openssh.SESSION]
    processes.become(driver_of(task, definition).exec_argv(inside))
