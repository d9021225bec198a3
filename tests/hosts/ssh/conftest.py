import os
import pwd
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from gpufleet.hosts.ssh import dialing
from gpufleet.hosts.ssh.pool import LoginPool
from tests.hosts.ssh.laptop import Laptop, sign
from tests.rigs.sshd import SshHost, new_key

SSH = shutil.which("ssh")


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
