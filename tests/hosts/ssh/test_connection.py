"""Logging in, host keys, jump hosts, and hosts that go away."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from tempfile import TemporaryDirectory

import pytest

from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import HostError, HostKeyChanged, KeyRefused, Unreachable
from gpufleet.hosts.ssh.keys import find_public_key, fingerprint
from gpufleet.hosts.ssh.pool import LoginPool
from gpufleet.hosts.ssh.transport import SshTransport
from gpufleet.model.access import Route, stack_key
from tests.rigs.latency import Relay
from tests.rigs.processes import wait_until
from tests.rigs.sshd import SshHost, new_key


def visit(route, keyring, timeout=30):
    with open_transport(route, keyring, timeout) as transport:
        assert transport.run(["echo", "hello"]).stdout == b"hello\n"
        return transport.route


@pytest.fixture
def other_key(tmp_path):
    return new_key(tmp_path / "other")


@pytest.mark.root
def test_declared_users_and_keys_are_all_it_takes_and_both_host_keys_are_pinned(tmp_path, gate, home):
    (home / ".ssh").rmdir()
    with SshHost(tmp_path / "host", unprivileged=True) as host:
        seen = visit(Route(host.hop(), gate.hop()), host.keyring | gate.keyring)
    assert seen == Route(host.hop(pinned_key=host.host_key), gate.hop(pinned_key=gate.host_key))
    assert not list(home.iterdir())


def test_a_wrong_key_names_the_hop(host, gate):
    keyring = host.keyring | gate.keyring
    with pytest.raises(
        KeyRefused, match=f"to 127.0.0.1:{host.port}: jump host 127.0.0.1:{gate.port} refused"
    ):
        visit(Route(host.hop(), gate.hop(key=host.hop().key)), keyring)
    with pytest.raises(
        KeyRefused, match=f"^127.0.0.1:{host.port} via 127.0.0.1:{gate.port} refused the key SHA"
    ):
        visit(Route(host.hop(key=gate.hop().key), gate.hop()), keyring)


@pytest.mark.parametrize("option", ["AuthenticationMethods publickey,password", "MaxAuthTries 1"])
def test_a_strict_sshd_counts_as_refusing_and_not_as_gone(tmp_path, home, option):
    with SshHost(tmp_path, options=[option]) as host:
        if option.startswith("Max"):
            host.authorized_keys.write_text("")
        with pytest.raises(KeyRefused):
            visit(host.route, host.keyring)


def test_the_agent_is_used_without_a_key(tmp_path, host, agent, other_key):
    route = Route(host.hop(key=None))
    with pytest.raises(KeyRefused, match="ssh-add"):
        visit(route, {})
    agent(tmp_path / "other")
    with pytest.raises(KeyRefused, match="refused the SSH agent's keys"):
        visit(route, {})
    agent(host.key_file)
    visit(route, {})


def test_an_agent_that_never_answers_is_named(host, monkeypatch):
    monkeypatch.setattr("gpufleet.hosts.ssh.signers.AGENT_SECONDS", 0.1)
    with TemporaryDirectory() as folder, socket.create_server(f"{folder}/agent", family=socket.AF_UNIX):
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{folder}/agent")
        with pytest.raises(HostError, match=r"SSH_AUTH_SOCK .* timed out"):
            visit(Route(host.hop(key=None)), {})


def test_a_changed_key_names_both_and_its_fix_works(host):
    pinned, old = visit(host.route, host.keyring), host.host_key
    host.change_host_key()
    with pytest.raises(HostKeyChanged) as caught:
        visit(pinned, host.keyring)
    message = str(caught.value)
    assert host.logins() == 0
    assert fingerprint(old) in message
    assert fingerprint(host.host_key) in message
    fixed = Route(replace(pinned.target, host_key=find_public_key(message.replace('"', " "))))
    assert visit(fixed, host.keyring).target.pinned_key == host.host_key


def test_a_shared_jump_connection_is_checked_for_each_route(host, gate, other_key):
    keyring = host.keyring | gate.keyring
    visit(Route(host.hop(), gate.hop()), keyring)
    with pytest.raises(HostKeyChanged, match=f"jump host 127.0.0.1:{gate.port}"):
        visit(Route(host.hop(), gate.hop(pinned_key=other_key)), keyring)


@pytest.mark.parametrize("form", ["plain", "hashed", "pattern"])
def test_the_configuration_beats_known_hosts_which_beats_the_pin(host, home, other_key, form):
    def know(key):
        name = f"a,[127.0.0.?]:{host.port},!b" if form == "pattern" else f"[127.0.0.1]:{host.port}"
        path = home / ".ssh/known_hosts"
        path.write_text(f"{name} {key} comment\n127.0.0.1 {other_key}\n")
        if form == "hashed":
            subprocess.run(["ssh-keygen", "-H", "-f", path], check=True, capture_output=True)
        path.write_text(f"# note\r\n|1|bad {other_key}\n@cert-authority * {other_key}\nx\n{path.read_text()}")

    know(host.host_key)
    visit(Route(host.hop(pinned_key=other_key)), host.keyring)
    with pytest.raises(HostKeyChanged, match="its `host_key` has"):
        visit(Route(host.hop(host_key=other_key)), host.keyring)
    know(other_key)
    with pytest.raises(HostKeyChanged, match=rf"ssh-keygen -R '\[127.0.0.1\]:{host.port}'"):
        visit(Route(host.hop(pinned_key=host.host_key)), host.keyring)


def test_a_revoked_key_is_refused(host, home):
    (home / ".ssh/known_hosts").write_text(f"@revoked * {host.host_key}\n")
    with pytest.raises(HostKeyChanged, match="revokes"):
        visit(host.route, host.keyring)


def test_known_hosts_is_not_asked_about_a_cloud_node(host, home, other_key):
    (home / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{host.port} {other_key}\n")
    keyring = {stack_key("ours"): host.key_file.read_text()}
    visit(Route(host.hop(key=stack_key("ours"))), keyring)
    with pytest.raises(HostKeyChanged):
        visit(Route(host.hop(key=stack_key("ours"), pinned_key=other_key)), keyring)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [["rsa", "-b", "2048"], ["ecdsa"]], ids=["rsa", "ecdsa"])
def test_the_known_type_of_key_is_asked_for(tmp_path, home, kind):
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-f", tmp_path / "second", "-t", *kind], check=True)
    known = find_public_key((tmp_path / "second.pub").read_text())
    with SshHost(tmp_path, options=[f"HostKey {tmp_path}/second"]) as host:
        assert visit(Route(host.hop(pinned_key=known)), host.keyring).target.pinned_key == known


def test_a_stopped_hop_is_unreachable_until_it_is_back(host, gate):
    route, keyring = Route(host.hop(), gate.hop()), host.keyring | gate.keyring
    host.stop()
    with pytest.raises(Unreachable, match=f"127.0.0.1:{host.port}: Connection refused"):
        visit(host.route, keyring)
    with pytest.raises(Unreachable, match=f"127.0.0.1:{host.port} from jump host 127.0.0.1:{gate.port}"):
        visit(route, keyring)
    host.start()
    gate.stop()
    with pytest.raises(Unreachable, match=f"jump host 127.0.0.1:{gate.port}: Connection refused"):
        visit(route, keyring)
    gate.start()
    visit(route, keyring)


def test_a_jump_host_that_forbids_forwarding_is_named(tmp_path, host):
    with (
        SshHost(tmp_path / "gate", options=["AllowTcpForwarding no"]) as gate,
        pytest.raises(Unreachable, match="AllowTcpForwarding"),
    ):
        visit(Route(host.hop(), gate.hop()), host.keyring | gate.keyring)


def test_a_host_that_never_greets_fails_within_the_timeout(host):
    with Relay(host.port, black_hole=True) as relay, pytest.raises(Unreachable, match=r"within 0\.2 s"):
        visit(Route(host.hop(port=relay.port)), host.keyring, 0.2)


@pytest.mark.slow
def test_a_connection_dropped_during_a_command_is_unreachable_but_a_killed_command_is_not(host):
    with open_transport(host.route, host.keyring) as transport:
        assert transport.run(["sh", "-c", "kill -9 $$"]).status == 255
        chunks = transport.stream(["sh", "-c", "echo; exec sleep 600"])
        next(chunks)
        host.stop()
        with pytest.raises(Unreachable, match="Lost the connection"):
            next(chunks)
        with pytest.raises(Unreachable):
            transport.run(["true"])


def test_a_jump_connection_closes_only_once_nobody_uses_it():
    class Connection:
        active = True

        def is_active(self):
            return self.active

        def close(self):
            self.active = False

    pool = LoginPool(linger=0)
    with pool.borrow("gate", Connection) as first:
        with pool.borrow("gate", Connection) as second:
            assert second is first
        assert first.active
    wait_until(lambda: not first.active, "the connection to close")


@pytest.mark.slow
def test_paramiko_is_imported_only_for_ssh_and_prints_nothing_of_our_connections(host):
    script = """if True:
        import logging, sys
        from gpufleet.hosts import connect, errors
        from gpufleet.hosts.ssh import logins, write_config
        from gpufleet.model.access import Hop, Route
        logging.basicConfig()
        connect.open_transport(Route(), {}).run(["true"])
        print("paramiko" in sys.modules)
        try:
            connect.open_transport(Route(Hop("127.0.0.1", "u", int(sys.argv[1]))), {})
        except errors.Unreachable as error:
            print(error)
        logging.getLogger("paramiko.transport").error("from a user's own connection")
    """
    host.stop()
    with Relay(host.port) as relay:
        done = subprocess.run([sys.executable, "-c", script, str(relay.port)], capture_output=True, text=True)
    assert done.stdout == f"False\nCannot reach 127.0.0.1:{relay.port}: it dropped the SSH handshake.\n"
    assert done.stderr == "ERROR:paramiko.transport:from a user's own connection\n"


def log_in_after_five_seconds(folder):
    with SshHost(folder) as host, Relay(host.port, 0.02, handshake_delay=5) as relay:
        visit(Route(host.hop(port=relay.port, host_key=host.host_key)), host.keyring)


def lose_a_peer_after_a_quiet_command(folder, lost):
    with (
        SshHost(folder / "host") as host,
        SshHost(folder / "gate") as gate,
        Relay(host.port) as to_host,
        Relay(gate.port) as to_gate,
    ):
        route = Route(
            host.hop(port=to_host.port, host_key=host.host_key),
            gate.hop(port=to_gate.port, host_key=gate.host_key),
        )
        with SshTransport(route, host.keyring | gate.keyring, 30, silence=1.5) as transport:
            assert transport.run(["sleep", "2"]).status == 0
            chunks = transport.stream(["sh", "-c", "echo; exec cat >/dev/null"], bytes(64 << 20))
            next(chunks)
            (to_host if lost == "host" else to_gate).black_hole = True
            with pytest.raises(Unreachable, match="Lost the connection"):
                next(chunks)


@pytest.fixture(scope="module")
def long_waits(tmp_path_factory):
    """The outcomes of the scenarios that mostly wait, which run side by side."""
    folder = tmp_path_factory.mktemp("waits")
    with ThreadPoolExecutor(3) as pool:
        yield {
            "handshake": pool.submit(log_in_after_five_seconds, folder / "handshake"),
            "host": pool.submit(lose_a_peer_after_a_quiet_command, folder / "host", "host"),
            "gate": pool.submit(lose_a_peer_after_a_quiet_command, folder / "gate", "gate"),
        }


@pytest.fixture(scope="module", autouse=True)
def _start_long_waits(request):
    """Starts them with this module's first test, if a selected test needs them."""
    if any("long_waits" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("long_waits")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["host", "gate"])
def test_a_quiet_command_goes_on_but_a_silent_peer_ends_it(long_waits, lost):
    long_waits[lost].result()


@pytest.mark.slow
def test_many_hosts_share_one_login_to_the_jump_host(tmp_path, gate):
    with SshHost(tmp_path / "host", options=["MaxStartups 100"]) as host, ThreadPoolExecutor(32) as pool:
        route, keyring = Route(host.hop(), gate.hop()), host.keyring | gate.keyring
        list(pool.map(lambda _: visit(route, keyring), range(32)))
        visit(route, keyring)  # a later round
        assert (gate.logins(), host.logins()) == (1, 33)


@pytest.mark.slow
def test_a_five_second_handshake_works(long_waits):
    long_waits["handshake"].result()
