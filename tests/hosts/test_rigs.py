"""What other tests rely on in the test hosts."""

import os
from pathlib import Path

import pytest

from gpufleet.hosts.connect import open_transport
from gpufleet.model.access import Route
from tests.rigs.processes import families
from tests.rigs.sshd import SshHost
from tests.rigs.systemd import SystemdHost


def shell(host, script, **login):
    with open_transport(Route(host.hop(**login)), host.keyring, 30) as transport:
        return transport.run(["sh", "-c", script]).stdout.decode().strip()


def test_a_detached_process_outlives_sshd_but_not_the_host(tmp_path):
    with SshHost(tmp_path) as host:
        pid = int(shell(host, "setsid sleep 600 >/dev/null 2>&1 & echo $!"))
        host.stop()
        assert families(lambda process: process.pid == pid)
    assert not families(lambda process: process.pid == pid)


def test_a_host_has_its_own_home_tools_and_variables(tmp_path):
    with SshHost(tmp_path, python=False, env={"NOTE": 'a "b" c'}) as host:
        host.add_tool("nvidia-smi", "echo H100")
        said = shell(host, 'pwd; nvidia-smi; echo "$NOTE"; command -v python3')
    assert said.splitlines() == [str(host.home), "H100", 'a "b" c']


@pytest.mark.root
def test_an_unprivileged_login_is_not_root(tmp_path):
    with SshHost(tmp_path, unprivileged=True) as host:
        assert shell(host, "touch mine && id -un") == "plain"


@pytest.mark.root
@pytest.mark.slow
def test_a_systemd_host_keeps_only_its_disk_over_a_restart_and_leaves_nothing(tmp_path):
    with SystemdHost(tmp_path) as host:
        ours = set(Path("/sys/fs/cgroup").glob(f"*/gpufleet{host.root.parts[2]}"))
        assert shell(host, "touch /kept /run/lost; systemctl is-active ssh") == "active"
        host.restart()
        assert shell(host, "ls /kept /run/lost") == "/kept"
        assert shell(host, "id -un; sudo -n id -un", user=host.plain_user) == "plain"
    assert not any(map(os.path.exists, [*ours, host.root]))
