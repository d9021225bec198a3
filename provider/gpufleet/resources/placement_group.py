"""Owns the placement group that a Launch made for a cluster."""

from dataclasses import dataclass

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds import teardown
from gpufleet.model.cloud import Account, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.resources.declared import declare, is_declared
from gpufleet.resources.support.base import Props, Provider, Resource
from gpufleet.resources.support.session import cloud_of


@dataclass(frozen=True)
class PlacementGroupArgs:
    owner: str
    account: Account
    group: Ref | None = None  # None in preview, until it is made
    timeouts: Timeouts = Timeouts()


class PlacementGroupProvider(Provider[PlacementGroupArgs]):
    args_type = PlacementGroupArgs

    def decide(self, old: Props[PlacementGroupArgs] | None, new: Props[PlacementGroupArgs]) -> dict[str, str]:
        declare("group", new.args.group)
        return {}

    def remove(self, old: Props[PlacementGroupArgs]) -> None:
        assert old.args.group
        # `destroy` leaves it to the final sweep: after a crash it may hold machines that have no Instance.
        if is_declared("up", old.args.owner) and not is_declared("group", old.args.group):
            teardown.delete_group(cloud_of(old.args.account), old.args.group, old.args.timeouts, SYSTEM_CLOCK)


class PlacementGroup(Resource, module="gpufleet", name="PlacementGroup"):
    """Its name comes from the group's id, so another group is another resource."""

    provider_type = PlacementGroupProvider
