"""The internal addresses of users' own hosts."""

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.model.access import Hop, Route
from gpufleet.model.desired import HostFleet
from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.nodes import Node
from gpufleet.planning.nodes.routes import internal_ip

HOST = Node(
    "lab-0",
    "lab",
    route=Route(Hop("gpu1", "me")),
    facts=HostFacts(Shape(6, 1024), (), ("100.200.0.1", "10.0.0.5", "10.1.0.5")),
)


@pytest.mark.parametrize(
    ("network", "given", "found"),
    [(None, None, "10.0.0.5"), ("10.1.0.9/16", None, "10.1.0.5"), (None, "10.1.0.5", "10.1.0.5")],
)
def test_the_internal_address_is_given_or_found(network, given, found):
    assert internal_ip(HOST, HostFleet("lab", (), network=network), given) == found


@pytest.mark.parametrize(("network", "given"), [("10.2.0.0/16", None), (None, "10.0.0.6")])
def test_an_address_that_the_host_lacks_is_an_error_that_lists_its_own(network, given):
    with pytest.raises(
        GpufleetError, match=rf"fleets.lab: gpu1:22 has no address.*{network or given}.*10.1.0.5"
    ):
        internal_ip(HOST, HostFleet("lab", (), network=network), given)
