"""Opens the transport that a route calls for."""

from collections.abc import Callable

from gpufleet.hosts.transport import LocalTransport, Transport
from gpufleet.model.access import Keyring, Route

OpenTransport = Callable[[Route, Keyring, float], Transport]


def open_transport(route: Route, keyring: Keyring, timeout: float = 30) -> Transport:
    """Connects and logs in, with `timeout` seconds for each hop. Raises a HostError."""
    if route.target is None:
        return LocalTransport()
    from gpufleet.hosts.ssh.transport import SshTransport

    return SshTransport(route, keyring, timeout)
