"""Elastic IPs, for instances with several interfaces, to which AWS gives no public address."""

from collections.abc import Sequence

from gpufleet.clouds.aws import instances
from gpufleet.clouds.aws.api import Api, Json, ignoring
from gpufleet.clouds.aws.errors import code_of
from gpufleet.clouds.aws.tags import MACHINE_TAG, owned_by, tag_specifications, tags_of
from gpufleet.clouds.errors import CloudError, InUse, OutcomeUnknown
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, STACK_TAG


def our_addresses(api: Api, region: str, owner: str | None) -> list[Json]:
    """Returns the owner's Elastic IPs, or any owner's."""
    return api.items(region, "DescribeAddresses", "Addresses", Filters=[owned_by(owner)])


def assign_addresses(api: Api, region: str, ids: Sequence[str]) -> dict[str, str]:
    """Returns the instances' public addresses by id, first giving an Elastic IP to each that needs one."""
    public_ips = {}
    with api.lock(("addresses", region)):
        found = instances.describe_ids(api, region, ids)
        by_instance = {
            tags_of(address).get(MACHINE_TAG): address for address in our_addresses(api, region, None)
        }
        for instance in found:
            instance_id, interfaces = instance["InstanceId"], instance.get("NetworkInterfaces", [])
            if instance.get("PublicIpAddress"):
                public_ips[instance_id] = instance["PublicIpAddress"]
            elif len(interfaces) > 1 and instance["State"]["Name"] == "running":
                address = by_instance.get(instance_id) or _allocate(api, region, instance)
                _associate(api, region, address, interfaces)
                public_ips[instance_id] = address["PublicIp"]
    return public_ips


def release_addresses_of(api: Api, region: str, ids: Sequence[str]) -> None:
    """Releases the Elastic IPs that were allocated for these instances.

    An address bills, and counts against a small quota, until it is released.
    """
    for address in our_addresses(api, region, None):
        if tags_of(address).get(MACHINE_TAG) not in ids:
            continue
        if address.get("AssociationId"):
            if address.get("InstanceId") not in ids:
                continue  # someone has moved it to a machine that lives on
            with ignoring("InvalidAssociationID.NotFound"):
                api.call(region, "DisassociateAddress", AssociationId=address["AssociationId"])
        _release(api, region, address["AllocationId"])


def release_if_free(api: Api, region: str, owner: str, allocation_id: str) -> None:
    """Releases an Elastic IP, or raises InUse while a machine has it."""
    # In a default VPC, AWS would take the address from its machine without a word.
    for address in our_addresses(api, region, owner):
        if address["AllocationId"] == allocation_id and address.get("AssociationId"):
            raise InUse(f"AWS {region}: a machine still has the address {allocation_id}")
    _release(api, region, allocation_id)


def _release(api: Api, region: str, allocation_id: str) -> None:
    with ignoring("InvalidAllocationID.NotFound"):
        api.call(region, "ReleaseAddress", AllocationId=allocation_id)


def _allocate(api: Api, region: str, instance: Json) -> Json:
    ours = {
        key: value for key, value in tags_of(instance).items() if key in (OWNER_TAG, STACK_TAG, FLEET_TAG)
    }
    tags = {**api.account.tags, **ours, MACHINE_TAG: instance["InstanceId"]}
    specifications = tag_specifications(tags, "elastic-ip")
    return api.call(region, "AllocateAddress", Domain="vpc", TagSpecifications=specifications)


def _associate(api: Api, region: str, address: Json, interfaces: list[Json]) -> None:
    """Associates the address with the instance's primary interface."""
    primary = min(
        interfaces,
        key=lambda interface: (
            interface["Attachment"].get("NetworkCardIndex", 0),
            interface["Attachment"]["DeviceIndex"],
        ),
    )
    try:
        api.call(
            region,
            "AssociateAddress",
            AllocationId=address["AllocationId"],
            NetworkInterfaceId=primary["NetworkInterfaceId"],
        )
    except CloudError as error:
        if code_of(error) == "InvalidAllocationID.NotFound":
            raise OutcomeUnknown(
                f"AWS {region} doesn't show the new {address['AllocationId']} yet"
            ) from error
        raise
