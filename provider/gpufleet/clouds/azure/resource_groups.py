"""Resource groups and tags, which every kind of resource shares.

Deleting a resource group deletes all that it holds. So volumes get a group apart from machines, and neither
shares one with a managed network.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from gpufleet.clouds.azure.api import Arm
from gpufleet.clouds.azure.errors import Missing, translated
from gpufleet.clouds.azure.names import checked_tags
from gpufleet.model.cloud import OWNER_TAG

Purpose = Literal["machines", "volumes"]


def own_group_name(owner: str, region: str, purpose: Purpose) -> str:
    return f"gpufleet-{owner}-{region}-{purpose}"


def resource_group(arm: Arm, owner: str, region: str, purpose: Purpose) -> str:
    """The id of the group to make things in, which exists on return unless it is the user's own."""
    name = arm.account.options.get("resource_group")
    if not name:
        name = own_group_name(owner, region, purpose)
        body = {"location": region, "tags": helper_tags(arm, owner)}
        with translated(f"make the resource group {name}"):
            arm.generic.resource_groups.create_or_update(name, body)
    return f"{arm.scope}/resourceGroups/{name}"


def helper_tags(arm: Arm, owner: str) -> dict[str, str]:
    return checked_tags({**arm.account.tags, OWNER_TAG: owner})


def change_tags(arm: Arm, resource_id: str, tags: Mapping[str, str], remove: Sequence[str]) -> None:
    """Through the tags API, since updating a VM itself would make Azure provision it again."""
    doing = f"tag {resource_id}"
    scope = resource_id.lstrip("/")
    with suppress(Missing):
        with translated(doing):
            old = dict(arm.generic.tags.get_at_scope(scope).properties.tags or {})
        replaced = {key.lower() for key in (*remove, *tags)}
        new = checked_tags({**{k: v for k, v in old.items() if k.lower() not in replaced}, **tags})
        if new != old:
            change = {"operation": "Replace", "properties": {"tags": new}}
            arm.finish(doing, arm.generic.tags.begin_update_at_scope, scope, change)
