"""Logins that plain ssh makes or refuses, each made by ssh itself and then by us, on the same real sshd."""

import os
import pwd
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest

from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import HostError, HostKeyChanged, KeyRefused, Unreachable
from gpufleet.hosts.ssh import dialing
from gpufleet.hosts.ssh.keys import fingerprint
from gpufleet.hosts.ssh.logins import Logins
from gpufleet.hosts.ssh.pool import LoginPool
from gpufleet.hosts.ssh.transport import SshTransport
from gpufleet.hosts.ssh.write_config import write_ssh_config
from gpufleet.model.access import Hop, Route, stack_key
from gpufleet.model.codec import decode, encode
from gpufleet.model.desired import HostFleet, OwnHost
from gpufleet.planning.nodes.discovery import own_nodes
from gpufleet.planning.nodes.routes import with_earlier_users
from gpufleet.spec.login import Login
from tests.rigs.latency import Relay
from tests.rigs.processes import families, wait_until
from tests.rigs.sshd import SshHost, free_port, new_key, write_tunnel

pytestmark = [pytest.mark.slow, pytest.mark.root]

SSH = shutil.which("ssh")


def sign(authority, key, *flags):
    subprocess.run(["ssh-keygen", "-q", "-s", authority, "-I", "test", *flags, f"{key}.pub"], check=True)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    authority = new_key(folder / "ca")
    (folder / "banner").write_text("Permission denied (to the unauthorised). Host key verification failed.\n")
    usual = [f"TrustedUserCAKeys {folder}/ca.pub", f"Banner {folder}/banner"]
    kinds = {
        "host": {"options": usual},
        "outer": {"user": "outer", "options": ["MaxSessions 0", "MaxStartups 3"]},
        "inner": {"user": "inner"},
        "modern": {"options": ["Ciphers chacha20-poly1305@openssh.com"]},
        "certified": {"options": [f"HostCertificate {folder}/certified/host_key-cert.pub"]},
        "two_keys": {"options": ["AuthenticationMethods publickey,publickey"]},
        "sealed": {"options": ["DisableForwarding yes"]},
        "single": {"options": ["MaxSessions 1"]},
    }
    hosts = {name: SshHost(folder / name, **keys) for name, keys in kinds.items()}
    sign(folder / "ca", folder / "certified/host_key", "-h", "-n", "127.0.0.1")
    with ExitStack() as held:
        for host in hosts.values():
            held.enter_context(host)
        yield SimpleNamespace(**hosts, hosts=hosts, ca=folder / "ca", authority=authority)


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


@pytest.fixture
def laptop(home, servers, agent, monkeypatch):
    laptop = Laptop(home, servers, agent)
    (home / "passwd").write_text(f"root:x:0:0::{home}:/bin/sh\n")
    mounts = f"mount --bind {home}/passwd /etc/passwd && mount --bind {laptop.system} /etc/ssh/ssh_config"
    (home / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    account = pwd.struct_passwd(("root", "x", 0, 0, "", str(home), "/bin/sh"))
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: account)
    monkeypatch.setattr(dialing, "_POOL", LoginPool(linger=0))
    holding = ["unshare", "--mount", "sh", "-c", f"{mounts} && echo && read _"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        (home / "bin/ssh").write_text(f'#!/bin/sh\nexec nsenter -t {holder.pid} --mount --wd=. {SSH} "$@"\n')
        (home / "bin/ssh").chmod(0o755)
        yield laptop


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


LOGINS = {}


def login(arrange):
    LOGINS[arrange.__name__] = arrange


@login
def agent_beside_an_unrelated_identity_file(on):
    on.agent(on.hops[0].key_file)
    on.configure(more=f"Host *\n IdentityFile {on.key('github')}\n", key=False)


@login
def third_identity_file(on):
    on.configure("IdentityFile ~/.ssh/absent", f"IdentityFile {on.key('a')}", f"IdentityFile {on.key('b')}")


@login
def key_at_a_default_path(on):
    on.key("id_ed25519", on.hops[0])
    on.configure(key=False)


@login
def identities_only_with_a_full_agent(on):
    on.agent(*(on.key(f"other{number}") for number in range(7)))
    on.configure("IdentitiesOnly yes", f"IdentityFile {on.key('wrong')}")


@login
def identity_agent(on):
    on.agent(on.hops[0].key_file)
    on.configure(f"IdentityAgent {os.environ.pop('SSH_AUTH_SOCK')}", key=False)


@login
def certificate_file(on):
    key = on.certified_key("key")
    Path(f"{key}-cert.pub").rename(on.dot / "day pass")
    on.configure(f"IdentityFile {key}", 'CertificateFile "~/.ssh/day pass"', key=False)


@login
def certificate_beside_a_declared_key(on):
    on.declare(on.certified_key("my key"))
    on.configure(key=False)


@login
def certificate_in_the_agent(on):
    on.agent(on.certified_key("key"))
    on.configure(key=False)


@login
def two_keys_in_turn(on):
    on.hops = [on.servers.two_keys]
    on.declare(on.key("first", on.hops[0]))
    on.configure()


@login
def host_certificate(on):
    on.hops = [on.servers.certified]
    on.known_hosts.write_text(f"@cert-authority 127.0.0.* {on.servers.authority}\n")
    on.declare(on.hops[0].key_file)
    on.configure(key=False)


@login
def user_known_hosts_file(on):
    on.known_hosts.rename(on.dot / "lab hosts")
    on.configure('UserKnownHostsFile ~/.ssh/absent "~/.ssh/lab hosts"')


@login
def global_known_hosts_file(on):
    on.declare(on.hops[0].key_file)
    on.configure(f"GlobalKnownHostsFile {on.known_hosts.rename(on.home / 'global')}", key=False)


@login
def known_hosts_command(on):
    on.configure(f"KnownHostsCommand /bin/cat {on.known_hosts.rename(on.home / 'directory')}")


@login
def host_key_alias(on):
    on.known_hosts.write_text(line_of(on.hops[0], "box"))
    on.configure("HostKeyAlias box")


@login
def proxy_command(on):
    on.known_hosts.write_text(line_of(on.hops[0], "i-0abc"))
    command = f"sh -c 'test %n/%h = gpu/i-0abc && {on.tunnel} {on.hops[0].port}'"
    on.configure("HostName i-0abc", "Port 22", f"ProxyCommand {command}")


@login
def proxy_command_that_is_a_jump(on):
    on.hops.append(on.servers.outer)
    on.configure("ProxyCommand ssh -q -W %h:%p outer", more=block("outer", on.servers.outer))


@login
def two_jumps_and_the_first_behind_a_proxy_command(on):
    inner, outer = on.servers.inner, on.servers.outer
    on.hops += [inner, outer]
    gates = block("outer", outer, f"ProxyCommand {on.tunnel} %p")
    gates += f"Host inner\n HostName 127.0.0.1\n IdentityFile {inner.key_file}\n"
    on.configure(f"ProxyJump outer,inner@inner:{inner.port}", more=gates)


@login
def declared_key_behind_a_jump_with_a_default_key(on):
    on.hops.append(on.servers.inner)
    on.key("id_ed25519", on.servers.inner)
    on.declare(on.hops[0].key_file)
    on.configure("ProxyJump inner", more=block("inner", on.servers.inner, key=False), key=False)


@login
def match_and_include(on):
    (on.dot / "lab").write_text(f"Match host 127.0.0.1 exec true\n IdentityFile {on.hops[0].key_file}\n")
    on.configure(more="Match all\nInclude lab\n", key=False)


@login
def alias_in_the_systems_file(on):
    on.system.write_text(block("gpu", on.hops[0]))


@login
def algorithms_that_only_openssh_has(on):
    on.hops = [on.servers.modern]
    on.declare(on.hops[0].key_file)
    on.configure(key=False)


@pytest.mark.parametrize("case", LOGINS)
def test_we_log_in_as_ssh_does_and_no_hop_may_change_its_key(laptop, case, tmp_path):
    LOGINS[case](laptop)
    home = str(laptop.hops[0].home)
    files = {path: path.read_bytes() for path in laptop.dot.iterdir()}

    with ThreadPoolExecutor() as beside:  # a login is mostly waiting
        plain = beside.submit(laptop.ssh)
        route, keyring = laptop.resolve()
        seen, reached = visit(route, keyring)
        (tmp_path / "printed").write_text(write_ssh_config(tmp_path / "keys", {"lab-0": seen}, keyring))
        printed = subprocess.run(
            ["ssh", "-F", tmp_path / "printed", "lab-0", "pwd"], input="", capture_output=True, text=True
        )
    for done in (plain.result(), printed):
        assert done.stdout.strip() == home, done.stderr
    assert reached == home
    assert [hop.pinned_key for hop in seen.hops] == [host.host_key for host in laptop.hops]

    # With no pin, only what ssh knows can tell.
    for host, hop in zip(laptop.hops, route.hops, strict=True):
        logins = host.logins()
        with another_host_key(host) as shown, pytest.raises(HostKeyChanged) as caught:
            visit(route, keyring)
        assert f"{Route(hop).label} " in str(caught.value) and fingerprint(shown) in str(caught.value)
        assert host.logins() == logins
    assert {path: path.read_bytes() for path in laptop.dot.iterdir()} == files


def test_each_hop_is_pinned_at_first_contact_though_ssh_is_told_to_check_nothing(laptop):
    LOGINS["two_jumps_and_the_first_behind_a_proxy_command"](laptop)
    lax = "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nNoHostAuthenticationForLocalhost yes\n"
    laptop.write(lax + (laptop.dot / "config").read_text())
    route, keyring = laptop.resolve()
    pinned, _ = visit(route, keyring)
    for number, host in enumerate(laptop.hops):
        with another_host_key(host) as shown:
            assert laptop.ssh().returncode == 0
            logins = host.logins()
            with pytest.raises(HostKeyChanged, match="the stack's state has") as caught:
                visit(pinned, keyring)
            assert host.logins() == logins and f'host_key: "{shown}"' in str(caught.value)
            if number == 0:
                visit(replace(pinned, target=replace(pinned.target, host_key=shown)), keyring)


def test_a_new_key_with_a_certificate_is_taken_in_place_of_the_pin(laptop, servers):
    LOGINS["host_certificate"](laptop)
    route, keyring = laptop.resolve()
    pinned, _ = visit(route, keyring)
    with another_host_key(servers.certified) as shown:
        sign(servers.ca, servers.certified.folder / "host_key", "-h", "-n", "127.0.0.1")
        assert laptop.ssh().returncode == 0
        assert visit(pinned, keyring)[0].target.pinned_key == shown


def revoked_in_known_hosts(on):
    on.known_hosts.write_text(f"@revoked * {on.hops[0].host_key}\n")
    on.configure("StrictHostKeyChecking accept-new")


def revoked_in_a_file(on):
    on.declare(on.hops[0].key_file)
    on.configure(f"RevokedHostKeys {on.hops[0].folder}/host_key.pub")


def identities_only_and_the_wrong_key(on):
    on.agent(on.hops[0].key_file)
    on.configure("IdentitiesOnly yes", f"IdentityFile {on.key('wrong')}", key=False)


def jump_refuses(on):
    on.configure("ProxyJump inner", more=block("inner", on.servers.inner, "BatchMode yes", key=False))


def nothing_listens(on):
    on.configure(f"Port {free_port()}")


def nothing_listens_behind_a_jump(on):
    on.configure(f"Port {free_port()}", "ProxyJump inner", more=block("inner", on.servers.inner))


def proxy_command_fails(on):
    on.configure("ProxyCommand sh -c 'echo Your token has expired >&2'")


@pytest.mark.parametrize(
    ("arrange", "kind", "words"),
    [
        (revoked_in_known_hosts, HostKeyChanged, "revokes"),
        (revoked_in_a_file, HostKeyChanged, "revoked by file"),
        (identities_only_and_the_wrong_key, KeyRefused, r"^gpu \(.* refused the login of user root"),
        (jump_refuses, KeyRefused, r"jump host inner \(.* refused the login of user inner"),
        (nothing_listens, Unreachable, "Connection refused"),
        (nothing_listens_behind_a_jump, Unreachable, r"from jump host inner"),
        (proxy_command_fails, Unreachable, "ProxyCommand said: Your token has expired"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_ssh_cannot_do_is_told_apart(laptop, arrange, kind, words):
    arrange(laptop)
    assert laptop.ssh().returncode == 255
    with pytest.raises(kind, match=words):
        visit(*laptop.resolve())


def test_options_for_a_person_at_a_terminal_do_no_harm(laptop):
    port, touched = free_port(), laptop.home / "touched"
    lines = [
        "RemoteCommand pwd",
        "RequestTTY force",
        f"LocalForward {port} 127.0.0.1:{port}",
        "LogLevel DEBUG",
    ]
    laptop.configure(
        *lines, "ExitOnForwardFailure yes", "PermitLocalCommand yes", f"LocalCommand touch {touched}"
    )
    assert subprocess.run(["ssh", "gpu"], input=b"", capture_output=True).returncode == 0
    touched.unlink()
    with open_transport(*laptop.resolve()) as transport, socket.create_server(("127.0.0.1", port)):
        done = transport.run(["cat"], b"a\n~.\n\x04")
    assert (done.stdout, done.stderr, touched.exists()) == (b"a\n~.\n\x04", b"", False)


@contextmanager
def open_login(laptop, sockets, name):
    """Leaves a ControlMaster open. The key `code` stands for one typed once: no later login has it."""
    code = laptop.key("code", laptop.hops[-1])
    with subprocess.Popen(["ssh", "-N", name], stderr=subprocess.DEVNULL) as master:
        try:
            wait_until(lambda: os.listdir(sockets), "the control socket")
            code.unlink()
            yield
            assert master.poll() is None
        finally:
            master.terminate()


@pytest.mark.parametrize(
    ("way", "opened"), [(["host"], 0), (["sealed", "inner"], 0), (["host", "outer", "inner"], 1)]
)
def test_the_users_open_login_gets_us_past_a_code_on_the_first_hop(laptop, servers, tmp_path, way, opened):
    laptop.hops = hops = [servers.hosts[name] for name in way]
    names = ["gpu", *way[1:]]
    with TemporaryDirectory(dir="/tmp") as sockets:
        lines = [[f"ProxyJump {name}"] for name in names[1:]] + [["IdentityFile ~/.ssh/code"]]
        lines[opened] += ["ControlMaster auto", f"ControlPath {sockets}/%C"]
        blocks = zip(names, hops, lines, strict=True)
        laptop.write("".join(block(name, hop, *own, key=hop is not hops[-1]) for name, hop, own in blocks))
        route, keyring = laptop.resolve()
        with pytest.raises(KeyRefused):
            visit(route, keyring)
        with open_login(laptop, sockets, names[opened]):
            logins = hops[opened].logins()
            assert laptop.ssh().returncode == 0
            seen, home = visit(route, keyring)
            assert home == str(hops[0].home) and seen.hops[opened].pinned_key == hops[opened].host_key
            (tmp_path / "printed").write_text(write_ssh_config(tmp_path / "keys", {"gpu": seen}, keyring))
            assert laptop.ssh("-F", tmp_path / "printed").returncode == 0
            with another_host_key(hops[opened]), pytest.raises(HostKeyChanged):
                visit(seen, keyring)
            assert hops[opened].logins() == logins


@pytest.mark.parametrize("client", ["built-in", "openssh"])
def test_one_session_at_a_time_is_enough(laptop, servers, client):
    laptop.hops = [servers.single]
    laptop.configure()
    assert laptop.ssh().returncode == 0
    route, keyring = laptop.resolve()
    with open_transport(Route(replace(route.target, client=client)), keyring) as transport:
        for number in range(30 if client == "built-in" else 5):
            assert transport.run(["echo", str(number)]).stdout == b"%d\n" % number
        following = transport.stream(["sh", "-c", "echo; exec sleep 600"])
        next(following)
        done = transport.run(["echo", "beside it"])
        assert (done.stdout, done.stderr) == (b"beside it\n", b"")
    with pytest.raises(Unreachable):
        next(following)


@pytest.mark.parametrize("client", ["built-in", "openssh"])
def test_many_hosts_share_one_login_to_a_jump_that_only_ssh_can_reach(laptop, servers, client):
    laptop.write(block("outer", servers.outer, f"ProxyCommand {laptop.tunnel} %p"))
    logins, host = Logins(), servers.host
    jump = logins.route(Login("proxy_jump", "outer")).as_jump
    name = stack_key("ours") if client == "built-in" else "own"  # the first is a cloud node
    keyring = logins.keyring | {name: host.key_file.read_text()}
    routes = [Route(host.hop(key=name, alias=f"gpu{n}", client=client), jump) for n in range(8)]
    before = servers.outer.logins()
    with ExitStack() as held, ThreadPoolExecutor(8) as pool:
        for transport in pool.map(lambda route: open_transport(route, keyring), routes):
            assert held.enter_context(transport).run(["true"]).status == 0
    assert servers.outer.logins() == before + 1


def test_a_key_that_only_the_first_release_could_read_still_logs_in(laptop):
    key = laptop.key("shared", laptop.hops[0])
    key.chmod(0o644)
    laptop.agent(*(laptop.key(f"other{number}") for number in range(7)))
    laptop.configure(f"IdentityFile {key}", key=False)
    assert laptop.ssh().returncode == 255
    route, keyring = laptop.resolve()
    visit(route, keyring)
    key.unlink()
    (laptop.dot / "config").unlink()
    visit(route, keyring)  # as a `destroy` on another machine would


def test_the_systems_file_changes_no_hosts_identity(laptop):
    laptop.system.write_text(f"ProxyCommand {laptop.tunnel} {laptop.hops[0].port}\n")
    route, _ = laptop.resolve()
    assert route.target.proxied and route.identity == "gpu:22"


def test_the_systems_file_changes_no_deployed_hosts_user(laptop, servers):
    host, jump = servers.host, servers.inner
    laptop.declared = {"identity_file": host.key_file, "port": host.port}
    laptop.write("Host gpu\n HostName 127.0.0.1\n ProxyJump gate\n" + block("gate", jump))

    def deploy(previous):
        route, keyring = laptop.resolve()
        return own_nodes(HostFleet("lab", (OwnHost(route, 1),), False), previous), keyring

    deployed, _ = deploy([])
    laptop.system.write_text("User someone\n")
    assert deploy(deployed)[0] == deployed
    (new,), keyring = deploy([])
    with pytest.raises(KeyRefused, match="someone"):
        visit(new.route, keyring)


def test_a_cloud_nodes_jump_host_that_refuses_the_systems_user_gets_the_former_one(laptop, servers):
    host, logins = servers.host, Logins()
    laptop.system.write_text("User someone\n")
    gate = logins.route(Login("proxy_jump", "127.0.0.1", port=host.port, identity_file=host.key_file))
    route = Route(servers.inner.hop(key=stack_key("ours")), gate.as_jump)
    seen, _ = visit(route, logins.keyring | {stack_key("ours"): servers.inner.key_file.read_text()})
    assert (route.jump.user, seen.jump.user) == ("someone", host.user)
    assert with_earlier_users(route, seen).jump.user == host.user


def test_a_host_behind_a_proxy_command_is_never_dialled_without_it(laptop):
    laptop.configure(f"ProxyCommand {laptop.tunnel} %p")
    route, keyring = laptop.resolve()
    laptop.configure()
    with pytest.raises(HostError, match="has none for it here"):
        visit(route, keyring)


@pytest.mark.parametrize("field", ["alias", "hostname", "user"])
@pytest.mark.parametrize("text", ["-oProxyCommand=touch ran", "a;touch ran", "$(touch ran)", "a\nPort 1"])
def test_text_in_the_state_never_reaches_a_shell(laptop, monkeypatch, field, text):
    monkeypatch.chdir(laptop.home)
    laptop.write("ProxyCommand sh -c 'echo %h %n %r'")
    hop = Hop(
        **{"hostname": "gpu", "user": "me", "alias": "gpu", field: text}, client="openssh", proxied=True
    )
    with pytest.raises(HostError, match="not safe"):
        visit(Route(hop), {})
    assert not (laptop.home / "ran").exists()


def test_a_silent_or_lost_host_is_unreachable_but_a_killed_command_is_not(laptop):
    with Relay(laptop.hops[0].port, black_hole=True) as relay:
        laptop.configure(f"Port {relay.port}")
        with pytest.raises(Unreachable, match=r"within 0\.3 s"):
            visit(*laptop.resolve(), 0.3)
    with Relay(laptop.hops[0].port) as relay:
        laptop.configure(f"Port {relay.port}")
        with SshTransport(*laptop.resolve(), 30, silence=1) as transport:
            assert transport.run(["sh", "-c", "kill -9 $$"]).status == 255
            chunks = transport.stream(["sh", "-c", "echo; exec sleep 600"])
            next(chunks)
            relay.black_hole = True
            with pytest.raises(Unreachable, match="Lost the connection"):
                next(chunks)


def test_nothing_outlives_a_process_that_is_killed(laptop):
    LOGINS["two_jumps_and_the_first_behind_a_proxy_command"](laptop)
    script = """if True:
        from gpufleet.hosts.connect import open_transport
        from gpufleet.hosts.ssh.logins import Logins
        from gpufleet.spec.login import Login
        logins = Logins()
        transport = open_transport(logins.route(Login("here", "gpu")), logins.keyring)
        for chunk in transport.stream(["sh", "-c", "echo; exec sleep 600"]):
            print(flush=True)
    """
    with TemporaryDirectory(dir="/tmp") as folder:

        def started():
            return families(lambda process: f"TMPDIR={folder}" in process.words("environ"))

        env = {**os.environ, "TMPDIR": folder}
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=env) as operation:
            operation.stdout.readline()
            names = {process.name for process in started()}
            operation.kill()
        assert {"ssh", "cat"} <= names
        wait_until(lambda: not started(), "ssh and its ProxyCommand to end", 10)
        assert not os.listdir(folder)
