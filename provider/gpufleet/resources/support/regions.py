"""Keeps the regions that a stack remembers true to the accounts that it can use now."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress

from gpufleet.clouds.errors import AccessDenied
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.teardown import has_live_machines
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.cloud import Account
from gpufleet.model.desired import DesiredState
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.regions import is_configured, occupied_regions
from gpufleet.resources.support.base import log
from gpufleet.resources.support.outages import Outages
from gpufleet.resources.support.session import Session, other_account_error


def prune_regions(
    session: Session, previous: CapacityPlan, desired: DesiredState, owner: str, outages: Outages
) -> CapacityPlan:
    """Forgets the regions that we can no longer reach. Raises if one still holds something of ours."""
    kept = []
    for remembered in previous.territories:
        regions = remembered.regions
        with outages.noting(remembered.account.backend):
            regions = _reachable_regions(session, remembered, previous, desired, owner)
        kept += [AccountRegions(remembered.account, regions)] if regions else []
    return replace(previous, territories=tuple(kept))


def _reachable_regions(
    session: Session, remembered: AccountRegions, previous: CapacityPlan, desired: DesiredState, owner: str
) -> tuple[str, ...]:
    old = remembered.account
    new = next((account for account in desired.accounts if account.backend == old.backend), None)
    occupied = occupied_regions(previous, old.backend)
    identity = session.cloud(new).identity() if new else ""
    if new and identity and old.identity not in ("", identity):
        # Only an account that the configuration named can still be asked.
        if occupied and (old.options == new.options or _holds_anything(session, remembered, owner)):
            raise GpufleetError(other_account_error(old, identity))
        return ()
    return tuple(
        region
        for region in remembered.regions
        if region in occupied
        or is_configured(desired, old.backend, region)
        or _can_list(session, old, region, owner)
    )


def with_account_ids(session: Session, plan: CapacityPlan, previous: CapacityPlan) -> CapacityPlan:
    """Returns the plan with the id of each account, which every later call there is checked against."""
    known = {entry.account.backend: entry.account.identity for entry in previous.territories}

    def with_id(entry: AccountRegions) -> AccountRegions:
        identity = known.get(entry.account.backend, "")
        if not identity and entry.account.backend not in plan.failed_backends:
            identity = session.cloud(entry.account).identity()
        return replace(entry, account=replace(entry.account, identity=identity))

    return replace(plan, territories=tuple(map(with_id, plan.territories)))


def find_regions_in_use(session: Session, account: Account, owner: str) -> AccountRegions:
    """Searches all of the account's regions for the owner's machines."""

    def in_use(cloud: Cloud, region: str) -> bool:
        with suppress(AccessDenied):  # then nothing was bought there
            return has_live_machines(cloud, region, owner)
        return False

    cloud = session.cloud(account)
    regions = account.regions or cloud.regions()
    return AccountRegions(account, tuple(compress(regions, in_parallel(partial(in_use, cloud), regions))))


def _holds_anything(session: Session, remembered: AccountRegions, owner: str) -> bool:
    cloud = session.cloud(remembered.account)
    return any(
        has_live_machines(cloud, region, owner)
        or any(not disk.retained for disk in cloud.disks(region, owner))
        for region in remembered.regions
    )


def _can_list(session: Session, account: Account, region: str, owner: str) -> bool:
    try:
        session.cloud(account).machines(region, owner)
    except AccessDenied as error:
        log(f"warning: {region}, where the stack has no node or volume, is forgotten with no sweep: {error}")
        return False
    return True
