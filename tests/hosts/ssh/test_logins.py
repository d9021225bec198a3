"""Keys as people keep them, and ~/.ssh/config."""

import os
import subprocess
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.errors import GpufleetError
from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.logins import Logins
from gpufleet.model.access import Hop, Route
from gpufleet.model.codec import decode, encode
from gpufleet.planning.nodes.routes import known_pins, with_pins
from gpufleet.spec import UNKNOWN
from gpufleet.spec.login import Login
from tests.rigs.sshd import new_key

pytestmark = pytest.mark.usefixtures("home")

KEYS = {
    "rsa": rsa.generate_private_key(65537, 2048),
    "ecdsa": ec.generate_private_key(ec.SECP384R1()),
    "ed25519": ed25519.Ed25519PrivateKey.generate(),
}
FORMS = {
    "openssh": forms.PrivateFormat.OpenSSH,
    "pkcs8": forms.PrivateFormat.PKCS8,
    "pem": forms.PrivateFormat.TraditionalOpenSSL,
}


def key_text(kind="ed25519", form="openssh", passphrase=None):
    lock = forms.BestAvailableEncryption(passphrase) if passphrase else forms.NoEncryption()
    return KEYS[kind].private_bytes(forms.Encoding.PEM, FORMS[form], lock).decode()


def login(hostname="gpu1", **fields):
    return Login("fleets.lab.hosts[0]", hostname, **fields)


def resolve(login):
    logins = Logins()
    return logins.route(login), logins.keyring


def works(login):
    with open_transport(*resolve(login)) as transport:
        return transport.run(["true"]).status == 0


def error_of(login):
    with pytest.raises(GpufleetError) as caught:
        resolve(login)
    assert str(caught.value).startswith("fleets.lab.hosts[0]")
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "form"), [(k, f) for k in KEYS for f in FORMS if (k, f) != ("ed25519", "pem")]
)
def test_every_kind_and_form_of_key_logs_in(host, kind, form):
    text = key_text(kind, form)
    host.authorize(keys.public_key(text))
    assert works(login(host.address, port=host.port, ssh_key=text))


@pytest.mark.slow
def test_a_new_key_is_rsa_3072_and_openssh_agrees_on_it(tmp_path):
    text, path = keys.new_private_key(), tmp_path / "key"
    path.touch(0o600)
    path.write_text(text)
    said = subprocess.check_output(["ssh-keygen", "-l", "-f", path], text=True).split()
    assert (said[0], said[1], said[-1]) == ("3072", keys.fingerprint(keys.public_key(text)), "(RSA)")


@pytest.mark.parametrize("newline", ["\r\n", "\\n", " ", "\n    "])
@pytest.mark.parametrize("form", FORMS)
def test_a_mangled_secret_and_a_clean_file_give_the_same_route_and_keyring(tmp_path, newline, form):
    text = key_text("rsa", form)
    (tmp_path / "key").write_text(text)
    mangled = "\ufeff" + text.strip().replace("\n", newline)
    route, keyring = resolve(login(ssh_key=mangled))
    assert (route, keyring) == resolve(login(identity_file=tmp_path / "key"))
    assert route.target.key == keys.fingerprint(keys.public_key(text))


@given(
    st.sampled_from([key_text(k, f) for k in KEYS for f in ("openssh", "pkcs8")]),
    st.integers(40, 400),
    st.integers(1, 9),
)
def test_a_key_with_a_piece_missing_is_refused_without_being_quoted(text, start, length):
    start %= len(text) - 40
    try:
        keys.load_private_key(text[:start] + text[start + length :])
    except keys.UnusableKey as error:
        assert text.splitlines()[1][:20] not in str(error)
    else:
        assert not text[start : start + length].strip("=\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        ("", "is not a whole private key"),
        (key_text()[:200], "is not a whole private key"),
        (keys.public_key(key_text()) + " me@laptop\n", "is a public key"),
        (key_text("rsa", "pem", b"secret"), "needs a passphrase"),
        (key_text("rsa", "pkcs8", b"secret"), "needs a passphrase"),
        ("PuTTY-User-Key-File-3: ssh-ed25519", "is a PuTTY key"),
        ("x" * 100_000, "is over 64 KiB"),
    ],
    ids=["missing", "empty", "cut", "public", "locked-pem", "locked-pkcs8", "putty", "huge"],
)
def test_a_bad_key_file_names_host_field_and_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "key").write_text(content)
    assert f"identity_file {tmp_path}/key of gpu1 {cause}" in error_of(login(identity_file=tmp_path / "key"))


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "key")
    assert "is not a file" in error_of(login(identity_file=tmp_path / "key"))


@pytest.mark.parametrize("config", [None, "Host *\n  User me\n"])
def test_default_key_files_stay_out_of_the_state(home, config):
    new_key(home / ".ssh/id_ed25519")
    if config:
        (home / ".ssh/config").write_text(config)
    route, keyring = resolve(login())
    assert (route.target.key, route.target.client, keyring) == (None, "openssh", {})


def test_with_no_ssh_installed_a_key_must_be_given_and_then_is_enough(host, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "no key for gpu1" in error_of(login())
    assert works(login(host.address, port=host.port, identity_file=host.key_file))


def test_an_empty_secret_does_not_fall_back_to_the_agent(host, agent):
    agent(host.key_file)
    assert resolve(login(user="me")) == (Route(Hop("gpu1", "me")), {})
    assert "the ssh_key of gpu1 is not a whole private key" in error_of(login(ssh_key=""))


@pytest.mark.parametrize("suffix", ["", ".pub"])
def test_a_locked_key_works_once_the_agent_holds_it_among_many(tmp_path, host, agent, suffix):
    key = tmp_path / "locked"
    host.authorize(new_key(key, "secret"))
    locked = login(host.address, port=host.port, identity_file=key.with_suffix(suffix))
    others = [tmp_path / f"other{number}" for number in range(7)]
    for other in others:
        new_key(other)
    agent(*others)
    assert ("is a public key" if suffix else "needs a passphrase") in error_of(locked)
    text = key.read_text()
    subprocess.run(["ssh-keygen", "-p", "-P", "secret", "-N", "", "-f", key], check=True, capture_output=True)
    agent(key)
    key.write_text(text)
    assert works(locked)


@pytest.mark.parametrize("config", [None, "Host other\n Port 2\n"])
def test_a_declared_jump_is_kept_with_or_without_an_ssh_config(home, config):
    new_key(home / "key")
    if config:
        (home / ".ssh/config").write_text(config)
    jump = login("gate", user="jump", identity_file=home / "key")
    route, _ = resolve(login(user="me", identity_file=home / "key", jump=jump))
    assert route.identity == "gpu1:22 via gate:22"


def test_an_alias_gives_address_user_port_key_and_jump(home, host, gate):
    (home / ".ssh/gpu1 key").write_text(host.key_file.read_text())
    (home / ".ssh/lab").write_text(f"Host gate\n HostName {gate.address}\n IdentityFile {gate.key_file}\n")
    (home / ".ssh/config").write_text(
        f"Include {home}/.ssh/lab\nHost gpu*\n HostName={host.address}\n Port {host.port}\n"
        f" User {host.user}\n"
        f' IdentityFile ~/.ssh/absent\n IdentityFile "~/.ssh/%n key"\n'
        f" ProxyJump {gate.user}@gate:{gate.port}\n"
    )
    assert works(login())
    assert gate.logins() == 1


def test_declared_values_beat_the_alias(home):
    (home / ".ssh/config").write_text(
        "Host GPU1\n User a\n Port 1\n IdentityFile /absent\n ProxyCommand nc %h %p\n"
    )
    jump = login("gate", user="j", ssh_key=key_text())
    route, _ = resolve(login("GPU1", user="b", port=2, ssh_key=key_text(), jump=jump))
    key = route.target.key
    assert route == Route(Hop("GPU1", "b", 2, key), Hop("gate", "j", 22, key))


@pytest.mark.parametrize(
    ("written", "hop"), [("10.0.0.1", ("10.0.0.1", 22)), ("me@[fd00::1]:2", ("fd00::1", 2))]
)
def test_a_jump_may_be_an_address(home, written, hop):
    new_key(home / "key")
    (home / ".ssh/config").write_text(f"IdentityFile ~/key\nHost gpu1\n ProxyJump {written}\n")
    jump = resolve(login())[0].jump
    assert (jump.hostname, jump.port) == hop


@pytest.mark.parametrize(
    ("config", "client"),
    [
        ("ServerAliveInterval 5\nIdentityFile ~/other\nRemoteCommand tmux", "built-in"),
        ("HostKeyAlias box", "openssh"),
        ("UserKnownHostsFile ~/.ssh/lab", "openssh"),
        ("ProxyCommand tsh proxy ssh %h", "openssh"),
        ("CertificateFile ~/cert", "openssh"),
    ],
)
def test_a_declared_key_needs_no_process_unless_ssh_knows_more(home, config, client):
    known = keys.public_key(key_text())
    (home / ".ssh/known_hosts").write_text(f"box {known}\n")
    (home / ".ssh/lab").write_text(f"gpu1 {known}\n")
    (home / ".ssh/config").write_text(config.replace("~", str(home)))
    assert resolve(login(ssh_key=key_text()))[0].target.client == client


def test_one_address_behind_two_proxies_is_two_hosts_and_no_command_is_stored(home):
    def routes(command):
        hosts = (f"Host {name}\n HostName 10.0.0.5\n ProxyCommand {command} {name} %h\n" for name in "ab")
        (home / ".ssh/config").write_text("".join(hosts))
        return [resolve(login(name))[0] for name in "ab"]

    first, second = routes("tunnel")
    assert (first.identity, second.identity) == tuple(
        f"10.0.0.5:22 via the ProxyCommand of {n}" for n in "ab"
    )
    assert "tunnel" not in encode(first)
    assert routes("/opt/another-tunnel") == [first, second]


def test_a_chain_of_jumps_is_stored_whole_and_each_hop_keeps_its_pin(home):
    (home / ".ssh/config").write_text("Host gpu1\n ProxyJump ssh://u@a:2,b\nHost a\n ProxyJump c\n")
    route = resolve(login())[0]
    assert route.identity == "gpu1:22 via b:22 via a:2 via c:22"
    pinned = route.with_hops([replace(hop, pinned_key=hop.hostname) for hop in route.hops])
    assert decode(encode(pinned), Route) == pinned == with_pins(route, known_pins([pinned]))
    assert [hop.pinned_key for hop in Route(pinned.as_jump).hops] == ["gpu1", "b", "a", "c"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("ProxyJump a\nHost a\n ProxyJump b\nHost b\n ProxyJump a", "more than 8 jump hosts"),
        ("ProxyJump -V,b", "is not a host name"),
        ("Prot 22", "line 2"),
    ],
)
def test_what_an_alias_cannot_do_is_named(home, config, named):
    (home / ".ssh/config").write_text(f"Host gpu1\n {config}\n")
    assert named in error_of(login())


@pytest.mark.parametrize("hostname", ["-V", "me@gpu1", "gpu1 gpu2", "gpu1\nPort 1", ""])
def test_a_bad_host_name_is_refused(hostname):
    assert "is not a host name" in error_of(login(hostname, ssh_key=key_text()))


def test_a_host_key_may_be_a_whole_line():
    known = keys.public_key(key_text())
    given = login(ssh_key=key_text(), host_key=f"gpu1 {known} root@gpu1\n")
    assert resolve(given)[0].target.host_key == known
    assert "host_key of gpu1" in error_of(replace(given, host_key=keys.fingerprint(known)))


def test_values_unknown_in_preview_pass_through():
    assert resolve(login(UNKNOWN, user="me", ssh_key=UNKNOWN)) == (Route(Hop(UNKNOWN, "me", 22, UNKNOWN)), {})
