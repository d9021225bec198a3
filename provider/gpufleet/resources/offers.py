"""Decides which nodes the stack keeps, releases and buys. Its delete sweeps up whatever is left."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds import teardown
from gpufleet.clouds.catalog.search import reservation_warnings
from gpufleet.clouds.catalog.source import OfferSource
from gpufleet.clouds.errors import AccessDenied, CloudError
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.cloud import RETAIN_TAG, Account
from gpufleet.model.desired import DesiredState, Timeouts
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.capacity.regions import accounts_in_use, with_regions
from gpufleet.planning.capacity.termination import terminated_by_offers
from gpufleet.planning.jobs.plan import unschedulable_errors
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.planning.volumes.protection import missing_retain_tag
from gpufleet.resources.declared import is_declared
from gpufleet.resources.support.base import Props, Provider, Resource, log, pack
from gpufleet.resources.support.cleanup import sweep, terminate_nodes
from gpufleet.resources.support.observe import observe
from gpufleet.resources.support.regions import prune_regions, with_account_ids
from gpufleet.resources.support.session import Clouds, cloud_of
from gpufleet.resources.vacating import delete_unowned_groups, dropped_clusters


@dataclass(frozen=True)
class OffersArgs:
    owner: str
    wants: DesiredState
    fleet_envs: dict[str, str] = field(default_factory=dict)
    catalog: str | None = None


class OffersProvider(Provider[OffersArgs]):
    args_type = OffersArgs

    def decide(self, old: Props[OffersArgs] | None, new: Props[OffersArgs]) -> dict[str, str]:
        args, wants, clock = new.args, new.args.wants, SYSTEM_CLOCK
        if old and old.args.owner != args.owner:
            raise GpufleetError(
                "The stack's Claim was replaced, which would orphan its machines. Run without --replace."
            )
        previous = old.need("decision", CapacityPlan) if old else _first_decision(args)
        previous = prune_regions(previous, wants, args.owner)
        accounts = accounts_in_use(wants, previous)
        clouds = Clouds(accounts)
        shop = OfferSource(wants.accounts, Path(args.catalog) if args.catalog else None, clouds, clock)
        # The key of a jump host that left the configuration still leads to the nodes behind it.
        keys = {**(old.keys if old else {}), **new.keys}
        observation = observe(
            wants,
            previous,
            owner=args.owner,
            keys=keys,
            accounts=accounts,
            clouds=clouds,
            find_offer=shop.offer_of,
            clock=clock,
        )
        now = clock.now()
        decision = plan_capacity(
            CapacityInputs(wants, previous, observation, args.owner, args.fleet_envs, now), shop.search
        )
        if faults := unschedulable_errors(decision.unplaced):
            raise GpufleetError("\n".join([*faults, *decision.warnings]))
        endings = [
            warning
            for fleet in wants.cloud_fleets
            if fleet.name not in decision.orders
            for warning in reservation_warnings(fleet, wants.accounts, clouds, now)
        ]
        decision = replace(
            decision, warnings=tuple(dict.fromkeys([*decision.warnings, *endings, *shop.notes]))
        )
        return {"decision": pack(with_account_ids(with_regions(decision, wants, previous), previous))}

    def has_work(self, old: Props[OffersArgs], new: Props[OffersArgs]) -> bool:
        decision = new.need("decision", CapacityPlan)
        # `remove` gets only the outputs, so they must follow what it reads.
        return (
            bool(decision.orders or decision.leaving or decision.abandoned)
            or bool(missing_retain_tag(decision.volumes, decision.disks))
            or bool(dropped_clusters(old.need("decision", CapacityPlan), new.args.wants))
            or decision.territories != old.need("decision", CapacityPlan).territories
            or old.args.wants.timeouts != new.args.wants.timeouts
        )

    def apply(self, old: Props[OffersArgs] | None, new: Props[OffersArgs]) -> None:
        args, decision = new.args, new.need("decision", CapacityPlan)
        territories = (*decision.territories, *decision.abandoned)
        accounts = {territory.account.backend: territory.account for territory in territories}
        # First of all, or a `destroy` after a failed launch would sweep a volume that is to be retained.
        for disk in missing_retain_tag(decision.volumes, decision.disks):
            cloud = cloud_of(accounts[disk.ref.backend])
            with_retries(partial(cloud.retag_disk, disk.ref, {RETAIN_TAG: "true"}, []), SYSTEM_CLOCK)
        keys = {**(old.keys if old else {}), **new.keys}
        ended = terminated_by_offers(decision, args.wants)
        terminate_nodes(
            ended, args.owner, accounts, keys, args.wants.timeouts, wait=bool(decision.release_first)
        )
        _in_each_region(sweep, decision.abandoned, args)
        if old:
            delete_unowned_groups(old.need("decision", CapacityPlan), decision, args.wants, args.owner)
            _in_each_region(_tidy, decision.territories, args)

    def remove(self, old: Props[OffersArgs]) -> None:
        if not is_declared("up", old.args.owner):
            _in_each_region(sweep, old.need("decision", CapacityPlan).territories, old.args)


def _first_decision(args: OffersArgs) -> CapacityPlan:
    """`--replace` hides the last decision. Unless we find the machines again, a launch would end them."""
    if not (is_declared("earlier claim", args.owner) and args.wants.cloud_fleets):
        return CapacityPlan()

    def has_machines(cloud: Cloud, region: str) -> bool:
        with suppress(AccessDenied):  # then nothing was bought there
            return not all(
                map(has_ended, with_retries(partial(cloud.machines, region, args.owner), SYSTEM_CLOCK))
            )
        return False

    territories = []
    for account in args.wants.accounts:
        cloud = cloud_of(account)
        regions = account.regions or with_retries(cloud.regions, SYSTEM_CLOCK)
        used = tuple(compress(regions, in_parallel(partial(has_machines, cloud), regions)))
        territories.append(AccountRegions(account, used))
    return CapacityPlan(territories=tuple(territories))


def _in_each_region(
    work: Callable[[Account, str, str, Timeouts], None],
    territories: Sequence[AccountRegions],
    args: OffersArgs,
) -> None:
    sites = [(territory.account, region) for territory in territories for region in territory.regions]
    in_parallel(lambda site: work(*site, args.owner, args.wants.timeouts), sites)


def _tidy(account: Account, region: str, owner: str, timeouts: Timeouts) -> None:
    """Before the launches, which may need the quota that a preempted node's address holds."""
    try:
        for thing in teardown.release_unused_addresses(
            cloud_of(account), region, owner, timeouts, SYSTEM_CLOCK
        ):
            log(f"Removed unused {thing} in {region}")
    except CloudError as error:
        log(f"warning: could not check for unused addresses in {region}: {error}")


class Offers(Resource, module="gpufleet", name="Offers"):
    provider_type = OffersProvider
