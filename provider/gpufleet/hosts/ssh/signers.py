"""The keys that sign a login: private keys from the keyring, and the SSH agent's."""

import os
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager
from functools import lru_cache
from io import StringIO
from threading import Thread

import paramiko
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gpufleet.hosts.errors import HostError, KeyRefused
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.channels import LINK_ERRORS

AGENT_SECONDS = 30.0


@contextmanager
def open_signers(key: str | None, label: str) -> Iterator[Sequence[paramiko.PKey]]:
    """Yields the keys to log in with.

    A private key signs for itself. The agent signs for a public key, or with each of its keys for None.
    """
    public = key and keys.find_public_key(key)
    if key and not public:
        yield [_private_signer(key)]
        return
    with closing(_connect_to_agent()) as agent:
        held = [each for each in agent.get_keys() if public in (None, keys.public_text(each.asbytes()))]
        if not held:
            wanted = f"key {keys.fingerprint(public)}" if public else "a key"
            raise KeyRefused(f"{label} needs {wanted} from the SSH agent. Add it with `ssh-add`.")
        yield held


def agent_keys() -> list[str]:
    """Returns the public keys that the SSH agent holds. As for ssh, a stale SSH_AUTH_SOCK means no agent."""
    with closing(_connect_to_agent()) as agent:
        return [keys.public_text(key.asbytes()) for key in agent.get_keys()]


def _connect_to_agent() -> paramiko.Agent:
    """Returns the agent once it has listed its keys.

    A thread does the waiting, since paramiko waits for ever on an agent that was forwarded over a dead
    connection.
    """
    agent: futures.Future[paramiko.Agent] = futures.Future()

    def connect() -> None:
        try:
            agent.set_result(paramiko.Agent())
        except Exception as error:
            agent.set_exception(error)

    Thread(target=connect, daemon=True).start()
    try:
        if not futures.wait([agent], AGENT_SECONDS).done:
            raise TimeoutError("timed out")
        return agent.result()
    except LINK_ERRORS as error:
        path = os.environ.get("SSH_AUTH_SOCK")
        raise HostError(f"The SSH agent at SSH_AUTH_SOCK ({path}) does not work: {error}.") from error


@lru_cache(maxsize=256)
def _private_signer(text: str) -> paramiko.PKey:
    key = keys.load_private_key(text)
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    return paramiko.Ed25519Key(file_obj=StringIO(keys.openssh_text(key)))
