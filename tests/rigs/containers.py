"""Podman with a store of its own and one small image. It needs root."""

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

IMAGE = "localhost/busybox:test"

_CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]

[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
runtime = "runc"
tmp_dir = "{folder}/tmp"

[network]
network_config_dir = "{folder}/networks"
"""
_STORAGE_CONF = """\
[storage]
driver = "vfs"
graphroot = "{folder}/graph"
runroot = "{folder}/run"
"""
# Pulls of any name but a local one are refused before a connection is made.
_REGISTRIES_CONF = """\
[[registry]]
location = "docker.io"
blocked = true

[[registry]]
location = "127.0.0.1"
insecure = true
"""


def image_layer():
    """Returns a root file system with busybox and the users root and `worker`, as a tar."""
    busybox = shutil.which("busybox")
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:

        def add(name, content=b"", **fields):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            for field, value in fields.items():
                setattr(entry, field, value)
            tar.addfile(entry, io.BytesIO(content))

        for folder in ("bin", "etc", "root", "home", "home/worker", "tmp"):
            owner = 1234 if folder == "home/worker" else 0
            add(folder, type=tarfile.DIRTYPE, mode=0o1777 if folder == "tmp" else 0o755, uid=owner, gid=owner)
        add("bin/busybox", Path(busybox).read_bytes(), mode=0o755)
        for applet in set(applets) - {"busybox"}:
            add(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        add("etc/passwd", b"root:x:0:0::/root:/bin/sh\nworker:x:1234:1234::/home/worker:/bin/sh\n")
        add("etc/group", b"root:x:0:\nworker:x:1234:\n")
    return layer.getvalue()


class Podman:
    """A Podman store. A host whose environment includes `env` can run `image` from it."""

    image = IMAGE

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="podman-", dir="/tmp"))  # Podman refuses a long runroot
        # In memory, since Podman syncs its database at every step.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=700", "none", self.folder], check=True)
        self.env = {}
        for variable, name, text in (
            ("CONTAINERS_CONF", "containers.conf", _CONTAINERS_CONF),
            ("CONTAINERS_STORAGE_CONF", "storage.conf", _STORAGE_CONF),
            ("CONTAINERS_REGISTRIES_CONF", "registries.conf", _REGISTRIES_CONF),
        ):
            (self.folder / name).write_text(text.format(folder=self.folder))
            self.env[variable] = str(self.folder / name)
        self.run("import", "--change=ENV=PATH=/bin", "-", IMAGE, stdin=image_layer())
        return self

    def run(self, *arguments, stdin=b""):
        done = subprocess.run(
            ["podman", *arguments], input=stdin, env={**os.environ, **self.env}, capture_output=True
        )
        if done.returncode:
            raise RuntimeError(f"podman {arguments[0]} failed: {done.stderr.decode()}")
        return done.stdout.decode()

    def containers(self):
        return self.run("ps", "--all", "--quiet").split()

    def __exit__(self, *exception):
        try:
            self.run("rm", "--all", "--force", "--time=0")
        finally:
            subprocess.run(["umount", "--lazy", self.folder], check=True)
            self.folder.rmdir()
