import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpufleet.hosts import bundle
from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import HostError
from gpufleet.hosts.transport import LocalTransport
from gpufleet.model.tasks import Bind
from gpufleet.shim.version import REVISION, is_outdated
from tests.rigs.processes import wait_until
from tests.rigs.sshd import SshHost
from tests.shim.hosts import HOLD, HOLDER, NOTE, OWNER, Driver, array, is_alive, queue, task, variant

pytestmark = pytest.mark.slow
FIXTURES = Path(__file__).parent / "fixtures"
WAIT_FOR_GO = "while [ ! -e ~/go ]; do sleep 0.05; done"


def test_a_host_with_no_shim_is_observed_and_cleaned_without_a_trace(new_host):
    host = new_host()
    report = host.observe()
    assert (report.shim_version, report.shim_running, report.tasks) == (None, False, ())
    assert [cpu.id for cpu in report.facts.cpus] == sorted(os.sched_getaffinity(0))
    assert report.facts.shape.disk_gb == round(shutil.disk_usage(host.home).total / 2**30)
    assert report.shim_id != new_host().observe().shim_id
    host.remove(OWNER, ["a"])
    host.unmount(OWNER, "data")
    host.uninstall(HOLDER, "ssh-ed25519 AAAA")
    with pytest.raises(HostError, match="no shim is installed"):
        host.start(task("a", "true"))
    assert not os.listdir(host.home)
    assert host.install(HOLDER).shim_id == report.shim_id


def test_installing_again_changes_nothing_and_all_is_private(own_host):
    host = own_host
    before = host.files()
    report = host.install(HOLDER)
    assert (report.shim_version, report.shim_running, report.holders) == (
        bundle.shim_version(),
        True,
        (HOLDER,),
    )
    assert host.files() == before
    assert not [path for path in [host.state, *host.state.rglob("*")] if path.stat().st_mode & 0o077]


def test_stacks_share_a_shim_until_the_last_holder_goes(new_host):
    host = new_host()
    keys = host.home / ".ssh/authorized_keys"
    keys.parent.mkdir()
    keys.write_text("ssh-ed25519 AAAAtheirs me\nno-pty ssh-ed25519 AAAAours old comment\n")
    holders = [HOLDER, f"{OWNER}/twin", "stack-b/node"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(host.install, holders))
    for owner in (OWNER, "stack-b"):
        host.start(task("a", "sleep 60", owner=owner))
    for holder, owners_left in zip(holders, ([OWNER, "stack-b"], ["stack-b"]), strict=False):
        host.uninstall(holder)
        assert sorted(t.owner for t in host.observe().tasks if t.state == "running") == owners_left
    variant(host, main="# a later version\n").uninstall("stack-b/node", "ssh-ed25519 AAAAours gpufleet")
    wait_until(lambda: not host.processes(), "the shim's processes to end")
    assert os.listdir(host.home) == [".ssh"] and keys.read_text() == "ssh-ed25519 AAAAtheirs me\n"


def test_a_job_outlives_an_upgrade_and_a_dead_daemon(own_host):
    host = own_host
    host.start(task("a", "echo up", WAIT_FOR_GO, "exit 5"))
    old_daemon = host.daemon_pid()
    upgraded = variant(host, main="# a later version\n").install(HOLDER)
    assert (
        upgraded.shim_version != bundle.shim_version() and upgraded.shim_running and not is_alive(old_daemon)
    )
    host.kill(host.daemon_pid())
    (host.home / "go").touch()
    assert host.log("a", follow=True) == "up\n"
    report = host.observe()
    assert (report.shim_running, report.tasks[0].exit_code, report.tasks[0].starts) == (False, 5, 1)


def test_a_later_shim_takes_over_the_queue_and_is_never_downgraded(own_host):
    host = own_host
    host.send(queue=queue(array("ab", NOTE, HOLD)))
    dispatcher = host.dispatcher_pid()
    later = variant(host, version=f"REVISION = {REVISION + 1}\n").install(HOLDER).shim_version
    assert not is_alive(dispatcher) and not is_outdated(later, bundle.shim_version())
    host.kill(host.daemon_pid())
    report = host.install("stack-b/node")
    assert (report.shim_version, report.shim_running) == (later, True)
    assert (host.state / ".shim.queue/shim.py").read_bytes() == (host.state / "shim.py").read_bytes()
    host.release(*"ab")
    host.await_states(b="done")
    assert host.starts() == ["a", "b"]


@pytest.mark.parametrize(
    ("breakage", "message"),
    [("syntax error", "nothing was changed"), ("serve = None", "old shim runs again")],
)
def test_a_job_and_the_old_shim_outlive_a_failed_upgrade(host, breakage, message):
    host.start(task("a", "sleep 60"))
    with pytest.raises(HostError, match=message):
        variant(host, daemon=breakage).install(HOLDER)
    report = host.observe()
    assert (report.shim_version, report.shim_running) == (bundle.shim_version(), True)
    assert [(t.state, t.starts) for t in report.tasks] == [("running", 1)]


def test_a_newer_state_format_is_refused_by_name(new_host):
    host = new_host()
    host.state.mkdir()
    (host.state / "shim.json").write_text(json.dumps({"format": 99}))
    for call in (host.observe, lambda: host.install(HOLDER), lambda: host.uninstall(HOLDER)):
        with pytest.raises(HostError, match=r"has format 99.*upgrade pulumi-gpufleet"):
            call()
    assert os.listdir(host.state) == ["shim.json"]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("queue-format-*")), ids=lambda path: path.name)
def test_a_queue_of_every_released_format_runs(new_host, fixture):
    host = new_host()
    host.install(HOLDER)
    host.send(queue=queue(array("x", "true", after=["missing"])), owner="stack-b")  # it brings the dispatcher
    shutil.copytree(fixture, host.state / ".shim.queue", dirs_exist_ok=True)
    host.await_states(d="done")
    assert host.states() == {"a": "done", "c": "done", "d": "done", "x": "queued"} and host.log("c") == "c\n"


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_the_state_of_every_released_format_opens(new_host, fixture):
    host = new_host()
    shutil.copytree(fixture, host.state)
    report = host.observe()
    assert report.holders == (HOLDER,) and report.health_history[0].level == "failure"
    assert [(t.id, t.state, t.exit_code) for t in report.tasks] == [
        ("ended", "failed", 3),
        ("running", "lost", None),
    ]
    assert [(mount.volume, mount.mounted) for mount in report.mounts] == [("data", False)]
    assert host.log("ended") == "hello\n"
    host.uninstall(HOLDER)
    assert not host.state.exists()


def test_a_host_without_a_usable_python_is_named(new_host):
    host = new_host()
    (host.bin / "python3").unlink()
    pretend = "import sys; sys.version_info = (3, 6); exec(sys.argv[1])"
    host.add_tool("python3", f"exec {sys.executable} -c '{pretend}' \"$5\"")
    for path in (host.home, host.bin):
        transport = LocalTransport({"PATH": str(path)})
        with pytest.raises(HostError, match=rf"{re.escape(transport.name)} has no Python 3\.8 or later"):
            Driver(transport).observe()


@pytest.mark.root
def test_a_full_disk_loses_neither_a_job_nor_its_exit_status(new_host):
    host = new_host()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", host.home], check=True)
    try:
        host.install(HOLDER)
        report = host.finish(task("a", "! cat /dev/zero > filler", "head -c 300000 /dev/zero", "exit 4"))
        assert (report.state, report.exit_code) == ("failed", 4)
        host.remove(OWNER, ["a"])
        assert host.output(task("b", "echo room")) == "room\n"
        host.uninstall(HOLDER)
    finally:
        subprocess.run(["umount", "--lazy", host.home], check=True)


def test_a_plain_user_over_ssh_runs_jobs_that_outlive_the_session(tmp_path):
    with SshHost(tmp_path, unprivileged=True) as server:
        with open_transport(server.route, server.keyring) as transport:
            host = Driver(transport)
            host.install(HOLDER)
            binds = (Bind("~/mirror", str(server.home / ".ssh"), read_only=True),)
            host.start(
                task(
                    "a",
                    WAIT_FOR_GO,
                    "ls ~/mirror",
                    "! touch ~/mirror/x 2>/dev/null",
                    binds=binds,
                    memory_mib=500,
                )
            )
            assert "needs root or passwordless sudo" in host.start(task("b", "true", user="root")).reason
            assert (
                "Create it on the host"
                in host.start(task("c", "true", binds=(Bind("/no/such", "/tmp"),))).reason
            )
        server.stop()
        (server.home / "go").touch()
        server.start()
        with open_transport(server.route, server.keyring) as transport:
            host = Driver(transport)
            assert host.log("a", follow=True) == "authorized_keys\n"
            assert host.report("a").state == "done"
            host.uninstall(HOLDER)
        assert not (server.home / ".gpufleet").exists()
