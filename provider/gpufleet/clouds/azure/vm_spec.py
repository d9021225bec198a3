"""Builds the body of the call that makes a VM, with its interface, address and OS disk."""

import base64
import math
from dataclasses import dataclass

from gpufleet.clouds.azure.api import Json, subscription_id
from gpufleet.clouds.azure.default_images import HPC_IMAGES
from gpufleet.clouds.azure.images import HPC_IMAGE_GB, image_for, image_reference
from gpufleet.clouds.azure.names import (
    IDENTITIES,
    IDENTITY_TAG,
    OFFER_TAG,
    RESERVATION_TAG,
    SLOT_TAG,
    TITLE_TAG,
    TOKEN_TAG,
    location_fields,
    unique_name,
)
from gpufleet.clouds.azure.sizes import VmSize
from gpufleet.clouds.azure.tags import checked_tags
from gpufleet.clouds.cloud_config import cloud_config, run_at_each_boot
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, Account, LaunchRequest

DEFAULT_USER = "ubuntu"
# In the order in which they are tried. None has Secure Boot, which keeps unsigned GPU drivers from loading:
# where Azure refuses the second, the VM can't have Trusted Launch by default either.
SECURITY_PROFILES: tuple[Json, ...] = (
    {"securityType": "Standard"},
    {"securityType": "TrustedLaunch", "uefiSettings": {"secureBootEnabled": False, "vTpmEnabled": True}},
    {},
)
_PRICE_STEPS = 10**5  # to the dollar


@dataclass(frozen=True)
class VmLinks:
    """The ids of the resources that a launch's VMs are put in."""

    subnet: str
    security_group: str
    scale_set: str | None
    reservation_group: str | None


def vm_name(request: LaunchRequest, slot: int) -> str:
    return unique_name(request.fleet, request.owner, request.token, suffix=str(slot))


def vm_tags(account: Account, request: LaunchRequest, slot: int) -> dict[str, str]:
    ours = {
        OWNER_TAG: request.owner,
        FLEET_TAG: request.fleet,
        SLOT_TAG: str(slot),
        TOKEN_TAG: request.token,
        OFFER_TAG: request.offer.key,
    }
    if request.offer.reservation:
        ours[RESERVATION_TAG] = request.offer.reservation.id
    if request.node_identity:
        ours[IDENTITY_TAG] = request.node_identity.rpartition("/")[2]
    return checked_tags({**account.tags, **request.tags, **ours})


def zone_for(request: LaunchRequest) -> str:
    """Returns the zone to launch in, which is empty for a reservation that has no zone."""
    reservation = request.offer.reservation
    return "" if reservation and reservation.zone is None else request.zone


def vm_body(
    account: Account, request: LaunchRequest, slot: int, size: VmSize, links: VmLinks, security: Json
) -> Json:
    name, tags = vm_name(request, slot), vm_tags(account, request, slot)
    key = account.kms_key(request.offer.region)
    properties: Json = {
        "hardwareProfile": {"vmSize": request.offer.instance_type},
        "storageProfile": _storage_profile(name, key, request, size),
        "osProfile": _os_profile(name, account.user or DEFAULT_USER, request),
        "networkProfile": _network_profile(name, tags, account.public_ips, size, links),
        "diagnosticsProfile": {"bootDiagnostics": {"enabled": True}},  # whose log has the host keys
    }
    if request.offer.spot:
        # An evicted VM stays in sight, deallocated, so that its end can be told from a deletion.
        properties |= {
            "priority": "Spot",
            "evictionPolicy": "Deallocate",
            "billingProfile": {"maxPrice": _max_price(request.max_price)},
        }
    if security:
        properties["securityProfile"] = security
    if links.reservation_group:
        properties["capacityReservation"] = {"capacityReservationGroup": {"id": links.reservation_group}}
    elif request.group:
        properties["proximityPlacementGroup"] = {"id": request.group.id}
    if links.scale_set:
        properties["virtualMachineScaleSet"] = {"id": links.scale_set}
    return {
        **location_fields(request.offer.region, zone_for(request)),
        "tags": checked_tags({TITLE_TAG: f"{request.fleet}-{slot}", **tags}),
        "properties": properties,
        **(_identity(account, request.node_identity) if request.node_identity else {}),
    }


def _max_price(cap: float | None) -> float:
    """Returns the cap, rounded up to the decimals that Azure takes. With -1, it is the price on demand."""
    return -1 if cap is None else max(math.ceil(round(cap * _PRICE_STEPS, 3)), 1) / _PRICE_STEPS


def identity_id(account: Account, written: str) -> str:
    """Returns the id of the managed identity that is written as an id, or as GROUP/NAME."""
    if written.startswith("/"):
        return written
    group, _, name = written.partition("/")
    return f"/subscriptions/{subscription_id(account)}/resourceGroups/{group}/{IDENTITIES}/{name}"


def _identity(account: Account, written: str) -> Json:
    return {
        "identity": {"type": "UserAssigned", "userAssignedIdentities": {identity_id(account, written): {}}}
    }


def _storage_profile(name: str, key: str, request: LaunchRequest, size: VmSize) -> Json:
    image = image_for(request, size)
    disk: Json = {
        "name": f"{name}-os",
        "createOption": "FromImage",
        "deleteOption": "Delete",
        "managedDisk": {"storageAccountType": size.disk_types[0]},
    }
    if key:
        disk["managedDisk"]["diskEncryptionSet"] = {"id": key}
    if wanted := request.offer.shape.disk_gb:
        disk["diskSizeGB"] = max(wanted, HPC_IMAGE_GB) if image.startswith(HPC_IMAGES) else wanted
    return {"imageReference": image_reference(image), "osDisk": disk}


def _os_profile(name: str, user: str, request: LaunchRequest) -> Json:
    key = {"path": f"/home/{user}/.ssh/authorized_keys", "keyData": request.public_key}
    profile = {
        "computerName": name,
        "adminUsername": user,
        "linuxConfiguration": {"disablePasswordAuthentication": True, "ssh": {"publicKeys": [key]}},
    }
    if request.startup_script:
        custom_data = cloud_config(run_at_each_boot(request.startup_script))
        profile["customData"] = base64.b64encode(custom_data).decode()
    return profile


def _network_profile(name: str, tags: dict[str, str], public: bool, size: VmSize, links: VmLinks) -> Json:
    """Returns the profile from which the VM's own call makes its interface and address.

    That way a refused VM leaves neither behind.
    """
    ip: Json = {"primary": True, "subnet": {"id": links.subnet}}
    if public:
        ip["publicIPAddressConfiguration"] = {
            "name": f"{name}-ip",
            "tags": tags,
            "sku": {"name": "Standard", "tier": "Regional"},
            "properties": {"deleteOption": "Delete", "publicIPAllocationMethod": "Static"},
        }
    interface = {
        "primary": True,
        "deleteOption": "Delete",
        "enableAcceleratedNetworking": size.has("AcceleratedNetworkingEnabled"),
        "networkSecurityGroup": {"id": links.security_group},
        "ipConfigurations": [{"name": "primary", "properties": ip}],
    }
    return {
        "networkApiVersion": "2022-11-01",
        "networkInterfaceConfigurations": [{"name": f"{name}-nic", "tags": tags, "properties": interface}],
    }
