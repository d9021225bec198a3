"""Logins to one machine, as several users. It needs root.

The machine has a /var/tmp of its own, so that a drain closes nothing else, and no systemd.
"""

import os
import pwd
import shlex
import shutil
import tempfile
from pathlib import Path

from tests.rigs.host_python import host_python
from tests.shim.hosts import LocalHost

NOBODY = pwd.getpwnam("nobody").pw_uid


class Machine:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="machine-", dir="/tmp"))  # others can't enter pytest's
        self.folder.chmod(0o755)
        self.var_tmp = self.folder / "var-tmp"
        self.var_tmp.mkdir()
        self.var_tmp.chmod(0o1777)
        self._logins = []

    def login(self, *steps, uid=0, env=None):
        """Returns a host with no shim. Root runs the shell commands `steps` before each of its calls."""
        host = LocalHost(self.folder / str(len(self._logins)), env)
        self._logins.append(host)
        os.chown(host.home, uid, uid)
        host.add_tool("sudo", "exit 1")
        steps = (
            f"mount --bind {self.var_tmp} /var/tmp",
            "{ [ ! -d /run/systemd ] || mount -t tmpfs none /run/systemd; }",
            *steps,
            f'exec setpriv --reuid={uid} --regid={uid} --clear-groups {host_python()} "$@"',
        )
        (host.bin / "python3").unlink()
        host.add_tool("python3", f'exec unshare --mount sh -c {shlex.quote(" && ".join(steps))} sh "$@"')
        return host

    def close(self):
        for host in self._logins:
            host.close()
        shutil.rmtree(self.folder)
