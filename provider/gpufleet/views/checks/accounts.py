"""Judges what one cloud says of a stack's account, disks and nodes."""

from collections.abc import Sequence

from gpufleet.model.backends import capabilities
from gpufleet.model.checks import Check, Topic, Unanswered
from gpufleet.model.cloud import Account, Disk
from gpufleet.model.desired import CloudFleet, Volume
from gpufleet.model.offers import Offer
from gpufleet.views.checks.outcomes import unanswered
from gpufleet.views.checks.samples import lists_regions


def region_topics(account: Account, fleets: Sequence[CloudFleet], volumes: Sequence[Volume]) -> list[Topic]:
    """Returns what `check_region` would have looked into for these fleets and volumes."""
    topics: dict[Topic, object] = {
        "permission": fleets or volumes,
        "image": fleets,
        "network": fleets and capabilities(account.backend).networks,
        "identity": any(f.node_identities.get(account.backend, account.node_identity) for f in fleets),
        "kms-key": account.kms_keys and (fleets or volumes),
    }
    return [topic for topic, applies in topics.items() if applies]


def region_notes(account: Account, offers: Sequence[tuple[CloudFleet, Offer]]) -> list[str]:
    """Returns a note if some fleet may buy in any region, since only its first ones are checked."""
    regions = dict.fromkeys(offer.region for fleet, offer in offers if not lists_regions(fleet, account))
    note = (
        f"backends.{account.backend} lists no `regions`, so only those that would be tried first were "
        f"checked: {', '.join(regions)}. A launch may fail over to others."
    )
    return [note] if regions else []


def account_check(account: Account, identity: str | Unanswered) -> Check:
    """Returns whether the credentials lead to the account that the stack was deployed in."""
    subject = "the stack's account"
    if isinstance(identity, Unanswered):
        return unanswered("login", subject, identity)
    if not identity:
        fix = f"Make sure that the credentials are for {account.identity}."
        return Check("login", subject, "unknown", "the cloud did not say whose the credentials are", fix)
    if identity == account.identity:
        return Check("login", subject, "passed", identity)
    detail = f"its nodes and volumes are in {account.identity}, but the credentials lead to {identity}"
    return Check("login", subject, "failed", detail, "Switch back. To move, destroy the stack there first.")


def disk_check(volume: Volume, disk_id: str, disk: Disk | Unanswered | None) -> Check:
    """Returns whether a disk that the volume registers, or that the stack has made for it, exists."""
    if isinstance(disk, Unanswered):
        return unanswered("volume", volume.name, disk)
    if disk:
        detail = f"{disk_id} exists, with {disk.size_gb}GB"
        return Check("volume", volume.name, "passed", detail)
    fix = "Check its `volume_id` and `region`." if volume.volume_id else "`pulumi preview` says what to do."
    return Check("volume", volume.name, "failed", f"{volume.region} has no disk {disk_id}", fix)


def node_key_check(node: str, pinned: str, told: Sequence[str] | Unanswered) -> Check:
    """Returns whether the host key that was pinned at a node's first contact is one that its cloud tells."""
    by_hand = "Read /etc/ssh/ssh_host_*_key.pub through the cloud's own console, and compare."
    if isinstance(told, Unanswered):
        return Check("host-key", "", "unknown", told.reason, told.fix, node)
    if pinned.split()[0] not in (key.split()[0] for key in told):
        detail = f"the cloud tells no key to compare the pinned {pinned} with"
        return Check("host-key", "", "unknown", detail, by_hand, node)
    if pinned in told:
        return Check("host-key", "", "passed", "the cloud confirms the key that was pinned", scope=node)
    detail = f"the cloud tells other keys than the pinned {pinned}, so someone may be intercepting SSH"
    return Check("host-key", "", "failed", detail, "Terminate the node, and change its jobs' secrets.", node)
