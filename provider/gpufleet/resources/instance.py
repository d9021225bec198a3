"""Owns one machine that a Launch bought. Its delete terminates the machine."""

from dataclasses import dataclass

from gpufleet.clouds import teardown
from gpufleet.model.cloud import Account, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.resources.support.base import Props, Provider, Resource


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
        self.session.declared.machines.add(new.args.machine)
        return {}

    def needs_replacing(self, old: Props[InstanceArgs], new: Props[InstanceArgs]) -> bool:
        return (old.args.machine and old.args.machine.id) != (new.args.machine and new.args.machine.id)

    def remove(self, old: Props[InstanceArgs]) -> None:
        args = old.args
        assert args.machine
        self.session.deleted_nodes.add((args.owner, args.node, args.machine))
        if args.machine in self.session.declared.machines or args.machine in self.session.terminated:
            return
        cloud = self.session.cloud(args.account)
        teardown.terminate(cloud, {args.machine: args.node}, args.timeouts, wait=False)

    def refresh(self, old: Props[InstanceArgs]) -> dict[str, str] | None:
        # It stays in state even when it has ended, so that the next `up` removes what hung on it.
        args = old.args
        assert args.machine
        machine = self.session.find_machine(args.account, args.owner, args.machine, cached=True)
        state = machine.state if machine else "terminated"
        return {} if state == old.raw.get("state", "running") else {"state": state}


class Instance(Resource, module="gpufleet", name="Instance"):
    provider_type = InstanceProvider
