"""Owns the placement group that a Launch made for a cluster."""

from dataclasses import dataclass

from gpufleet.clouds import teardown
from gpufleet.model.cloud import Account, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.resources.support.base import Props, Provider, Resource


@dataclass(frozen=True)
class PlacementGroupArgs:
    owner: str
    account: Account
    group: Ref | None = None  # None in preview, until it is made
    timeouts: Timeouts = Timeouts()


class PlacementGroupProvider(Provider[PlacementGroupArgs]):
    args_type = PlacementGroupArgs

    def decide(self, old: Props[PlacementGroupArgs] | None, new: Props[PlacementGroupArgs]) -> dict[str, str]:
        self.session.declared.groups.add(new.args.group)
        return {}

    def remove(self, old: Props[PlacementGroupArgs]) -> None:
        args, declared = old.args, self.session.declared
        assert args.group
        # `destroy` leaves it to the final sweep: after a crash it may hold machines that have no Instance.
        if args.owner in declared.owners and args.group not in declared.groups:
            teardown.delete_group(self.session.cloud(args.account), args.group, args.timeouts)


class PlacementGroup(Resource, module="gpufleet", name="PlacementGroup"):
    """A placement group. Its name comes from the group's id, so another group is another resource."""

    provider_type = PlacementGroupProvider
