"""The logins that plain ssh makes. Each function sets a laptop up for one."""

import os
from pathlib import Path

from tests.hosts.ssh.laptop import block, line_of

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
