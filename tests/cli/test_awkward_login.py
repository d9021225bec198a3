"""A host that only the user's own ssh can reach, through the real engine and every command."""

import json
import subprocess

import pytest

from gpufleet.hosts.ssh import dialing
from gpufleet.hosts.ssh.pool import LoginPool
from tests.cli.test_deployed import fetch, job, running
from tests.rigs.engine import Project
from tests.rigs.processes import families, wait_until
from tests.rigs.sshd import SshHost, free_port, new_key, write_tunnel

pytestmark = [pytest.mark.slow, pytest.mark.root]

CONFIG = """
Host gpu
    HostName 127.0.0.1
    Port {host.port}
    ProxyJump outer,inner@127.0.0.1:{inner.port}
    RemoteCommand tmux attach
    RequestTTY force
Host outer
    HostName i-0abc
    ProxyCommand {tunnel} {outer.port}
Host *
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    KexAlgorithms curve25519-sha256@libssh.org
"""


@pytest.fixture
def hosts(tmp_path):
    """A host that allows one session and can't resolve `localhost`, and two jump hosts."""
    with (
        SshHost(tmp_path / "host", options=["MaxSessions 1"], names="") as host,
        SshHost(tmp_path / "inner", user="inner") as inner,
        SshHost(tmp_path / "outer") as outer,
    ):
        yield {"host": host, "inner": inner, "outer": outer}


def test_a_default_key_two_jumps_and_a_proxy_command(tmp_path, hosts, gpufleet, cache_exports, monkeypatch):
    # Some commands run in this process, whose logins would otherwise serve the next command too.
    monkeypatch.setattr(dialing, "_POOL", LoginPool(linger=0))
    host, port, tunnel = hosts["host"], free_port(), write_tunnel(tmp_path / "tunnel")
    serve = f"exec python3 -m http.server {port} --bind 127.0.0.1 >/dev/null 2>&1"
    jobs = {
        "web": job(["echo hi >page", serve], stop_duration=1),
        "once": job(["echo counted", "echo 42 >result"], outputs=["result"]),
    }
    config = {"fleets": {"lab": {"blocks": 2, "ssh_config": {"hosts": ["gpu"]}}}, "jobs": jobs}
    with Project(tmp_path / "stack", config) as project:
        key = project.home / ".ssh/id_ed25519"
        public = new_key(key)
        for each in hosts.values():
            each.authorize(public)
        (project.home / ".ssh/config").write_text(CONFIG.format(tunnel=tunnel, **hosts))

        def left_running():
            return families(lambda process: str(tunnel) in process.words("cmdline"))

        project.up()
        state = project.pulumi("stack", "export", "--show-secrets")
        assert key.read_text().splitlines()[2] not in state and str(tunnel) not in state
        assert "unreachable" not in project.preview("--refresh", "--expect-no-changes").text
        assert project.cli("run", "once").stdout.endswith("counted\n")
        cache_exports(project)

        def cli(*args, status=0):
            done = gpufleet(*args, on=project)
            assert done.status == status, done
            return done.out

        cli("wait", "once")
        assert json.loads(cli("status", "--json"))["jobs"]["web"]["status"] == "running"
        assert cli("logs", "once") == "counted\n"
        cli("pull", "once", tmp_path / "pulled")
        assert (tmp_path / "pulled/result").read_text() == "42\n"
        checks = json.loads(gpufleet("doctor", "--json", on=project).out)["checks"]
        assert [check["outcome"] for check in checks if check["topic"] == "host-key"] == ["passed"] * 3
        cli("drain", "lab-0")
        assert project.cli("ssh", "web", "--", "cat page").stdout == "hi\n"
        (tmp_path / "printed").write_text(cli("ssh-config"))
        by_ssh = ["ssh", "-F", tmp_path / "printed", "lab-0", "pwd"]
        assert subprocess.check_output(by_ssh, input="", text=True) == f"{host.home}\n"
        with running(project, "forward", "web", f"0:{port}") as run:
            assert fetch(run.stdout.readline().split()[1]) == b"hi\n"
        cli("stop", "web")
        assert project.cli("watch", "--until-done").returncode == 1  # since one job was stopped

        project.destroy()
        assert not (host.home / ".gpufleet").exists()
        wait_until(lambda: not left_running(), "every command's ProxyCommand to end", 10)
