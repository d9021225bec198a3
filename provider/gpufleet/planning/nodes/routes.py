"""Works out the address at which a node is reached, and the host keys that are pinned for it."""

import ipaddress
from collections.abc import Iterable, Mapping
from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.access import Hop, Route, stack_key
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Account, Machine
from gpufleet.model.desired import HostFleet
from gpufleet.model.nodes import Node
from gpufleet.planning.nodes.launch_settings import keeps_direct_route, was_public


def cloud_route(machine: Machine, account: Account) -> Route | None:
    """Returns the route to a machine, or None while it has no address.

    A jump host, or an account without public addresses, reaches machines by their private ones, where the
    cloud has networks of the user's own.
    """
    address = machine.public_ip
    if capabilities(machine.ref.backend).networks:
        address = address if account.public_ips and not account.jump else machine.private_ip
        address = address or (machine.private_ip if machine.state == "running" else None)
    if not address:
        return None
    port = machine.ssh_port if address == machine.public_ip else 22
    return Route(Hop(address, machine.user, port, stack_key(machine.owner)), account.jump)


def at_present_address(route: Route, machine: Machine) -> Route:
    """Returns a stored route to the machine, whose public address changes when it is stopped and started."""
    if route.target and machine.public_ip and not route.jump:
        return replace(route, target=replace(route.target, hostname=machine.public_ip, port=machine.ssh_port))
    return route


def account_of(node: Node, account: Account) -> Account:
    """Returns the account as it reaches a cloud node that may have been launched with other settings."""
    jump = None if keeps_direct_route(node) else account.jump
    return replace(account, public_ips=was_public(node), jump=jump)


def known_pins(routes: Iterable[Route | None]) -> dict[str, str]:
    """Returns the host keys that the routes have pinned, jump hosts' included, by each host's identity."""
    hops = (hop for route in routes if route for hop in route.hops)
    return {Route(hop).identity: hop.pinned_key for hop in hops if hop.pinned_key}


def with_pins(route: Route, pins: Mapping[str, str]) -> Route:
    """Returns the route with the keys in `pins`, and no others, pinned for its host and its jump hosts."""
    return route.with_hops([replace(hop, pinned_key=pins.get(Route(hop).identity)) for hop in route.hops])


def with_earlier_users(route: Route, earlier: Route | None) -> Route:
    """Returns the route with no user changed by the system's ssh_config since `earlier` was deployed.

    The first release did not read that file. The target is left no second user to try, since its jobs are in
    one user's home.
    """
    users = {Route(hop).identity: hop.user for hop in earlier.hops} if earlier else {}
    hops = [
        replace(hop, user=hop.former_user, former_user=None)
        if hop.former_user and users.get(Route(hop).identity) == hop.former_user
        else hop
        for hop in route.hops
    ]
    return route.with_hops([replace(hop, former_user=None) for hop in hops[:1]] + hops[1:])


def with_earlier_pin(route: Route | None, earlier: Route | None) -> Route | None:
    """Returns the route to a cloud node, with the host key that an earlier route to the same machine saw."""
    if route and route.target and earlier and earlier.target and earlier.target.pinned_key:
        return with_pinned_key(route, earlier.target.pinned_key, earlier.target.verified)
    return route


def with_pinned_key(route: Route, key: str | None, verified: bool = False) -> Route:
    return replace(route, target=route.target and replace(route.target, pinned_key=key, verified=verified))


def is_pinned(route: Route | None) -> bool:
    return bool(route and route.target and route.target.pinned_key)


def internal_ip(node: Node, fleet: HostFleet, given: str | None) -> str | None:
    """Returns the address at which the other ranks of a job reach one of the user's own hosts.

    That is the given one, else one in the fleet's `network`, else the likeliest. Raises if the host lacks the
    address that was asked for.
    """
    if node.facts is None:
        return given
    addresses = [ipaddress.ip_address(text) for text in node.facts.addresses]
    where = f"fleets.{fleet.name}: {node.uid}"
    has = ", ".join(node.facts.addresses) or "only loopback"
    if given:
        wanted = ipaddress.ip_address(given)
        if wanted not in addresses and not wanted.is_loopback:
            raise GpufleetError(
                f"{where} has no address {given}. Set its internal_ip to one of its own: {has}."
            )
        return given
    if fleet.network:
        network = ipaddress.ip_network(fleet.network, strict=False)
        inside = [a for a in (*addresses, ipaddress.ip_address("127.0.0.1")) if a in network]
        if not inside:
            raise GpufleetError(
                f"{where} has no address in network {fleet.network}. "
                f"Set a network that holds one of its own: {has}."
            )
        return str(inside[0])
    likely = sorted(addresses, key=lambda a: (a.version, str(a) != node.hostname, not a.is_private))
    return str(likely[0]) if likely else "127.0.0.1"


def without_masters(route: Route) -> Route:
    """Returns the route with a login in place of each ControlMaster, on which ssh would check no host key.

    It is for a route that has not just been verified.
    """
    return route.with_hops(
        [replace(h, client="openssh") if h.client == "control-master" else h for h in route.hops]
    )
