"""Owns one machine that a Launch bought."""

from dataclasses import dataclass

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds import teardown
from gpufleet.model.cloud import Account, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.resources.declared import declare, is_declared
from gpufleet.resources.support.base import Props, Provider, Resource
from gpufleet.resources.support.session import cloud_of, find_machine


@dataclass(frozen=True)
class InstanceArgs:
    owner: str
    node: str
    account: Account
    machine: Ref | None = None  # None in preview, until it is bought
    timeouts: Timeouts = Timeouts()


class InstanceProvider(Provider[InstanceArgs]):
    args_type = InstanceArgs

    def decide(self, old: Props[InstanceArgs] | None, new: Props[InstanceArgs]) -> dict[str, str]:
        declare("instance", new.args.machine)
        return {}

    def is_other(self, old: Props[InstanceArgs], new: Props[InstanceArgs]) -> bool:
        return (old.args.machine and old.args.machine.id) != (new.args.machine and new.args.machine.id)

    def remove(self, old: Props[InstanceArgs]) -> None:
        args = old.args
        assert args.machine
        if is_declared("instance", args.machine):
            return
        cloud = cloud_of(args.account)
        teardown.terminate(cloud, [args.machine], [args.node], args.timeouts, SYSTEM_CLOCK, wait=False)

    def refresh(self, old: Props[InstanceArgs]) -> dict[str, str] | None:
        # It stays in state even when it has ended, so that the next `up` removes what hung on it.
        args = old.args
        assert args.machine
        machine = find_machine(args.account, args.owner, args.machine, recent=True)
        state = machine.state if machine else "terminated"
        return {} if state == old.raw.get("state", "running") else {"state": state}


class Instance(Resource, module="gpufleet", name="Instance"):
    provider_type = InstanceProvider
