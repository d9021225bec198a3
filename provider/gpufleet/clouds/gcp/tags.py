"""What launches of VMs and of TPUs share: the marks by which a machine is known again."""

from typing import Any

from gpufleet.clouds.gcp import metadata, names
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, STACK_TAG, Account, LaunchRequest


def marks(account: Account, request: LaunchRequest, group: str | None = None) -> dict[str, Any]:
    """A new machine's `labels` and `description`."""
    ours = {
        OWNER_TAG: request.owner,
        FLEET_TAG: request.fleet,
        names.TOKEN_LABEL: request.token,
        names.OFFER_LABEL: request.offer.key,
    }
    reservation = request.offer.reservation
    return {
        "labels": names.to_labels({**request.tags, **account.tags, **ours}),
        "description": names.describe(
            fleet=request.fleet,
            stack=request.tags.get(STACK_TAG),
            user=metadata.user_of(account),
            reservation=reservation and reservation.id,
            group=group,
        ),
    }


def marked(item: Any) -> dict[str, Any]:
    """The fields of a Machine that `marks` and its name gave."""
    labels, facts = dict(item.labels), names.described(item.description)
    return {
        "owner": labels.get(OWNER_TAG, ""),
        "fleet": facts.get("fleet", labels.get(FLEET_TAG, "")),
        "slot": names.slot_of(names.last(item.name)),
        "token": labels.get(names.TOKEN_LABEL, ""),
        "offer_key": labels.get(names.OFFER_LABEL, ""),
        "user": facts.get("user", metadata.DEFAULT_USER),
        "reservation": facts.get("reservation"),
        "stack": names.stack_of(labels, facts),
    }
