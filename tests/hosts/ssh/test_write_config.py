"""The written configuration, as the real ssh and rsync read it."""

import stat
import subprocess

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.hosts.ssh.keys import public_key
from gpufleet.hosts.ssh.write_config import write_ssh_config
from gpufleet.model.access import Hop, Route


@pytest.fixture
def config(tmp_path):
    return tmp_path / "config"


def ssh(config, *arguments):
    return subprocess.run(["ssh", "-F", config, *arguments], input="", capture_output=True, text=True)


def pinned(host, **overrides):
    return host.hop(pinned_key=host.host_key, **overrides)


@pytest.mark.slow
def test_ssh_and_rsync_pass_the_jump_host_with_its_own_key(tmp_path, config, host, gate):
    folder = tmp_path / 'my "keys" 100%d'
    hosts = {"lab-0": Route(pinned(host), pinned(gate)), "here-0": Route()}
    config.write_text(write_ssh_config(folder, hosts, host.keyring | gate.keyring))
    write_ssh_config(folder, {"gate": Route(pinned(gate))}, gate.keyring)
    done = ssh(config, "lab-0", "pwd")
    assert (done.stdout, done.stderr) == (f"{host.home}\n", "")
    subprocess.run(["rsync", "-e", f"ssh -F {config}", config, "lab-0:copy"], check=True)
    assert (host.home / "copy").read_text() == config.read_text()
    assert gate.logins() == 2
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}


@pytest.mark.slow
@pytest.mark.parametrize("doubtful", ["changed host", "changed jump", "never seen"])
def test_ssh_refuses_a_key_that_was_not_verified(tmp_path, config, host, gate, doubtful):
    route = Route(host.hop() if doubtful == "never seen" else pinned(host), pinned(gate))
    config.write_text(write_ssh_config(tmp_path / "keys", {"lab-0": route}, host.keyring | gate.keyring))
    if doubtful != "never seen":
        (host if doubtful == "changed host" else gate).change_host_key()
    assert "Host key verification failed" in ssh(config, "lab-0", "true").stderr
    assert host.logins() == 0


@pytest.mark.slow
def test_a_key_in_the_agent_stays_there(tmp_path, config, host, agent):
    agent(host.key_file)
    hosts = {"named": Route(pinned(host, key="k")), "any": Route(pinned(host, key=None))}
    config.write_text(
        write_ssh_config(tmp_path / "keys", hosts, {"k": public_key(host.key_file.read_text())})
    )
    assert [ssh(config, alias, "true").returncode for alias in hosts] == [0, 0]


@pytest.mark.parametrize("text", ["a\n  Port 1", 'a" Port "1', "$(echo)", "-V", "*", "a;b", "a\n"])
@pytest.mark.parametrize("field", ["alias", "hostname", "user"])
def test_text_cannot_become_an_option(tmp_path, home, field, text):
    given = {"alias": "lab-0", "hostname": "gpu1", "user": "me", field: text}
    with pytest.raises(GpufleetError, match="cannot hold safely"):
        write_ssh_config(tmp_path / "keys", {given.pop("alias"): Route(Hop(**given))}, {})


def test_a_domain_user_arrives_whole(tmp_path, home, config):
    config.write_text(write_ssh_config(tmp_path / "keys", {"a": Route(Hop("fd00::1", "LAB\\a b"))}, {}))
    assert {"user LAB\\a b", "hostname fd00::1"} <= set(ssh(config, "-G", "a").stdout.splitlines())
