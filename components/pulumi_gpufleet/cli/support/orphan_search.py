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
from gpufleet.planning.nodes.discovery import offer_of_machine, ordered_offers
from gpufleet.resources.support.session import Session, login_only
from gpufleet.views.orphans import CloudResource, RegionListing, freed_since, kind_of, orphans_in
from pulumi_gpufleet.cli.support.pulumi_cli import PulumiCli
from pulumi_gpufleet.cli.support.state import State
from pulumi_gpufleet.cli.support.terminal import warn
from pulumi_gpufleet.project import stack_label

AccountRegion = tuple[Account, str]

_FREE_KINDS = (
    "group", "security-group", "firewall", "interface", "scale-set", "resource-group",
    "SSH key", "startup script", "registry login",
)  # fmt: skip


class OrphanSearch:
    """One listing of a stack's regions, from which orphans are shown and then deleted.

    The clouds are listed first, and the state is read again before a delete. Whatever an `up` had made by
    the time of the listing is by then in state, or that `up` holds the lock.
    """

    def __init__(
        self, pulumi: PulumiCli, stack_file: Path | None, owner: str | None, all_stacks: bool
    ) -> None:
        """Lists the regions. It looks for this stack's orphans, or for those of `owner`, or of all stacks."""
        self._session = Session()
        self._pulumi, self._state = pulumi, State(pulumi.export())
        components = self._state.deployed.fleet_components
        self._our_owners = {component.owner for component in components}
        self._owners = None if all_stacks else {owner} if owner else self._our_owners
        self._timeouts = components[0].desired.timeouts if components else Timeouts()
        self._catalog = next((pulumi.project()["main"] / c.catalog for c in components if c.catalog), None)
        self._prices: dict[tuple[object, ...], float | None] = {}
        self.errors: list[str] = []

        accounts = (
            [a for component in components for a in component.desired.accounts] if all_stacks or owner else []
        )
        if stack_file:
            accounts += self._accounts_in(stack_file)
        if not components and not (stack_file and (all_stacks or owner)):
            raise GpufleetError(
                "The stack has no gpufleet resources, and so no tag or cloud to look for. "
                "To find what a lost stack left, add: --all-stacks --stack-file Pulumi.<stack>.yaml"
            )
        plans = [component.capacity_plan for component in components]
        planned = [regions for plan in plans for regions in (*plan.territories, *plan.abandoned)]
        regions = _distinct_regions([*planned, *(_all_regions(self._session, a) for a in accounts)])
        self._listings = list(zip(regions, in_parallel(self._list_region, regions), strict=True))
        self._stacks = {
            m.owner: m.stack for _, listing in self._listings for m in listing.machines if m.stack
        }

    def _accounts_in(self, stack_file: Path) -> Sequence[Account]:
        """Returns the stack file's accounts, and takes its catalog if the state names none."""
        from gpufleet.convert import desired_state_of
        from gpufleet.spec import load_stack_file

        spec = load_stack_file(stack_file)
        self._catalog = self._catalog or spec.catalog
        return desired_state_of(spec).accounts

    def _list_region(self, where: AccountRegion) -> RegionListing:
        """Returns what the region holds.

        One that can't be listed joins `errors`, since it must not hide what bills in the others.
        """
        account, region = where
        owner = next(iter(self._owners)) if self._owners and len(self._owners) == 1 else None
        try:
            cloud = self._session.cloud(account)
            return RegionListing(
                tuple(cloud.machines(region, owner)),
                tuple(cloud.disks(region, owner)),
                tuple(cloud.groups(region, owner)),
                tuple(cloud.aux_resources(region, owner)),
            )
        except GpufleetError as error:
            self.errors.append(f"Could not look in {account.backend} {region}: {error}")
            return RegionListing()

    def orphans(self) -> list[CloudResource]:
        return [resource for _, listing in self._listings for resource in self._orphans_in(listing)]

    def _orphans_in(self, listing: RegionListing) -> list[CloudResource]:
        deployed = self._state.deployed
        nodes = [node.machine for _, node in deployed.nodes.values() if node.machine]
        return orphans_in(listing, deployed.owned, self._owners, nodes)

    def stack_of(self, resource: CloudResource) -> str | None:
        """Returns the name of the resource's stack, if a machine of the same owner is tagged with it."""
        return self._stacks.get(resource.owner or "")

    def price_of(self, resource: CloudResource) -> float | None:
        """Returns the hourly price, or None if it is not known. Catalogs price only machines."""
        if not isinstance(resource, Machine):
            return 0.0 if kind_of(resource) in _FREE_KINDS else None
        if resource.state == "stopped" and not resource.still_billed:
            return 0.0
        ref = resource.ref
        key = ref.backend, ref.region, ref.zone, resource.offer_key, resource.spot, resource.reservation
        if key not in self._prices:
            self._prices[key] = self._machine_price(resource)
        return self._prices[key]

    def _machine_price(self, machine: Machine) -> float | None:
        components = self._state.deployed.fleet_components
        ordered = (offer for component in components for offer in ordered_offers(component.capacity_plan))
        accounts = [account for component in components for account in component.desired.accounts]
        try:
            offer_source = OfferSource(accounts, self._catalog, None, self._session.clock)
            return (offer_of_machine(machine, ordered) or offer_source.offer_of(machine)).price
        except GpufleetError:
            warn(f"the price of {machine.instance_type} in {machine.ref.region} is not in a catalog at hand.")
            return None

    def check_safe_to_delete(self, chosen: Sequence[CloudResource]) -> None:
        """Raises if an `up` may be running, or if another stack's state may hold some of `chosen`."""
        try:
            self._pulumi.check_unlocked(self._state.root_urn)
        except GpufleetError as error:
            raise GpufleetError(
                f"Nothing was deleted, since a `pulumi up` may be running and about to record it.\n{error}"
            ) from error
        if labels := {
            self.stack_of(resource) for resource in chosen if resource.owner not in self._our_owners
        }:
            project = self._pulumi.project().get("name", "")
            for listed in self._pulumi.stacks():
                *prefix, name = listed["name"].split("/")
                label = stack_label(prefix[1] if len(prefix) == 2 else project, name)
                if label in labels and listed.get("resourceCount") and not self._pulumi.is_this_stack(listed):
                    raise GpufleetError(
                        f"Nothing was deleted: it carries the name of stack {listed['name']}, which has "
                        "resources. Run this with that --stack, so that what is in its state is spared."
                    )

    def delete(self, chosen: Sequence[CloudResource]) -> list[CloudResource]:
        """Deletes those of `chosen` that are still orphans, and returns what was deleted.

        A resource that is stuck joins `errors`, and doesn't leave the others billing.
        """
        self.check_safe_to_delete(chosen)
        # As first read, since checking the lock clears Pulumi's record of an interrupted update.
        if self._state.interrupted:
            warn("an earlier `pulumi up` was interrupted. The next one buys again what it still needs.")
        self._state = State(self._pulumi.export())
        deleted = in_parallel(lambda found: self._delete_in_region(*found, chosen), self._listings)
        return [resource for resources in deleted for resource in resources]

    def _delete_in_region(
        self, where: AccountRegion, listing: RegionListing, chosen: Sequence[CloudResource]
    ) -> list[CloudResource]:
        """Deletes the chosen machines first, then the rest and what the machines freed. Returns those."""
        resources = [resource for resource in self._orphans_in(listing) if resource in chosen]
        machines = [resource for resource in resources if isinstance(resource, Machine)]
        others: list[CloudResource] = [
            resource for resource in resources if not isinstance(resource, Machine)
        ]
        if machines:
            if not self._try_delete(where, machines):
                return []  # they still need their auxiliary resources
            freed = freed_since(listing, self._list_region(where), {machine.owner for machine in machines})
            others += [item for item in freed if all(item.ref != resource.ref for resource in resources)]
        return [*machines, *(resource for resource in others if self._try_delete(where, [resource]))]

    def _try_delete(self, where: AccountRegion, resources: Sequence[CloudResource]) -> bool:
        """Returns whether the resources were deleted. If not, the reason joins `errors`."""
        try:
            _delete(self._session.cloud(where[0]), resources, self._timeouts)
        except GpufleetError as error:
            self.errors.append(f"{kind_of(resources[0])} {resources[0].ref.id}: {error}")
            return False
        return True


def _delete(cloud: RetryingCloud, resources: Sequence[CloudResource], timeouts: Timeouts) -> None:
    """Deletes several machines together, or one resource of another kind."""
    first = resources[0]
    if isinstance(first, Disk):
        delete_disk(cloud, first.ref, timeouts)
    elif isinstance(first, Group):
        teardown.delete_group(cloud, first.ref, timeouts)
    elif isinstance(first, AuxResource):
        cloud.retrying(InUse).delete_aux_resource(first)
    else:
        names = {resource.ref: resource.name for resource in resources if isinstance(resource, Machine)}
        teardown.terminate(cloud, names, timeouts, wait=True)


def _all_regions(session: Session, account: Account) -> AccountRegions:
    """Returns the regions that the account allows: those that it lists, or else all of the cloud's."""
    regions = account.regions
    return AccountRegions(account, tuple(session.cloud(account).regions()) if regions is None else regions)


def _distinct_regions(by_account: Sequence[AccountRegions]) -> list[AccountRegion]:
    """Returns each region once for each login."""
    regions = {
        (repr(login_only(each.account)), region): (login_only(each.account), region)
        for each in by_account
        for region in each.regions
    }
    return list(regions.values())
