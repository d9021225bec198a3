"""Lists the settings that act only at a machine's launch, and compares a node's with today's.

Every other key of a backend or a cloud fleet acts in place, or is in the spec (offers/filter.py).
"""

import hashlib
from collections.abc import Callable

from gpufleet.model.backends import identity_key
from gpufleet.model.cloud import Account, LaunchSettings, Network
from gpufleet.model.desired import CloudFleet
from gpufleet.model.nodes import Node
from gpufleet.spec.unknown import holds_unknown

_JUMP = "proxy_jump"  # it acts in place, and is noted only for the route to an outdated node
_IN_PLACE = ("regions", "tags", "ssh_cidrs", "prices", _JUMP)
_SUBNETS, _CLUSTER_SUBNETS = "network.subnets", "network.cluster_subnets"


def launch_settings(account: Account, fleet: CloudFleet | None, region: str) -> LaunchSettings:
    """Returns the settings that a machine of this fleet is launched with, by the names that users write.

    What is unset is left out, so neither a new key nor a new built-in default makes a node outdated.
    """
    # A managed network's ids are ours, and a preview may not know them.
    network = Network() if account.managed_network else (account.networks or {}).get(region, Network())
    settings = {
        "image": account.image(region, fleet.images if fleet else {}),
        "kms_key": account.kms_key(region),
        "startup_script": script_digest(account.script(fleet.startup_script if fleet else None)),
        "user": account.user,
        "public_ips": None if account.public_ips else "false",
        "network": "managed" if account.managed_network else None,
        _SUBNETS: " ".join(network.subnets),
        "network.security_groups": " ".join(sorted(set(network.security_groups))),
        _CLUSTER_SUBNETS: " ".join(network.cluster_subnets) if fleet and fleet.cluster else None,
        "resource_group": account.options.get("resource_group"),
        identity_key(account.backend): _node_identity(account, fleet),
        _JUMP: "true" if account.jump else None,
    }
    return {name: value for name, value in settings.items() if value}


def script_digest(script: str) -> str:
    """Returns what stands for a startup script in a node's settings, or "" for no script."""
    return script and hashlib.sha256(script.encode(errors="replace")).hexdigest()[:16]


def outdated_settings(node: Node, account: Account, fleet: CloudFleet | None) -> tuple[str, ...]:
    """Returns the settings in which the node differs from a machine that would be launched today.

    One that a preview does not know yet counts as unchanged.
    """
    machine, then = node.machine, node.launched_with
    if machine is None or then is None:
        return ()
    now = launch_settings(account, fleet, machine.ref.region)
    identity = identity_key(account.backend)
    if machine.state == "running" and not machine.node_identity:
        # A node from a release that kept no settings is assumed to have today's fleet's.
        then = {name: value for name, value in then.items() if name != identity}
    subnets_then, subnets_now = (settings.get(_SUBNETS, "").split() for settings in (then, now))
    gpus = node.offer.shape.gpus if node.offer else ()
    # The edits that leave this machine as a new one could be.
    is_unaffected: dict[str, Callable[[], bool]] = {
        "image": lambda: any(gpu.vendor == "google" for gpu in gpus),  # a TPU has its own runtime
        "user": lambda: machine.user == now.get("user"),
        _SUBNETS: lambda: (machine.subnet or next(iter(subnets_then), None)) in subnets_now,
        _CLUSTER_SUBNETS: lambda: (
            not node.cluster or set() < _words(then, _CLUSTER_SUBNETS) <= _words(now, _CLUSTER_SUBNETS)
        ),
        _JUMP: lambda: True,
    }
    unknown = {*unknown_settings(account, fleet)}
    if "regions" in account.unknown_keys:  # ids that name no region belong to the one in `regions`
        unknown.add("network")
    names = [
        name
        for name in sorted({*then, *now})
        if then.get(name) != now.get(name) and _key_of(name) not in unknown
        if not (name in is_unaffected and is_unaffected[name]())
    ]
    return tuple(name for name in names if name == _key_of(name) or _key_of(name) not in names)


def unknown_settings(account: Account, fleet: CloudFleet | None) -> list[str]:
    """Returns the keys that could make nodes outdated, once this preview's unknown values are known."""
    own = _fleet_settings(account, fleet)
    keys = [key for key in account.unknown_keys if key not in _IN_PLACE and own.get(key) is None]
    return [*keys, *(key for key, value in own.items() if holds_unknown(value))]


def where_written(name: str, account: Account, fleet: CloudFleet) -> str:
    """Returns the entry of the configuration in which a setting is written, or may have been."""
    in_backend, in_fleet = f"backends.{account.backend}", f"fleets.{fleet.name}"
    own = _fleet_settings(account, fleet)
    if name not in own:
        return in_backend
    if own[name] is not None:
        return in_fleet
    backend_has_it = {"image": account.images, "startup_script": account.startup_script}
    return in_backend if backend_has_it.get(name, account.node_identity) else f"{in_backend} or {in_fleet}"


def was_public(node: Node) -> bool:
    """Returns whether the node was launched with a public address."""
    return "public_ips" not in (node.launched_with or {})


def keeps_direct_route(node: Node) -> bool:
    """Returns whether the node was reached with no jump host, in a network that today's may not reach."""
    had_jump = node.route.jump if node.route else _JUMP in (node.launched_with or {})
    return not had_jump and is_in_other_network(node)


def is_in_managed_network(node: Node) -> bool:
    return (node.launched_with or {}).get("network") == "managed"


def is_in_other_network(node: Node) -> bool:
    """Returns whether the node is outdated in a setting that decides how it can be reached."""
    return any(_key_of(name) in ("network", "public_ips") for name in node.outdated)


def _fleet_settings(account: Account, fleet: CloudFleet | None) -> dict[str, object]:
    """Returns the settings in which a fleet beats its backend, with None for those that it leaves."""
    fleet = fleet or CloudFleet("")
    return {
        "image": fleet.images or None,
        "startup_script": fleet.startup_script,
        identity_key(account.backend): fleet.node_identities.get(account.backend),
    }


def _node_identity(account: Account, fleet: CloudFleet | None) -> str:
    return (fleet.node_identities if fleet else {}).get(account.backend, account.node_identity)


def _key_of(name: str) -> str:
    """Returns the key of the backend under which a setting is written."""
    return name.partition(".")[0]


def _words(settings: LaunchSettings, name: str) -> set[str]:
    return set(settings.get(name, "").split())
