"""Names and addresses of users' own hosts."""

from dataclasses import replace

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.model.access import Hop, Route
from gpufleet.model.desired import HostFleet, OwnHost
from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.nodes import Node
from gpufleet.planning.jobs.snapshot import total_blocks
from gpufleet.planning.nodes.discovery import own_nodes
from gpufleet.planning.nodes.routes import internal_ip
from gpufleet.spec import UNKNOWN


def route(hostname, port=22, jump=None):
    return Route(Hop(hostname, "me", port), jump and Hop(jump, "me"))


def named(routes, previous=()):
    return own_nodes(HostFleet("lab", tuple(map(OwnHost, routes))), previous)


def test_a_host_is_its_address_port_and_route():
    routes = [route("a"), route("a", 2222), route("a", jump="gate")]
    first = named(routes)
    assert [node.name for node in first] == ["lab-0", "lab-1", "lab-2"]
    assert [node.name for node in named([routes[2], route("b"), route("A")], first)] == [
        "lab-2",
        "lab-3",
        "lab-0",
    ]


def test_pinned_keys_follow_the_host_and_its_jump():
    (old,) = named([route("a", jump="gate")])
    seen = Route(replace(old.route.target, pinned_key="A"), replace(old.route.jump, pinned_key="GATE"))
    new, kept = named([route("b", jump="gate"), route("a", jump="gate")], [replace(old, route=seen)])
    assert (kept.route, new.route.target.pinned_key, new.route.jump.pinned_key) == (seen, None, "GATE")


def test_an_unknown_address_stands_for_the_host_that_is_missing():
    first = named([route("a"), route("b")])
    unknown, other, extra = named([route(UNKNOWN), route("b"), route(UNKNOWN)], first)
    assert (unknown.name, unknown.uid, other.name, extra.name) == ("lab-0", "a:22", "lab-1", "lab-2")


HOST = Node(
    "lab-0",
    "lab",
    route=route("gpu1"),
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


def test_a_host_that_does_not_divide_is_named_with_both_counts():
    with pytest.raises(GpufleetError, match="gpu1:22: 6 CPUs and 0 GPUs cannot be split into 4"):
        total_blocks(replace(HOST, blocks=4))
