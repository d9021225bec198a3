"""Removes what is made on the side, such as a security group, from places that end up with no machine."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds import teardown
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.launch.state import CloudRegion
from gpufleet.clouds.retry import with_retries
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Account
from gpufleet.model.desired import DesiredState
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.termination import terminated_by_offers
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.resources.support.base import log
from gpufleet.resources.support.session import cloud_of

_lock = threading.Lock()
_launching: list[object] = []
_to_clear: dict[tuple[str, CloudRegion], Account] = {}


@contextmanager
def clearing_after(owner: str, accounts: Mapping[str, Account]) -> Iterator[set[CloudRegion]]:
    """Around a launch, which adds the sites that it tried in vain.

    Fleets share their helpers, so the last launch to end clears up for all, and none starts meanwhile.
    """
    sites: set[CloudRegion] = set()
    with _lock:
        _launching.append(None)
    try:
        yield sites
    finally:
        with _lock:
            _launching.pop()
            _to_clear.update({(owner, site): accounts[site[0]] for site in sites})
            if not _launching:
                in_parallel(lambda key: _clear(_to_clear.pop(key), key[1][1], key[0]), list(_to_clear))


def _clear(account: Account, region: str, owner: str) -> None:
    cloud = cloud_of(account)
    try:
        if all(map(has_ended, with_retries(partial(cloud.machines, region, owner), SYSTEM_CLOCK))):
            for aux_resource in with_retries(partial(cloud.aux_resources, region, owner), SYSTEM_CLOCK):
                if aux_resource.owner == owner and not aux_resource.in_use:
                    with_retries(partial(cloud.delete_aux_resource, aux_resource), SYSTEM_CLOCK)
    except CloudError as error:
        log(f"What the attempt in {region} made on the side stays until `pulumi destroy`: {error}")


def dropped_clusters(before: CapacityPlan, wants: DesiredState) -> set[str]:
    """Fleets that were removed since the last run ordered them, which may have been interrupted."""
    fleets = {fleet.name for fleet in wants.cloud_fleets}
    return {name for name, order in before.orders.items() if order.cluster and name not in fleets}


def delete_unowned_groups(
    before: CapacityPlan, decision: CapacityPlan, wants: DesiredState, owner: str
) -> None:
    """Their groups, but for those whose machines an Instance ends later: they have a PlacementGroup too."""
    ended = terminated_by_offers(decision, wants)
    fleets = dropped_clusters(before, wants) - {node.fleet for node in decision.leaving if node not in ended}
    for territory in decision.territories if fleets else ():
        cloud = cloud_of(territory.account)
        for region in territory.regions:
            for group in with_retries(partial(cloud.groups, region, owner), SYSTEM_CLOCK):
                if group.owner == owner and group.fleet in fleets:
                    teardown.delete_group(cloud, group.ref, wants.timeouts, SYSTEM_CLOCK)
