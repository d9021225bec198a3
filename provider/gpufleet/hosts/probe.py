"""Asks many hosts for their reports at once. It changes nothing on them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import HostError, HostKeyChanged, KeyRefused, Unreachable
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.access import Keyring, Route
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk, Probes

MOST_AT_ONCE = 64


def probe_host(route: Route, keyring: Keyring, timeout: float) -> ProbeOk | ProbeFailed:
    try:
        with open_transport(route, keyring, timeout) as transport:
            return ProbeOk(ShimClient(transport).observe(), transport.route)
    except (KeyRefused, HostKeyChanged) as error:
        return ProbeFailed(str(error), locked_out=True)
    except HostError as error:
        return ProbeFailed(str(error), broken=not isinstance(error, Unreachable))


def probe_hosts(nodes: Iterable[Node], keyring: Keyring, timeout: float) -> Probes:
    routes = {node.uid: node.route for node in nodes if node.route and not node.bare and not node.stopped}
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        return dict(
            zip(
                routes,
                pool.map(lambda route: probe_host(route, keyring, timeout), routes.values()),
                strict=True,
            )
        )
