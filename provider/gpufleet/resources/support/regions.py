"""Keeps the stack's memory of where it has been true to the accounts that it can use now."""

from dataclasses import replace
from functools import partial

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds.errors import AccessDenied
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.desired import DesiredState
from gpufleet.planning.capacity.regions import is_configured, occupied_regions
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.resources.support.base import log
from gpufleet.resources.support.session import cloud_of, other_account


def prune_regions(previous: CapacityPlan, wants: DesiredState, owner: str) -> CapacityPlan:
    """Without the empty places that are now out of reach. Raises for any that is not empty."""
    configured = {account.backend: account for account in wants.accounts}
    territories = []
    for territory in previous.territories:
        old, new = territory.account, configured.get(territory.account.backend)
        occupied = occupied_regions(previous, old.backend)
        identity = cloud_of(new).identity() if new else ""
        if new and identity and old.identity not in ("", identity):
            # Only an account that the configuration named can still be asked.
            if occupied and (old.options == new.options or _holds_anything(territory, owner)):
                raise GpufleetError(other_account(old, identity))
            continue
        regions = [
            region
            for region in territory.regions
            if region in occupied
            or is_configured(wants, old.backend, region)
            or _can_see(territory, region, owner)
        ]
        territories += [AccountRegions(old, tuple(regions))] if regions else []
    return replace(previous, territories=tuple(territories))


def with_account_ids(decision: CapacityPlan, previous: CapacityPlan) -> CapacityPlan:
    """Each territory with the id of its account, which every later call there is checked against."""
    known = {territory.account.backend: territory.account.identity for territory in previous.territories}

    def stamp(territory: AccountRegions) -> AccountRegions:
        identity = known.get(territory.account.backend) or cloud_of(territory.account).identity()
        return replace(territory, account=replace(territory.account, identity=identity))

    return replace(decision, territories=tuple(map(stamp, decision.territories)))


def _holds_anything(territory: AccountRegions, owner: str) -> bool:
    cloud = cloud_of(territory.account)
    return any(
        not all(map(has_ended, with_retries(partial(cloud.machines, region, owner), SYSTEM_CLOCK)))
        or any(not disk.retained for disk in with_retries(partial(cloud.disks, region, owner), SYSTEM_CLOCK))
        for region in territory.regions
    )


def _can_see(territory: AccountRegions, region: str, owner: str) -> bool:
    try:
        with_retries(partial(cloud_of(territory.account).machines, region, owner), SYSTEM_CLOCK)
    except AccessDenied as error:
        log(f"warning: {region}, where the stack has no node or volume, is forgotten with no sweep: {error}")
        return False
    return True
