"""The hosts behind the emulators follow their machines' power, which the engine's stories rely on."""

import subprocess

import pytest

from tests.rigs.cloud_hosts import OUTER_PROC, CloudHosts
from tests.rigs.processes import families, wait_until
from tests.rigs.sshd import SshHost

pytestmark = pytest.mark.root


def ssh(host, command, known_hosts, address=None):
    options = ["-F/dev/null", "-oBatchMode=yes", "-oHostKeyAlias=node", "-oStrictHostKeyChecking=accept-new"]
    login = [f"-oUserKnownHostsFile={known_hosts}", f"-i{host.key_file}", f"-p{host.port}", f"-l{host.user}"]
    return subprocess.run(
        ["ssh", *options, *login, address or host.address, command], capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.needs("Power", "switches_off")
def test_a_machine_loses_its_processes_at_a_poweroff_and_keeps_its_files(rig, cloud, user, tmp_path):
    with CloudHosts(rig, tmp_path / "machines") as machines:
        [machine] = user.boot()
        host, known = machines.hosts[machine.ref.id], tmp_path / "known_hosts"
        look = "cat /proc/sys/kernel/random/boot_id /proc/[0-9]*/comm"
        job = f"env -i setsid sh -c 'read pid _ < {OUTER_PROC}/self/stat; echo $pid > pid; exec sleep 600'"
        boot, *programs = ssh(host, f"{look}; {job} >/dev/null 2>&1 &", known).stdout.split()
        assert set(programs) <= {"cat", "sh", "sshd", "sshd-session"}
        pid = int(
            wait_until(lambda: (host.home / "pid").exists() and (host.home / "pid").read_text(), "the job")
        )
        assert families(lambda process: process.pid == pid)

        ssh(host, "poweroff", known)
        wait_until(lambda: rig.machines()[0].state == "stopped", "the machine to stop")
        assert not families(lambda process: process.pid == pid) and ssh(host, "true", known).returncode == 255

        cloud.start(machine.ref)
        [woken] = cloud.finish_boot(user.live())
        for address in (woken.public_ip, woken.private_ip):
            kept, new_boot, *_ = ssh(host, f"cat pid; {look}", known, address).stdout.split()
            assert (int(kept), new_boot == boot) == (pid, False)


def test_any_other_test_host_hides_the_real_poweroff(tmp_path):
    with SshHost(tmp_path / "host") as host:
        assert ssh(host, "command -v poweroff", tmp_path / "known").stdout == f"{host.bin}/poweroff\n"
