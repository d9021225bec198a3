"""A user's machine, from which plain ssh and we log in to the same hosts."""

import subprocess
from contextlib import contextmanager

from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.ssh import dialing
from gpufleet.hosts.ssh.logins import Logins
from gpufleet.hosts.ssh.pool import LoginPool
from gpufleet.model.access import Route
from gpufleet.model.codec import decode, encode
from gpufleet.spec.login import Login
from tests.rigs.sshd import new_key, write_tunnel


def sign(authority, key, *flags):
    subprocess.run(["ssh-keygen", "-q", "-s", authority, "-I", "test", *flags, f"{key}.pub"], check=True)


class Laptop:
    """A user's machine, on which ssh finds this home and this system's configuration by itself."""

    def __init__(self, home, servers, agent):
        self.home, self.servers, self.agent = home, servers, agent
        self.dot = home / ".ssh"
        self.system = home / "ssh_config"
        self.system.touch()
        self.tunnel = write_tunnel(home / "tunnel")
        self.known_hosts = self.dot / "known_hosts"
        self.known_hosts.write_text("".join(map(line_of, servers.hosts.values())))
        self.hops, self.declared, self.flags = [servers.host], {}, []
        self.write("")

    def write(self, text):
        (self.dot / "config").write_text(f"{text}\nHost *\n UpdateHostKeys no\n")

    def configure(self, *lines, more="", key=True):
        self.write(block("gpu", self.hops[0], *lines, key=key) + more)

    def declare(self, key_file):
        self.declared, self.flags = {"identity_file": key_file}, ["-i", key_file]

    def key(self, name, authorized_on=None):
        public = new_key(self.dot / name)
        if authorized_on:
            authorized_on.authorize(public)
        return self.dot / name

    def certified_key(self, name):
        sign(self.servers.ca, key := self.key(name), "-n", self.hops[0].user)
        return key

    def ssh(self, *flags):
        command = ["ssh", "-o", "BatchMode=yes", *self.flags, *flags, "gpu", "pwd"]
        return subprocess.run(command, input="", capture_output=True, text=True, timeout=60)

    def resolve(self):
        logins = Logins()
        return logins.route(Login("hosts[0]", "gpu", **self.declared)), logins.keyring


def line_of(host, name=None):
    return f"{name or f'[127.0.0.1]:{host.port}'} {host.host_key}\n"


def block(name, host, *lines, key=True):
    own = [f"HostName {host.address}", f"Port {host.port}", f"User {host.user}"]
    return "\n ".join([f"Host {name}", *lines, *own, *[f"IdentityFile {host.key_file}"] * key]) + "\n"


def visit(route, keyring, timeout=30):
    """Logs in anew as a later command would, from what the state holds. Returns the route and the home."""
    dialing._POOL = LoginPool(linger=0)
    with open_transport(decode(encode(route), Route), keyring, timeout) as transport:
        done = transport.run(["pwd"])
        assert (done.status, done.stderr) == (0, b"")
        return transport.route, done.stdout.decode().strip()


@contextmanager
def another_host_key(host):
    """Yields the key that the host shows for now. sshd reads it again for each connection."""
    files = {path: path.read_bytes() for path in host.folder.glob("host_key*")}
    try:
        yield new_key(host.folder / "host_key")
    finally:
        for path, content in files.items():
            path.write_bytes(content)
