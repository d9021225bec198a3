"""Keeps the shim on one node."""

from dataclasses import dataclass, replace

from gpufleet.hosts.probe import probe_host
from gpufleet.model.nodes import ProbeOk, holder
from gpufleet.planning.nodes.routes import with_earlier_pin
from gpufleet.resources.declared import declare, is_declared
from gpufleet.resources.support.base import Props, Provider, Resource, pack
from gpufleet.resources.support.shim_access import NodeHandle, clean_up, connect_shim


@dataclass(frozen=True)
class ShimArgs:
    address: NodeHandle
    install: bool = False  # the node answers, and its shim is missing, of another version or down


class ShimProvider(Provider[ShimArgs]):
    args_type = ShimArgs

    def decide(self, old: Props[ShimArgs] | None, new: Props[ShimArgs]) -> dict[str, str]:
        address = new.args.address
        declare("shim", address.owner, address.node, _home(address))
        if old is None or address.machine is None or self.is_other(old, new):
            return {}
        route = with_earlier_pin(address.route, old.args.address.route)
        return {"args": pack(replace(new.args, address=replace(address, route=route)))}

    def is_other(self, old: Props[ShimArgs], new: Props[ShimArgs]) -> bool:
        return _home(old.args.address) != _home(new.args.address)

    def has_work(self, old: Props[ShimArgs], new: Props[ShimArgs]) -> bool:
        return new.args.install or old.args.address != new.args.address or old.keys != new.keys

    def apply(self, old: Props[ShimArgs] | None, new: Props[ShimArgs]) -> None:
        address = new.args.address
        if new.args.install:
            with connect_shim(address, new.keys) as shim:
                shim.install(holder(address.owner, address.node))

    def remove(self, old: Props[ShimArgs]) -> None:
        address = old.args.address
        if is_declared("shim", address.owner, address.node, _home(address)):
            return
        clean_up(
            address, old.keys, "the shim", lambda shim: shim.uninstall(holder(address.owner, address.node))
        )

    def refresh(self, old: Props[ShimArgs]) -> dict[str, str]:
        """A host that doesn't answer is marked, never dropped."""
        address = old.args.address
        probe = address.route and probe_host(address.route, old.keys, address.timeouts.connect)
        state = "reachable" if isinstance(probe, ProbeOk) else "unreachable"
        return {} if state == old.raw.get("state", "reachable") else {"state": state}


def _home(address: NodeHandle) -> tuple[str, str | None]:
    """Each user of a host has a shim of their own."""
    target = address.route.target if address.route and not address.machine else None
    return address.place, target.user if target else None


class Shim(Resource, module="gpufleet", name="Shim"):
    provider_type = ShimProvider
