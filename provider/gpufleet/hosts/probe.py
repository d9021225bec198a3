"""Asks many hosts for their reports at once. It changes nothing on them."""

from collections.abc import Iterable

from gpufleet.hosts.connect import OpenTransport, open_transport
from gpufleet.hosts.errors import HostError, HostKeyChanged, KeyRefused, Unreachable
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.access import Keyring, Route
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk, Probes
from gpufleet.parallel import in_parallel


def probe_host(
    route: Route, keyring: Keyring, timeout: float, connect: OpenTransport = open_transport
) -> ProbeOk | ProbeFailed:
    """Returns the host's report, or why it gave none."""
    try:
        with connect(route, keyring, timeout) as transport:
            return ProbeOk(ShimClient(transport).observe(), transport.route)
    except (KeyRefused, HostKeyChanged) as error:
        return ProbeFailed(str(error), locked_out=True, key_changed=isinstance(error, HostKeyChanged))
    except HostError as error:
        return ProbeFailed(str(error), broken=not isinstance(error, Unreachable))


def probe_hosts(
    nodes: Iterable[Node], keyring: Keyring, timeout: float, connect: OpenTransport = open_transport
) -> Probes:
    """Probes all the nodes that have an address and a shim, and are not stopped."""
    routes = {node.uid: node.route for node in nodes if node.route and not node.bare and not node.stopped}
    probes = in_parallel(lambda route: probe_host(route, keyring, timeout, connect), routes.values())
    return dict(zip(routes, probes, strict=True))
