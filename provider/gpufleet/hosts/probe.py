"""Asks many hosts for their reports at once. It changes nothing on them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import HostError, HostKeyChanged, KeyRefused, Unreachable
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.access import Keyring, Route
from gpufleet.model.nodes import Answer, Node, Sightings, Silence

MOST_AT_ONCE = 64


def sight(route: Route, keyring: Keyring, timeout: float) -> Answer | Silence:
    try:
        with open_transport(route, keyring, timeout) as transport:
            return Answer(ShimClient(transport).observe(), transport.route)
    except (KeyRefused, HostKeyChanged) as error:
        return Silence(str(error), locked_out=True)
    except HostError as error:
        return Silence(str(error), broken=not isinstance(error, Unreachable))


def survey(nodes: Iterable[Node], keyring: Keyring, timeout: float) -> Sightings:
    routes = {node.place: node.route for node in nodes if node.route and not node.bare and not node.stopped}
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        return dict(
            zip(routes, pool.map(lambda route: sight(route, keyring, timeout), routes.values()), strict=True)
        )
