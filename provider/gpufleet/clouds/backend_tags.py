"""Carries an edit of a backend's `tags` to what a stack's fleets share there.

Machines and volumes are retagged by their own resources. What they share belongs to no fleet, and outlasts
the last node, so it goes by the regions that the stack has used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpufleet.clouds.protocol import Cloud
from gpufleet.model.capacity import AccountRegions
from gpufleet.model.cloud import Account
from gpufleet.parallel import in_parallel


@dataclass(frozen=True)
class _Edit:
    account: Account
    region: str
    dropped: list[str]


def retag_shared(
    connect: Callable[[Account], Cloud],
    owner: str,
    before: Sequence[AccountRegions],
    after: Sequence[AccountRegions],
) -> None:
    """Gives the owner's shared resources the tags of `after`, in each region where `before` had others."""
    old = {(each.account.backend, region): each.account.tags for each in before for region in each.regions}
    edits = [
        _Edit(each.account, region, sorted(tags.keys() - each.account.tags.keys()))
        for each in after
        for region in each.regions
        if (tags := old.get((each.account.backend, region), each.account.tags)) != each.account.tags
    ]
    in_parallel(
        lambda edit: connect(edit.account).retag_shared(edit.region, owner, edit.account.tags, edit.dropped),
        edits,
    )
