import shlex
from contextlib import contextmanager

import pytest

from gpufleet.hosts.connect import open_transport
from gpufleet.model.access import Route
from gpufleet.model.requirements import Retry
from gpufleet.model.tasks import Bind
from tests.rigs.processes import wait_until
from tests.rigs.systemd import SystemdHost
from tests.shim.hosts import HOLDER, OWNER, Driver, task

pytestmark = [pytest.mark.slow, pytest.mark.root]
UNITS = "'gpufleet-shim-*'"
AWKWARD_HOME = '/root/a $HOME\'s "100%" é'


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with SystemdHost(tmp_path_factory.mktemp("systemd")) as machine:
        yield machine


class Login(Driver):
    def shell(self, script):
        done = self._transport.run(["sh", "-c", script])
        assert done.status == 0, done
        return done.stdout.decode()


@contextmanager
def login(machine, user="root"):
    with open_transport(Route(machine.hop(user=user)), machine.keyring) as transport:
        yield Login(transport)


def assert_a_job_survives_a_restart(host, systemctl, **program):
    host.install(HOLDER)
    report = host.start(task("a", "cat /proc/self/cgroup", "id -un", "echo up", "sleep 600", **program))
    assert report.state == "running", report.reason
    assert "gpufleet-shim-" in host.shell(f"{systemctl} list-units --state=running {UNITS}")
    host.shell(f"{systemctl} restart {UNITS}")
    wait_until(lambda: host.observe().shim_running, "the daemon")
    assert (host.report("a").state, host.report("a").starts) == ("running", 1)
    log = host.await_log("a", "up\n")
    assert "session-" not in log
    return log


def test_as_root_the_shim_and_retried_jobs_come_back_after_a_reboot(machine):
    with login(machine) as host:
        assert_a_job_survives_a_restart(host, "systemctl")
        host.start(task("b", "echo up", "sleep 600", memory_mib=200, retry=Retry(("interruption",), 60)))
        assert host.observe().facts.addresses == (machine.address,)
    machine.restart(orderly=True)
    with login(machine) as host:
        host.await_log("b", "up\nup")
        wait_until(lambda: host.report("a").ended_at, "the loss to be recorded")
        assert [(t.state, t.starts) for t in host.observe().tasks] == [("lost", 1), ("running", 2)]
        host.uninstall(HOLDER)
        assert host.shell("find /root /etc/systemd -name '*gpufleet*'") == ""


def test_a_folder_name_stays_text_in_the_unit(machine):
    with login(machine) as root:
        root.shell(f"mkdir {shlex.quote(AWKWARD_HOME)}")
        machine.bin.joinpath("python3").write_text(
            f'#!/bin/sh\nHOME={shlex.quote(AWKWARD_HOME)} exec /usr/bin/python3 "$@"\n'
        )
        machine.bin.joinpath("python3").chmod(0o755)
        try:
            assert root.install(HOLDER).shim_running
            assert "gpufleet-shim-" in root.shell(f"systemctl list-units --state=running {UNITS}")
            root.uninstall(HOLDER)
        finally:
            machine.bin.joinpath("python3").unlink()


def test_a_lingering_user_gets_a_user_unit(machine):
    with login(machine) as root, login(machine, machine.plain_user) as host:
        root.shell(f"loginctl enable-linger {machine.plain_user}")
        assert_a_job_survives_a_restart(host, "systemctl --user", memory_mib=200)
        host.uninstall(HOLDER)
        assert host.shell("find ~ -name '*gpufleet*'") == ""
        root.shell(f"loginctl disable-linger {machine.plain_user}")


def test_a_user_with_sudo_gets_a_system_unit_scopes_and_mounts(machine):
    rule = machine.root / "etc/sudoers.d/plain"
    rule.write_text(f"{machine.plain_user} ALL=(ALL) NOPASSWD:ALL\n")
    with login(machine, machine.plain_user) as host:
        log = assert_a_job_survives_a_restart(
            host, "sudo systemctl", memory_mib=200, binds=(Bind("/data", "/tmp"),)
        )
        assert ".scope" in log and f"\n{machine.plain_user}\n" in log
        assert "MemoryMax=209715200" in host.shell("systemctl show --property=MemoryMax 'gpufleet-*.scope'")
        assert host.output(task("b", "id -un", "mkdir d", "touch d/f", user="nobody")) == "nobody\n"
        host.stop(OWNER, ["a"])
        assert host.report("a").exit_code == 143
        host.uninstall(HOLDER)
        assert host.shell("find ~ /etc/systemd -name '*gpufleet*'") == ""
    rule.unlink()
