"""The body of the call that makes a VM, with its interface, address and OS disk."""

from dataclasses import dataclass

from gpufleet.clouds.azure import names
from gpufleet.clouds.azure.api import Json
from gpufleet.clouds.azure.market import Size
from gpufleet.clouds.errors import CloudError, NoCapacity
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, Account, LaunchRequest, Network

DEFAULT_USER = "ubuntu"
HPC_IMAGE = "microsoft-dsvm:ubuntu-hpc"
HPC_IMAGE_GB = 64

SSH_RULE = {
    "priority": 1000,
    "direction": "Inbound",
    "access": "Allow",
    "protocol": "Tcp",
    "sourceAddressPrefix": "*",
    "sourcePortRange": "*",
    "destinationAddressPrefix": "*",
    "destinationPortRange": "22",
}


@dataclass(frozen=True)
class Site:
    """The ids of what a launch's VMs are put in."""

    subnet: str
    security_group: str
    scale_set: str | None
    reservation_group: str | None


def vm_name(request: LaunchRequest, slot: int) -> str:
    return names.unique_name(request.fleet, request.owner, request.token, suffix=str(slot))


def network_for(account: Account, region: str) -> Network:
    if account.networks is None:
        raise CloudError(
            "Azure has no default network. Set backends.azure.network to managed, or to subnet ids."
        )
    network = account.networks.get(region)
    if network is None or not network.subnets:
        raise NoCapacity(f"backends.azure.network has no subnet in {region}.")
    subnet_kind = r"providers/Microsoft.Network/virtualNetworks/[\w.-]+/subnets"
    for ids, kind in ((network.subnets, subnet_kind), (network.security_groups, names.SECURITY_GROUPS)):
        for given in ids:
            if not names.is_id(given, kind):
                raise CloudError(
                    f"backends.azure.network: {given!r} is not a whole resource id of the kind "
                    f"{kind.rsplit('/', 1)[-1]}. Write it from /subscriptions/ on."
                )
    if len(network.security_groups) > 1:
        raise CloudError(
            f"backends.azure.network lists {len(network.security_groups)} security groups in {region}. "
            "An Azure interface takes one."
        )
    return network


def vm_tags(account: Account, request: LaunchRequest, slot: int) -> dict[str, str]:
    ours = {
        OWNER_TAG: request.owner,
        FLEET_TAG: request.fleet,
        names.SLOT_TAG: str(slot),
        names.TOKEN_TAG: request.token,
        names.OFFER_TAG: request.offer.key,
    }
    if request.offer.reservation:
        ours[names.RESERVATION_TAG] = request.offer.reservation.id
    return names.checked_tags({**account.tags, **request.tags, **ours})


def image_for(account: Account, request: LaunchRequest, size: Size) -> Json:
    image = (
        account.images.get(request.offer.region) or account.images.get("*") or _default_image(request, size)
    )
    for prefix, key in (
        ("/subscriptions/", "id"),
        ("/communitygalleries/", "communityGalleryImageId"),
        ("/sharedgalleries/", "sharedGalleryImageId"),
    ):
        if image.lower().startswith(prefix):
            return {key: image}
    parts = image.split(":")
    if len(parts) != 4 or not all(parts):
        raise CloudError(
            f"backends.azure.image is {image!r}. Write PUBLISHER:OFFER:SKU:VERSION, or an image's id."
        )
    return dict(zip(("publisher", "offer", "sku", "version"), parts, strict=True))


def _default_image(request: LaunchRequest, size: Size) -> str:
    shape = request.offer.shape
    if shape.arch == "arm":
        return "Canonical:ubuntu-24_04-lts:server-arm64:latest"
    if "V2" not in size.capabilities.get("HyperVGenerations", "V2"):
        return "Canonical:ubuntu-24_04-lts:server-gen1:latest"
    amd = any(gpu.vendor == "amd" for gpu in shape.gpus)
    return f"{HPC_IMAGE}:{'2404-rocm' if amd else '2404'}:latest"


def zone_for(request: LaunchRequest) -> str:
    reservation = request.offer.reservation
    return "" if reservation and reservation.zone is None else request.zone


def vm_body(account: Account, request: LaunchRequest, slot: int, size: Size, site: Site) -> Json:
    name, tags = vm_name(request, slot), vm_tags(account, request, slot)
    properties: Json = {
        "hardwareProfile": {"vmSize": request.offer.instance_type},
        "storageProfile": _storage(name, image_for(account, request, size), request, size),
        "osProfile": _login(name, account.user or DEFAULT_USER, request.public_key),
        "networkProfile": _network(name, tags, account.public_ips, size, site),
    }
    if request.offer.spot:
        # An evicted VM stays in sight, deallocated, so that its end can be told from a deletion.
        properties |= {"priority": "Spot", "evictionPolicy": "Deallocate", "billingProfile": {"maxPrice": -1}}
    if site.reservation_group:
        properties["capacityReservation"] = {"capacityReservationGroup": {"id": site.reservation_group}}
    elif request.group:
        properties["proximityPlacementGroup"] = {"id": request.group.id}
    if site.scale_set:
        properties["virtualMachineScaleSet"] = {"id": site.scale_set}
    return {**names.placed(request.offer.region, zone_for(request)), "tags": tags, "properties": properties}


def _storage(name: str, image: Json, request: LaunchRequest, size: Size) -> Json:
    disk: Json = {
        "name": f"{name}-os",
        "createOption": "FromImage",
        "deleteOption": "Delete",
        "managedDisk": {"storageAccountType": size.disk_types[0]},
    }
    if wanted := request.offer.shape.disk_gb:
        hpc = f"{image.get('publisher')}:{image.get('offer')}" == HPC_IMAGE
        disk["diskSizeGB"] = max(wanted, HPC_IMAGE_GB) if hpc else wanted
    return {"imageReference": image, "osDisk": disk}


def _login(name: str, user: str, public_key: str) -> Json:
    key = {"path": f"/home/{user}/.ssh/authorized_keys", "keyData": public_key}
    return {
        "computerName": name,
        "adminUsername": user,
        "linuxConfiguration": {"disablePasswordAuthentication": True, "ssh": {"publicKeys": [key]}},
    }


def _network(name: str, tags: dict[str, str], public: bool, size: Size, site: Site) -> Json:
    """Made by the VM's own call, so a refused VM leaves no interface or address behind."""
    ip: Json = {"primary": True, "subnet": {"id": site.subnet}}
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
        "networkSecurityGroup": {"id": site.security_group},
        "ipConfigurations": [{"name": "primary", "properties": ip}],
    }
    return {
        "networkApiVersion": "2022-11-01",
        "networkInterfaceConfigurations": [{"name": f"{name}-nic", "tags": tags, "properties": interface}],
    }
