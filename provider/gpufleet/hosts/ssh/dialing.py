"""Logs in to each hop of a route, with the client that suits it.

The built-in client costs no process, so it has the hops whose key the stack gives and about which ssh knows
no more than it does. The user's `ssh` has all others. A login that the host turns down gets one try with the
other client, except on a cloud node, which refuses us until it has booted.
"""

import os
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpufleet.hosts.errors import HostError, HostKeyChanged, KeyRefused, NoCommonAlgorithm, Unreachable
from gpufleet.hosts.ssh.known_hosts import Trust, settings_of, trust_in
from gpufleet.hosts.ssh.pool import LoginPool
from gpufleet.hosts.ssh.read_config import Settings, has_ssh
from gpufleet.model.access import Hop, Keyring, Route

if TYPE_CHECKING:
    from gpufleet.hosts.ssh.connection import Connection, Stream
    from gpufleet.hosts.ssh.openssh import OpenSsh

SILENCE_SECONDS = 60.0

_POOL: LoginPool["Link"] = LoginPool()


@dataclass(frozen=True)
class Link:
    """A login to one hop, which keeps those to its jump hosts open."""

    client: "Connection | OpenSsh"
    hop: Hop  # it and its jump hosts have the keys that they showed as their pins
    held: ExitStack

    def is_active(self) -> bool:
        return self.client.is_active()

    def close(self) -> None:
        self.held.close()


@dataclass(frozen=True)
class Dialer:
    """What each hop's login takes. A peer that sends nothing for `silence` seconds counts as gone."""

    keyring: Keyring
    timeout: float
    silence: float

    def reach(self, hop: Hop, label: str, held: ExitStack, *, is_jump: bool = False) -> Link:
        """Returns a login that stays open as long as `held`. Others may use a jump host's too."""
        return _as_either_user(hop, lambda each: self._by_either_client(each, label, held, is_jump))

    def _by_either_client(self, hop: Hop, label: str, held: ExitStack, is_jump: bool) -> Link:
        if hop.is_cloud_node or not has_ssh():
            return self._built_in(hop, label, held, trust_in(hop), is_jump)
        if hop.client == "built-in":
            try:
                return self._built_in(hop, label, held, trust_in(hop), is_jump)
            except NoCommonAlgorithm:
                return self._by_ssh(hop, label, held, settings_of(hop), is_jump)
            except KeyRefused as refusal:
                return _second_try(lambda: self._by_ssh(hop, label, held, settings_of(hop), is_jump), refusal)
        settings = settings_of(hop)
        try:
            return self._by_ssh(hop, label, held, settings, is_jump)
        except KeyRefused as refusal:
            trust = trust_in(hop, settings)
            has_key = hop.key or os.environ.get("SSH_AUTH_SOCK")
            if hop.proxied or not has_key or not (trust.keys or trust.takes_any):
                raise
            return _second_try(lambda: self._built_in(hop, label, held, trust, is_jump), refusal)

    def _built_in(self, hop: Hop, label: str, held: ExitStack, trust: Trust, is_jump: bool) -> Link:
        from gpufleet.hosts.ssh.connection import Connection, dial

        if hop.proxied:
            raise HostError(f"{label} is behind a ProxyCommand, which needs `ssh`. Install OpenSSH's client.")
        key = self._key_of(hop, label)

        def log_in(own: ExitStack) -> Link:
            jump, stream = self._pass_through(hop, own) if hop.via else (None, None)
            connection = Connection(stream or dial(hop.hostname, hop.port, label, self.timeout), label)
            own.callback(connection.close)
            connection.establish(hop.user, key, trust, self.timeout, self.silence)
            return Link(
                connection, replace(hop, pinned_key=connection.host_key, via=jump.hop if jump else None), own
            )

        if is_jump:
            return self._borrow(hop, trust, log_in, held)
        link = self._open(log_in)
        held.callback(link.close)
        return link

    def _pass_through(self, hop: Hop, held: ExitStack, retry: bool = True) -> tuple[Link, "Stream"]:
        """Returns the login to a hop's jump host, and a connection from there to the hop."""
        jump = self._jump(hop, held, by_ssh=False)
        try:
            return jump, jump.client.forward(hop.hostname, hop.port, self.timeout)
        except Unreachable:
            if retry and not jump.is_active():  # it died while it lay in the pool
                return self._pass_through(hop, held, retry=False)
            raise

    def _by_ssh(self, hop: Hop, label: str, held: ExitStack, settings: Settings, is_jump: bool) -> Link:
        """Returns a login that is always shared, since it may take seconds, or a touch of a security key."""
        from gpufleet.hosts.ssh.openssh import OpenSsh, users_socket

        trust, key = trust_in(hop, settings), self._key_of(hop, label)

        def log_in(own: ExitStack) -> Link:
            try:
                return by_the_route(own)
            except (KeyRefused, Unreachable) as failure:
                if not users_socket(settings):
                    raise
                own.close()
                return _second_try(lambda: by_users_login(own), failure)

        def by_users_login(own: ExitStack) -> Link:
            login = OpenSsh(hop, settings, trust, label, None)
            own.callback(login.close)
            login.join_users_login(is_jump, self.timeout, self.silence)
            return Link(login, replace(hop, pinned_key=login.host_key, client=login.client), own)

        def by_the_route(own: ExitStack) -> Link:
            jump = self._jump(hop, own, by_ssh=True) if hop.via else None
            through = jump.client if jump else None
            assert through is None or isinstance(through, OpenSsh)
            login = OpenSsh(hop, settings, trust, label, through)
            own.callback(login.close)
            login.establish(key, self.timeout, self.silence)
            shown = replace(
                hop, pinned_key=login.host_key, client=login.client, via=jump.hop if jump else None
            )
            return Link(login, shown, own)

        return self._borrow(hop, (trust, repr(settings)), log_in, held)

    def _jump(self, hop: Hop, held: ExitStack, by_ssh: bool) -> Link:
        """Returns the login to a hop's jump host. ssh can pass only through logins of its own."""
        jump = hop.via
        assert jump
        label = f"jump host {Route(jump).label}"
        try:
            if by_ssh:
                return _as_either_user(
                    jump, lambda each: self._by_ssh(each, label, held, settings_of(each), is_jump=True)
                )
            return self.reach(jump, label, held, is_jump=True)
        except HostError as error:
            raise type(error)(f"On the way to {Route(replace(hop, via=None)).label}: {error}") from error

    def _borrow(
        self, hop: Hop, basis: Hashable, log_in: Callable[[ExitStack], Link], held: ExitStack
    ) -> Link:
        # Whoever shares a login could have made the same one alone.
        way = [(each, each.name, self.keyring.get(each.key or "")) for each in Route(hop).hops]
        key = (*way, basis, os.environ.get("SSH_AUTH_SOCK"))
        return held.enter_context(_POOL.borrow(key, lambda: self._open(log_in)))

    def _open(self, log_in: Callable[[ExitStack], Link]) -> Link:
        with ExitStack() as own:
            return replace(log_in(own), held=own.pop_all())

    def _key_of(self, hop: Hop, label: str) -> str | None:
        if hop.key is not None and hop.key not in self.keyring:
            raise KeyRefused(f"{label}: the key {hop.key} for {hop.hostname} is not among the stack's keys.")
        return hop.key and self.keyring[hop.key]


def _as_either_user(hop: Hop, log_in: Callable[[Hop], Link]) -> Link:
    """Returns a hop's login, as its former user if it refuses the one that the system's ssh_config gives."""
    try:
        return log_in(hop)
    except KeyRefused as refusal:
        if not (user := hop.former_user):
            raise
        return _second_try(lambda: log_in(replace(hop, user=user, former_user=None)), refusal)


def _second_try(log_in: Callable[[], Link], failure: HostError) -> Link:
    """Returns the login that another way makes. If that only fails too, the first failure stands."""
    try:
        return log_in()
    except HostKeyChanged:
        raise
    except HostError:
        raise failure from None
