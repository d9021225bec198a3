"""The names and pinned keys of users' own hosts."""

from dataclasses import replace

from gpufleet.model.access import Hop, Route
from gpufleet.model.desired import HostFleet, OwnHost
from gpufleet.planning.nodes.discovery import own_nodes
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
