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
from gpufleet.clouds.catalog.source import Shop
from gpufleet.clouds.errors import AccessDenied, CloudError
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import patiently
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import Decision, Territory
from gpufleet.model.cloud import RETAIN_TAG, Account
from gpufleet.model.desired import Timeouts, Wants
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.plan import Situation, decide
from gpufleet.planning.capacity.regions import accounts_in_use, with_territories
from gpufleet.planning.capacity.termination import ended_by_offers
from gpufleet.planning.jobs.plan import unschedulable_errors
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.planning.volumes.protection import unprotected
from gpufleet.resources.declared import is_declared
from gpufleet.resources.support.base import Props, Provider, Resource, pack, say
from gpufleet.resources.support.cleanup import end_nodes, sweep
from gpufleet.resources.support.observe import observe
from gpufleet.resources.support.regions import settled, stamped
from gpufleet.resources.support.session import Clouds, cloud_of
from gpufleet.resources.vacating import delete_unowned_groups, dropped_clusters


@dataclass(frozen=True)
class OffersArgs:
    owner: str
    wants: Wants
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
        previous = old.need("decision", Decision) if old else _first_decision(args)
        previous = settled(previous, wants, args.owner)
        accounts = accounts_in_use(wants, previous)
        clouds = Clouds(accounts)
        shop = Shop(wants.accounts, Path(args.catalog) if args.catalog else None, clouds, clock)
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
        decision = decide(
            Situation(wants, previous, observation, args.owner, args.fleet_envs, now), shop.search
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
        return {"decision": pack(stamped(with_territories(decision, wants, previous), previous))}

    def has_work(self, old: Props[OffersArgs], new: Props[OffersArgs]) -> bool:
        decision = new.need("decision", Decision)
        # `remove` gets only the outputs, so they must follow what it reads.
        return (
            bool(decision.orders or decision.leaving or decision.abandoned)
            or bool(unprotected(decision.volumes, decision.disks))
            or bool(dropped_clusters(old.need("decision", Decision), new.args.wants))
            or decision.territories != old.need("decision", Decision).territories
            or old.args.wants.timeouts != new.args.wants.timeouts
        )

    def apply(self, old: Props[OffersArgs] | None, new: Props[OffersArgs]) -> None:
        args, decision = new.args, new.need("decision", Decision)
        territories = (*decision.territories, *decision.abandoned)
        accounts = {territory.account.backend: territory.account for territory in territories}
        # First of all, or a `destroy` after a failed launch would sweep a volume that is to be retained.
        for disk in unprotected(decision.volumes, decision.disks):
            cloud = cloud_of(accounts[disk.ref.backend])
            patiently(partial(cloud.retag_disk, disk.ref, {RETAIN_TAG: "true"}, []), SYSTEM_CLOCK)
        keys = {**(old.keys if old else {}), **new.keys}
        ended = ended_by_offers(decision, args.wants)
        end_nodes(ended, args.owner, accounts, keys, args.wants.timeouts, wait=bool(decision.release_first))
        _in_each_region(sweep, decision.abandoned, args)
        if old:
            delete_unowned_groups(old.need("decision", Decision), decision, args.wants, args.owner)
            _in_each_region(_tidy, decision.territories, args)

    def remove(self, old: Props[OffersArgs]) -> None:
        if not is_declared("up", old.args.owner):
            _in_each_region(sweep, old.need("decision", Decision).territories, old.args)


def _first_decision(args: OffersArgs) -> Decision:
    """`--replace` hides the last decision. Unless we find the machines again, a launch would end them."""
    if not (is_declared("earlier claim", args.owner) and args.wants.cloud_fleets):
        return Decision()

    def has_machines(cloud: Cloud, region: str) -> bool:
        with suppress(AccessDenied):  # then nothing was bought there
            return not all(
                map(has_ended, patiently(partial(cloud.machines, region, args.owner), SYSTEM_CLOCK))
            )
        return False

    territories = []
    for account in args.wants.accounts:
        cloud = cloud_of(account)
        regions = account.regions or patiently(cloud.regions, SYSTEM_CLOCK)
        used = tuple(compress(regions, in_parallel(partial(has_machines, cloud), regions)))
        territories.append(Territory(account, used))
    return Decision(territories=tuple(territories))


def _in_each_region(
    work: Callable[[Account, str, str, Timeouts], None], territories: Sequence[Territory], args: OffersArgs
) -> None:
    sites = [(territory.account, region) for territory in territories for region in territory.regions]
    in_parallel(lambda site: work(*site, args.owner, args.wants.timeouts), sites)


def _tidy(account: Account, region: str, owner: str, timeouts: Timeouts) -> None:
    """Before the launches, which may need the quota that a preempted node's address holds."""
    try:
        for thing in teardown.tidy(cloud_of(account), region, owner, timeouts, SYSTEM_CLOCK):
            say(f"Removed unused {thing} in {region}")
    except CloudError as error:
        say(f"warning: could not check for unused addresses in {region}: {error}")


class Offers(Resource, module="gpufleet", name="Offers"):
    provider_type = OffersProvider
