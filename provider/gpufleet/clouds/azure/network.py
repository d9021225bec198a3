"""Checks the configured network, and makes our security group."""

from gpufleet.clouds.azure import names
from gpufleet.clouds.azure.api import NETWORK_API, Api
from gpufleet.clouds.azure.tags import aux_resource_tags
from gpufleet.clouds.errors import CloudError, NoCapacity
from gpufleet.model.cloud import Account, LaunchRequest, Network

_SSH_RULE = {
    "priority": 1000,
    "direction": "Inbound",
    "access": "Allow",
    "protocol": "Tcp",
    "sourceAddressPrefix": "*",
    "sourcePortRange": "*",
    "destinationAddressPrefix": "*",
    "destinationPortRange": "22",
}


def network_for(account: Account, region: str) -> Network:
    """Returns the region's configured network. Raises if it is missing or malformed."""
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


def security_group_for(api: Api, request: LaunchRequest, network: Network, resource_group: str) -> str:
    """Returns the id of the configured security group, or else of ours, which is made if missing."""
    if network.security_groups:
        return network.security_groups[0]
    owner, region = request.owner, request.offer.region
    group_id = f"{resource_group}/{names.SECURITY_GROUPS}/gpufleet-{owner}-{region}-ssh"
    action = "make a network security group"
    found = api.get(group_id, NETWORK_API, action)
    if found is None or names.provisioning_state(found) != "Succeeded":
        rules = {"securityRules": [{"name": "ssh", "properties": _SSH_RULE}]}
        body = {"location": region, "tags": aux_resource_tags(api, owner), "properties": rules}
        create = api.generic.resources.begin_create_or_update_by_id
        api.run_operation(action, create, group_id.lstrip("/"), body, api_version=NETWORK_API)
    return group_id
