"""A dstack server and its CLI, pointed at the AWS emulator."""

import os
import subprocess
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

import yaml

from benchmarks import stacks
from benchmarks.install_peers import DSTACK
from benchmarks.peers.emulator import PeersRig
from tests.rigs.processes import end, families, wait_until
from tests.rigs.sshd import free_port

# dstack wants OpenSSH's version, and would then try to reach the emulator's machines.
_SSH = '#!/bin/sh\n[ "$1" = -V ] && echo OpenSSH_9.2p1 >&2 && exit\nexit 255\n'
_LONGEST_LAUNCH = 600


class Dstack:
    def __init__(self, rig: PeersRig, home: Path, catalog_url: str) -> None:
        self.rig, self.home = rig, home
        self._env = {
            **rig.env(),
            "HOME": str(home),
            "COLUMNS": "200",  # or its log wraps the line that says that it runs
            "PATH": f"{home}:{DSTACK / 'bin'}:{os.defpath}",
            "GPUHUNT_CATALOG_URL": catalog_url,
        }
        self._log = home / "server.log"

    def start_server(self) -> "subprocess.Popen[bytes]":
        (self.home / "ssh").write_text(_SSH)
        (self.home / "ssh").chmod(0o755)
        image = {"name": self.rig.images[-1].name, "owner": "self", "user": "ubuntu"}
        backend = {
            "type": "aws",
            "creds": {"type": "default"},
            "regions": list(self.rig.regions),
            "os_images": {"cpu": image, "nvidia": image},
        }
        self._write(".dstack/server/config.yml", {"projects": [{"name": "main", "backends": [backend]}]})
        command = ["dstack", "server", "--yes", "--port", str(free_port())]
        with self._log.open("w") as log:
            return subprocess.Popen(command, cwd=self.home, env=self._env, stdout=log, stderr=log)

    def await_server(self, server: "subprocess.Popen[bytes]") -> None:
        wait_until(
            lambda: server.poll() is not None or "is running at" in self._log.read_text(), "dstack", 300
        )
        assert server.poll() is None, self._log.read_text()
        wait_until(lambda: self._cli("fleet").returncode == 0, "dstack to answer")
        self.offer()  # a server that has run for a while has its catalog and quotas in memory

    def offer(self) -> None:
        done = self._cli("offer")
        assert done.returncode == 0 and "aws" in done.stdout, done.stdout + self._log.read_text()

    def launch(self, nodes: int, **keys: Any) -> stacks.Launched:
        fleet = {"type": "fleet", "name": "bench", "nodes": nodes, "resources": {"gpu": "L4"}, **keys}
        file = self._write("fleet.dstack.yml", fleet)

        def apply() -> None:
            done = self._cli("apply", "--file", file.name, "--yes", "--detach")
            assert done.returncode == 0, done.stdout + done.stderr
            wait_until(lambda: len(self.rig.machine_by_id) >= nodes, "dstack to launch", _LONGEST_LAUNCH)

        return stacks.watch_launch(self.rig, nodes, apply)

    def _write(self, name: str, content: object) -> Path:
        file = self.home / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(yaml.safe_dump(content))
        return file

    def _cli(self, *args: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(["dstack", *args], cwd=self.home, env=self._env, capture_output=True, text=True)


@contextmanager
def running(catalog: Path) -> Iterator[Dstack]:
    """Yields a new server on a new emulator, started and warm."""
    with PeersRig() as rig, stacks.scratch() as home, _published(catalog) as url:
        dstack = Dstack(rig, home, url)
        server = dstack.start_server()
        try:
            dstack.await_server(server)
            yield dstack
        finally:
            end(families(lambda process: process.pid == server.pid))
            server.wait()


@contextmanager
def _published(catalog: Path) -> Iterator[str]:
    """Serves the catalog as a download, which dstack keeps. It would read a folder again for each query."""
    with stacks.scratch() as site:
        (site / "aws/1").mkdir(parents=True)
        (site / "aws/version").write_text("1")
        with zipfile.ZipFile(site / "aws/1/catalog.zip", "w") as archive:
            archive.write(catalog / "aws.csv", "aws.csv")
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=str(site))) as server:
            Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass
