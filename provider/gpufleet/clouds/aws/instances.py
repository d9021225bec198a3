"""Reads instances, as AWS describes them and as Machines."""

from collections.abc import Sequence
from typing import Literal

from gpufleet.clouds.aws import tags as tag
from gpufleet.clouds.aws.api import Api, Json, chunks, where
from gpufleet.clouds.aws.images import DEFAULT_USER
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, STACK_TAG, Machine, Ref

_STATES: dict[str, Literal["pending", "running", "stopped", "terminating", "terminated"]] = {
    "pending": "pending",
    "running": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "shutting-down": "terminating",
    "terminated": "terminated",
}
_TAKEN_BACK = ("Server.SpotInstanceTermination", "Server.SpotInstanceShutdown")


def describe(api: Api, region: str, *filters: Json) -> list[Json]:
    batches = api.items(region, "DescribeInstances", "Reservations", Filters=filters, MaxResults=1000)
    instances = [instance for batch in batches for instance in batch["Instances"]]
    for instance in instances:
        unseen(api).pop(instance["InstanceId"], None)
    return instances


def describe_ids(api: Api, region: str, ids: Sequence[str]) -> list[Json]:
    return [found for some in chunks(ids) for found in describe(api, region, where("instance-id", *some))]


def unseen(api: Api) -> dict[str, float]:
    """When we launched each instance that no listing has shown yet."""
    return api.once("unseen instances", dict)


def has_ended(instance: Json) -> bool:
    return instance["State"]["Name"] in ("shutting-down", "terminated")


def group_prefix(owner: str) -> str:
    return f"gpufleet-{owner}-"


def to_machine(region: str, instance: Json) -> Machine:
    tags, placement = tag.tags_of(instance), instance["Placement"]
    owner, zone, group = (
        tags.get(OWNER_TAG, ""),
        placement["AvailabilityZone"],
        placement.get("GroupName", ""),
    )
    state, disk_gb = _STATES[instance["State"]["Name"]], tags.get(tag.DISK_TAG, "")
    reason = {} if state in ("pending", "running") else instance.get("StateReason", {})
    return Machine(
        ref=Ref("aws", region, zone, instance["InstanceId"]),
        owner=owner,
        fleet=tags.get(FLEET_TAG, ""),
        slot=tag.slot_at(tags, instance.get("AmiLaunchIndex", 0)),
        token=tags.get(tag.TOKEN_TAG, ""),
        instance_type=instance["InstanceType"],
        offer_key=tags.get(tag.OFFER_TAG, ""),
        state=state,
        user=tags.get(tag.USER_TAG, DEFAULT_USER),
        launched_at=instance["LaunchTime"].timestamp(),
        spot=instance.get("InstanceLifecycle") == "spot",
        public_ip=instance.get("PublicIpAddress") or None,
        private_ip=instance.get("PrivateIpAddress") or None,
        disk_gb=int(disk_gb) if disk_gb.isdecimal() else None,
        # Not CapacityReservationId, which an open reservation also sets on whatever it happens to match.
        reservation=tags.get(tag.RESERVATION_TAG),
        group=Ref("aws", region, zone, group) if group.startswith(group_prefix(owner)) else None,
        reason=reason.get("Message", ""),
        preempted=reason.get("Code") in _TAKEN_BACK,
        stack=tags.get(STACK_TAG, ""),
    )
