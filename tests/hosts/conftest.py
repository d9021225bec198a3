import os
import subprocess
import tempfile

import pytest

from tests.rigs.processes import wait_until
from tests.rigs.sshd import SshHost


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The deployer's home, with an empty .ssh."""
    home = tmp_path / "deployer"
    (home / ".ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.fixture
def host(tmp_path, home):
    with SshHost(tmp_path / "host") as host:
        yield host


@pytest.fixture
def gate(tmp_path, home):
    with SshHost(tmp_path / "gate") as gate:
        yield gate


@pytest.fixture
def agent(monkeypatch):
    """A real SSH agent. Call it with a key file to add that key."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/agent"
        with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                wait_until(lambda: os.path.exists(socket), "the agent")
                monkeypatch.setenv("SSH_AUTH_SOCK", socket)
                yield lambda *keys: subprocess.run(["ssh-add", "-q", *keys], check=True)
            finally:
                process.kill()
