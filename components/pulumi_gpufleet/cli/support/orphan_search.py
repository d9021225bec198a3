"""Finds orphans in the clouds, and deletes them when that is safe."""

from collections.abc import Sequence
from pathlib import Path

from gpufleet.clouds import teardown
from gpufleet.clouds.catalog.source import OfferSource
from gpufleet.clouds.disks import delete_disk
from gpufleet.clouds.errors import InUse
from gpufleet.clouds.retry import RetryingCloud
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import AccountRegions
from gpufleet.model.cloud import Account, AuxResource, Disk, Group, Machine
from gpufleet.model.desired import Timeouts
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes.discovery import offer_of_machine
from gpufleet.resources.support.session import Session, login_only
from gpufleet.views.orphans import CloudResource, RegionListing, freed_since, kind_of, orphans_in
from pulumi_gpufleet.cli.support.pulumi_cli import PulumiCli
from pulumi_gpufleet.cli.support.state import State
from pulumi_gpufleet.cli.support.terminal import warn
from pulumi_gpufleet.project import stack_label

Site = tuple[Account, str]  # and a region

_FREE_KINDS = ("group", "security-group", "firewall", "interface", "scale-set", "resource-group")


class Sweep:
    """The clouds are listed first and the state is read again before a delete.

    Whatever an `up` had made by the time of the listing is by then in state, or that `up` holds the lock.
    """

    def __init__(self, engine: PulumiCli, stack_file: Path | None, owner: str | None, anybody: bool) -> None:
        self._session = Session()
        self._engine, self._state = engine, State(engine.export())
        estates = self._state.deployed.fleet_components
        self._ours = {estate.owner for estate in estates}
        self._owners = None if anybody else {owner} if owner else self._ours
        self._timeouts = estates[0].desired.timeouts if estates else Timeouts()
        self._catalog = next((engine.project()["main"] / e.catalog for e in estates if e.catalog), None)
        self._prices: dict[tuple[object, ...], float | None] = {}
        self.faults: list[str] = []

        accounts = [a for estate in estates for a in estate.desired.accounts] if anybody or owner else []
        if stack_file:
            accounts += self._accounts_in(stack_file)
        if not estates and not (stack_file and (anybody or owner)):
            raise GpufleetError(
                "The stack has no gpufleet resources, and so no tag or cloud to look for. "
                "To find what a lost stack left, add: --all-stacks --stack-file Pulumi.<stack>.yaml"
            )
        territories = [t for e in estates for t in (*e.capacity_plan.territories, *e.capacity_plan.abandoned)]
        sites = _sites([*territories, *(_whole(self._session, a) for a in accounts)])
        self._stocks = list(zip(sites, in_parallel(self._look, sites), strict=True))
        self._stacks = {m.owner: m.stack for _, stock in self._stocks for m in stock.machines if m.stack}

    def _accounts_in(self, stack_file: Path) -> Sequence[Account]:
        from gpufleet.convert import desired_state_of
        from gpufleet.spec import load_stack_file

        spec = load_stack_file(stack_file)
        self._catalog = self._catalog or spec.catalog
        return desired_state_of(spec).accounts

    def _look(self, site: Site) -> RegionListing:
        """A region that can't be listed is a fault, but must not hide what bills in the others."""
        account, region = site
        only = next(iter(self._owners)) if self._owners and len(self._owners) == 1 else None
        try:
            cloud = self._session.cloud(account)
            return RegionListing(
                tuple(cloud.machines(region, only)),
                tuple(cloud.disks(region, only)),
                tuple(cloud.groups(region, only)),
                tuple(cloud.aux_resources(region, only)),
            )
        except GpufleetError as error:
            self.faults.append(f"Could not look in {account.backend} {region}: {error}")
            return RegionListing()

    def orphans(self) -> list[CloudResource]:
        return [thing for _, stock in self._stocks for thing in self._orphans_in(stock)]

    def _orphans_in(self, stock: RegionListing) -> list[CloudResource]:
        deployed = self._state.deployed
        nodes = [node.machine for _, node in deployed.nodes.values() if node.machine]
        return orphans_in(stock, deployed.owned, self._owners, nodes)

    def stack_of(self, thing: CloudResource) -> str | None:
        return self._stacks.get(thing.owner or "")

    def price(self, thing: CloudResource) -> float | None:
        """Catalogs price only machines."""
        if not isinstance(thing, Machine):
            return 0.0 if kind_of(thing) in _FREE_KINDS else None
        if thing.state == "stopped":
            return 0.0
        kind = thing.ref.backend, thing.ref.region, thing.ref.zone, thing.offer_key, thing.spot
        if kind not in self._prices:
            self._prices[kind] = self._price_of(thing)
        return self._prices[kind]

    def _price_of(self, machine: Machine) -> float | None:
        orders = (
            order for e in self._state.deployed.fleet_components for order in e.capacity_plan.orders.values()
        )
        ordered = (offer for order in orders for batch in order.batches for offer in batch.offers)
        try:
            shop = OfferSource((), self._catalog, None, self._session.clock)
            return (offer_of_machine(machine, ordered) or shop.offer_of(machine)).price
        except GpufleetError:
            warn(f"the price of {machine.instance_type} in {machine.ref.region} is not in a catalog at hand.")
            return None

    def check_safe(self, chosen: Sequence[CloudResource]) -> None:
        try:
            self._engine.check_unlocked(self._state.root_urn)
        except GpufleetError as error:
            raise GpufleetError(
                f"Nothing was deleted, since a `pulumi up` may be running and about to record it.\n{error}"
            ) from error
        if labels := {self.stack_of(thing) for thing in chosen if thing.owner not in self._ours}:
            project = self._engine.project().get("name", "")
            for listed in self._engine.stacks():
                *prefix, name = listed["name"].split("/")
                label = stack_label(prefix[1] if len(prefix) == 2 else project, name)
                if label in labels and listed.get("resourceCount") and not self._engine.is_this_stack(listed):
                    raise GpufleetError(
                        f"Nothing was deleted: it carries the name of stack {listed['name']}, which has "
                        "resources. Run this with that --stack, so that what is in its state is spared."
                    )

    def delete(self, chosen: Sequence[CloudResource]) -> list[CloudResource]:
        """Returns what went. A stuck thing joins `faults`, and doesn't leave the others billing."""
        self.check_safe(chosen)
        self._state = State(self._engine.export())
        if self._state.interrupted:
            warn("an earlier `pulumi up` was interrupted. The next one buys again what it still needs.")
        cleared = in_parallel(lambda found: self._clear(*found, chosen), self._stocks)
        return [thing for things in cleared for thing in things]

    def _clear(
        self, site: Site, stock: RegionListing, chosen: Sequence[CloudResource]
    ) -> list[CloudResource]:
        things = [thing for thing in self._orphans_in(stock) if thing in chosen]
        machines = [thing for thing in things if isinstance(thing, Machine)]
        others: list[CloudResource] = [thing for thing in things if not isinstance(thing, Machine)]
        if machines:
            if not self._attempt(site, machines):
                return []  # they still need their helpers
            freed = freed_since(stock, self._look(site), {machine.owner for machine in machines})
            others += [item for item in freed if all(item.ref != thing.ref for thing in things)]
        return [*machines, *(thing for thing in others if self._attempt(site, [thing]))]

    def _attempt(self, site: Site, things: Sequence[CloudResource]) -> bool:
        try:
            _remove(self._session.cloud(site[0]), things, self._timeouts)
        except GpufleetError as error:
            self.faults.append(f"{kind_of(things[0])} {things[0].ref.id}: {error}")
            return False
        return True


def _remove(cloud: RetryingCloud, things: Sequence[CloudResource], timeouts: Timeouts) -> None:
    """Machines go together, and anything else alone."""
    first = things[0]
    if isinstance(first, Disk):
        delete_disk(cloud, first.ref, timeouts)
    elif isinstance(first, Group):
        teardown.delete_group(cloud, first.ref, timeouts)
    elif isinstance(first, AuxResource):
        cloud.retrying(InUse).delete_aux_resource(first)
    else:
        names = {thing.ref: thing.name for thing in things if isinstance(thing, Machine)}
        teardown.terminate(cloud, names, timeouts, wait=True)


def _whole(session: Session, account: Account) -> AccountRegions:
    regions = account.regions
    return AccountRegions(account, tuple(session.cloud(account).regions()) if regions is None else regions)


def _sites(territories: Sequence[AccountRegions]) -> list[Site]:
    sites = {
        (repr(login_only(territory.account)), region): (login_only(territory.account), region)
        for territory in territories
        for region in territory.regions
    }
    return list(sites.values())
