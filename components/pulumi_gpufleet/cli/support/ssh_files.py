"""The private folder in which OpenSSH finds a stack's keys."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import platformdirs

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError
from gpufleet.model.access import Route
from gpufleet.parallel import in_parallel
from gpufleet.views.status import DeployedFleets
from pulumi_gpufleet.cli.support.destinations import Target
from pulumi_gpufleet.cli.support.terminal import warn


def folder_of(estate: DeployedFleets) -> Path:
    return platformdirs.user_state_path("gpufleet") / "ssh" / estate.owner


def config_text(estate: DeployedFleets, targets: Sequence[Target]) -> str:
    from gpufleet.hosts.ssh.write_config import write_ssh_config

    routes = dict(zip((target.node.name for target in targets), in_parallel(_pinned, targets), strict=True))
    return write_ssh_config(folder_of(estate), routes, estate.keyring)


def config_file(target: Target) -> Path:
    """Named after its text, so that sessions never overwrite each other's."""
    text = config_text(target.estate, [target])
    return _keep(target.estate, f"config-{_digest(text)}", text)


def _pinned(target: Target) -> Route:
    """No deploy connects to a node with `shim: false`, so its host key is pinned here, at first contact."""
    from gpufleet.hosts.ssh.keys import fingerprint
    from gpufleet.hosts.ssh.known_hosts import trust_in
    from gpufleet.model.codec import decode, encode
    from gpufleet.planning.nodes.routes import with_earlier_pin

    route = target.route
    if all(trust_in(hop).keys for hop in (route.target, route.jump) if hop):
        return route
    file = folder_of(target.estate) / f"pin-{_digest(target.node.uid)}"
    if file.exists():
        first = decode(file.read_bytes(), Route)
    else:
        try:
            with target.connect() as transport:
                first = transport.route
        except HostError as error:
            warn(f"the host key of {target.node.name} is not known, so ssh will refuse it: {error}")
            return route
        _keep(target.estate, file.name, encode(first))
        key = fingerprint((first.target and first.target.pinned_key) or "")
        warn(f"first contact with {target.node.name}: its host key {key} is trusted from now on.")
    if route.jump and first.jump and Route(route.jump).identity == Route(first.jump).identity:
        route = replace(
            route, jump=replace(route.jump, pinned_key=route.jump.pinned_key or first.jump.pinned_key)
        )
    return with_earlier_pin(route, first) or route


def _keep(estate: DeployedFleets, name: str, text: str) -> Path:
    path = folder_of(estate) / name
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.touch(0o600)
            path.write_text(text)
    except OSError as error:
        raise GpufleetError(f"Cannot write {path}: {error.strerror}.") from error
    return path


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
