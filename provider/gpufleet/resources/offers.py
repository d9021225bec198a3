"""Plans which nodes the stack keeps, releases and buys. Its delete sweeps up whatever is left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpufleet.clouds import teardown
from gpufleet.clouds.catalog.search import reservation_warnings
from gpufleet.clouds.catalog.source import OfferSource
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.cloud import RETAIN_TAG, Account
from gpufleet.model.desired import DesiredState, Timeouts
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.capacity.regions import accounts_in_use, with_regions
from gpufleet.planning.capacity.termination import (
    dropped_clusters,
    fleets_with_unowned_groups,
    terminated_by_offers,
)
from gpufleet.planning.jobs.plan import unschedulable_errors
from gpufleet.planning.volumes.protection import missing_retain_tag
from gpufleet.resources.support.base import Props, Provider, Resource, keys_of, pack
from gpufleet.resources.support.cleanup import release_unused_addresses, sweep, terminate_nodes
from gpufleet.resources.support.observe import observe
from gpufleet.resources.support.regions import find_regions_in_use, prune_regions, with_account_ids
from gpufleet.resources.support.session import Session


@dataclass(frozen=True)
class OffersArgs:
    owner: str
    wants: DesiredState
    fleet_envs: dict[str, str] = field(default_factory=dict)
    catalog: str | None = None


class OffersProvider(Provider[OffersArgs]):
    """Makes the CapacityPlan. It is stored as `decision`, and is all that the next one knows of the past."""

    args_type = OffersArgs

    def decide(self, old: Props[OffersArgs] | None, new: Props[OffersArgs]) -> dict[str, str]:
        session, args, desired = self.session, new.args, new.args.wants
        if old and old.args.owner != args.owner:
            raise GpufleetError(
                "The stack's Claim was replaced, which would orphan its machines. Run without --replace."
            )
        previous = old.need("decision", CapacityPlan) if old else _plan_before_first(session, args)
        previous = prune_regions(session, previous, desired, args.owner)
        accounts = accounts_in_use(desired, previous)
        clouds = session.clouds(accounts)
        catalog = Path(args.catalog) if args.catalog else None
        offers = OfferSource(desired.accounts, catalog, clouds, session.clock)
        observation = observe(
            session,
            desired,
            previous,
            owner=args.owner,
            keys=keys_of(old, new),
            accounts=accounts,
            find_offer=offers.offer_of,
        )
        # Here too, since a volume with no zone yet has no resource to declare it.
        session.declared.add_volumes(args.owner, desired.volumes)
        now = session.clock.now()
        inputs = CapacityInputs(desired, previous, observation, args.owner, args.fleet_envs, now)
        plan = plan_capacity(inputs, offers.search)
        if errors := unschedulable_errors(plan.unplaced):
            raise GpufleetError("\n".join([*errors, *plan.warnings]))
        expiring = [
            warning
            for fleet in desired.cloud_fleets
            if fleet.name not in plan.orders
            for warning in reservation_warnings(fleet, desired.accounts, clouds, now)
        ]
        plan = replace(plan, warnings=tuple(dict.fromkeys([*plan.warnings, *expiring, *offers.notes])))
        return {"decision": pack(with_account_ids(session, with_regions(plan, desired, previous), previous))}

    def has_work(self, old: Props[OffersArgs], new: Props[OffersArgs]) -> bool:
        plan, previous = new.need("decision", CapacityPlan), old.need("decision", CapacityPlan)
        return (
            bool(plan.orders or plan.leaving or plan.abandoned)
            or bool(missing_retain_tag(plan.volumes, plan.disks))
            or bool(dropped_clusters(previous, new.args.wants))
            # `remove` gets only the outputs, so they must follow what it reads.
            or plan.territories != previous.territories
            or old.args.wants.timeouts != new.args.wants.timeouts
        )

    def apply(self, old: Props[OffersArgs] | None, new: Props[OffersArgs]) -> None:
        session, args, plan = self.session, new.args, new.need("decision", CapacityPlan)
        accounts = {entry.account.backend: entry.account for entry in (*plan.territories, *plan.abandoned)}
        # First of all, or a `destroy` after a failed launch would sweep a volume that is to be retained.
        for disk in missing_retain_tag(plan.volumes, plan.disks):
            session.cloud(accounts[disk.ref.backend]).retag_disk(disk.ref, {RETAIN_TAG: "true"}, [])
        nodes, wait = terminated_by_offers(plan, args.wants), bool(plan.release_first)
        terminate_nodes(session, nodes, args.owner, accounts, keys_of(old, new), args.wants.timeouts, wait)
        self._in_each_region(sweep, plan.abandoned, args)
        if old:
            _delete_unowned_groups(session, old.need("decision", CapacityPlan), plan, args)
            # Before the launches, which may need the quota that a preempted node's address holds.
            self._in_each_region(release_unused_addresses, plan.territories, args)

    def remove(self, old: Props[OffersArgs]) -> None:
        if old.args.owner not in self.session.declared.owners:
            self._in_each_region(sweep, old.need("decision", CapacityPlan).territories, old.args)

    def _in_each_region(
        self,
        action: Callable[[Session, Account, str, str, Timeouts], None],
        regions: Sequence[AccountRegions],
        args: OffersArgs,
    ) -> None:
        pairs = [(entry.account, region) for entry in regions for region in entry.regions]
        in_parallel(lambda pair: action(self.session, *pair, args.owner, args.wants.timeouts), pairs)


def _plan_before_first(session: Session, args: OffersArgs) -> CapacityPlan:
    """Returns what stands for the previous plan where none is stored.

    `--replace` hides the stored one. Unless we find the machines again, a launch would terminate them.
    """
    if not (args.owner in session.declared.existing_claims and args.wants.cloud_fleets):
        return CapacityPlan()
    regions = (find_regions_in_use(session, account, args.owner) for account in args.wants.accounts)
    return CapacityPlan(territories=tuple(regions))


def _delete_unowned_groups(
    session: Session, previous: CapacityPlan, plan: CapacityPlan, args: OffersArgs
) -> None:
    """Deletes the placement groups that an interrupted launch made for clusters that were since removed."""
    fleets = fleets_with_unowned_groups(previous, plan, args.wants)
    for entry in plan.territories if fleets else ():
        cloud = session.cloud(entry.account)
        for region in entry.regions:
            for group in cloud.groups(region, args.owner):
                if group.owner == args.owner and group.fleet in fleets:
                    teardown.delete_group(cloud, group.ref, args.wants.timeouts)


class Offers(Resource, module="gpufleet", name="Offers"):
    provider_type = OffersProvider
