"""Starts processes that end with this one, however it ends, together with all that they have started."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# Nothing is ever written to this pipe, so a read of it ends exactly when this process does.
_LIFELINE, _HELD_END = os.pipe()

# The subshell stays in the command's process group, and ends that group once its read has ended.
_SCRIPT = """
(trap '' TERM; read _ <"/dev/fd/$1"; kill -TERM 0; rm -rf "$2"; sleep 1; kill -KILL 0) >/dev/null 2>&1 &
shift 2
exec "$@"
"""


def start(argv: Sequence[str], folder: Path, **streams: Any) -> subprocess.Popen[bytes]:
    """Starts a command with no terminal to prompt on. If this process dies first, `folder` is deleted too."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "sh", str(_LIFELINE), str(folder), *argv],
        env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
        pass_fds=[_LIFELINE],
        start_new_session=True,
        **streams,
    )


def interrupt(process: subprocess.Popen[bytes]) -> None:
    """Asks the command, and all that it started, to end. It must not have been given to `end`."""
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGTERM)


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends the command and all that it started. Call it once for each, also if it has ended by itself."""
    interrupt(process)
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)  # the subshell has kept the group's id from being reused
    process.wait()
