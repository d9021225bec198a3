"""Finds subnets, makes our security group, and lays out a new machine's interfaces."""

from collections.abc import Sequence

from gpufleet.clouds.aws import families
from gpufleet.clouds.aws.api import Api, Json, ignoring, where
from gpufleet.clouds.aws.errors import code_of
from gpufleet.clouds.aws.tags import owned_by, tag_specifications
from gpufleet.clouds.errors import CloudError, NoCapacity, OutcomeUnknown
from gpufleet.model.cloud import OWNER_TAG, STACK_TAG, LaunchRequest, Network

_SSH = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}


def subnets_by_zone(api: Api, region: str) -> dict[str, Json]:
    """Returns a subnet for each zone: the first configured one, or else the default VPC's."""
    if api.account.networks is None:
        default = [where("default-for-az", "true")]
        subnets = api.cached(
            ("default subnets", region),
            lambda: api.items(region, "DescribeSubnets", "Subnets", Filters=default),
        )
        return {subnet["AvailabilityZone"]: subnet for subnet in subnets}
    return _first_in_each_zone(api, region, _configured_network(api, region).subnets)


def interfaces(api: Api, request: LaunchRequest, efa_count: int) -> list[Json]:
    """Returns a launch's `NetworkInterfaces`, making our security group if none is configured."""
    region, name = request.offer.region, request.offer.instance_type
    subnet = subnets_by_zone(api, region).get(request.zone)
    if not subnet:
        raise NoCapacity(f"AWS {request.zone} has no subnet in backends.aws.network")
    network = _configured_network(api, region)
    groups = configured_security_groups(api, region) or [
        _ensure_security_group(api, request, subnet["VpcId"], efa_count > 0)
    ]
    common = {"Groups": groups, "DeleteOnTermination": True}
    primary = {**common, "DeviceIndex": 0, "SubnetId": subnet["SubnetId"]}
    cards = range(families.first_efa_card(name), families.first_efa_card(name) + efa_count)
    if 0 in cards:
        primary["InterfaceType"] = "efa"
    if not any(cards):
        return [{**primary, "AssociatePublicIpAddress": api.account.public_ips}]
    # With several interfaces AWS gives no public address: finish_boot does.
    fabric = _first_in_each_zone(api, region, network.cluster_subnets).get(request.zone, subnet)
    return [{**primary, "NetworkCardIndex": 0}] + [
        {
            **common,
            "NetworkCardIndex": card,
            "DeviceIndex": 1,
            "SubnetId": fabric["SubnetId"],
            "InterfaceType": "efa" if families.card_has_address(name, card) else "efa-only",
        }
        for card in cards
        if card
    ]


def configured_security_groups(api: Api, region: str) -> list[str]:
    return list(_configured_network(api, region).security_groups)


def our_security_groups(api: Api, region: str, owner: str | None) -> list[Json]:
    return api.items(region, "DescribeSecurityGroups", "SecurityGroups", Filters=[owned_by(owner)])


def evict_security_groups(api: Api, region: str) -> None:
    api.evict(("security groups", region))


def _configured_network(api: Api, region: str) -> Network:
    return (api.account.networks or {}).get(region, Network())


def _first_in_each_zone(api: Api, region: str, ids: Sequence[str]) -> dict[str, Json]:
    if not ids:
        return {}
    filters = [where("subnet-id", *ids)]
    found = api.cached(
        ("subnets", region, *ids), lambda: api.items(region, "DescribeSubnets", "Subnets", Filters=filters)
    )
    by_id = {subnet["SubnetId"]: subnet for subnet in found}
    if missing := [name for name in ids if name not in by_id]:
        api.evict(("subnets", region, *ids))
        raise CloudError(
            f"backends.aws.network: {region} has no subnet {', '.join(missing)}. Check the id and its region."
        )
    return {by_id[name]["AvailabilityZone"]: by_id[name] for name in reversed(ids)}


def _ensure_security_group(api: Api, request: LaunchRequest, vpc: str, efa: bool) -> str:
    """Returns the id of the owner's security group in the VPC, making it and its rules where missing.

    Each rule is checked apart, since an interrupted `up` may have made the group and not opened it.
    """
    region = request.offer.region
    with api.lock(("changing security groups", region)):
        known: dict[tuple[str, str], Json] = api.cached(("security groups", region), dict)
        if (request.owner, vpc) not in known:
            known[request.owner, vpc] = _find_or_create_group(api, request, vpc)
        group = known[request.owner, vpc]
        group_id: str = group["GroupId"]
        members = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]}
        # Any SSH rule will do: one that the user has narrowed stays narrow.
        has_ssh = any(rule.get("FromPort") == 22 for rule in group["IpPermissions"])
        inbound = ([] if has_ssh else [_SSH]) + (
            [] if _admits(group["IpPermissions"], group_id) else [members]
        )
        try:
            if inbound:
                with ignoring("InvalidPermission.Duplicate"):
                    api.call(region, "AuthorizeSecurityGroupIngress", GroupId=group_id, IpPermissions=inbound)
                group["IpPermissions"] += inbound
            # EFA traffic isn't IP, so the default outbound rule doesn't cover it.
            if efa and not _admits(group["IpPermissionsEgress"], group_id):
                with ignoring("InvalidPermission.Duplicate"):
                    api.call(
                        region, "AuthorizeSecurityGroupEgress", GroupId=group_id, IpPermissions=[members]
                    )
                group["IpPermissionsEgress"].append(members)
        except CloudError as error:
            del known[request.owner, vpc]
            if code_of(error) == "InvalidGroup.NotFound":
                raise OutcomeUnknown(f"AWS {region} doesn't show the new {group_id} yet") from error
            raise
        return group_id


def _admits(rules: list[Json], group_id: str) -> bool:
    """Returns whether one of the rules names this security group."""
    return any(pair.get("GroupId") == group_id for rule in rules for pair in rule.get("UserIdGroupPairs", ()))


def _find_or_create_group(api: Api, request: LaunchRequest, vpc: str) -> Json:
    region, name = request.offer.region, f"gpufleet-{request.owner}"
    no_rules: Json = {"IpPermissions": [], "IpPermissionsEgress": []}
    for group in our_security_groups(api, region, request.owner):
        if group.get("VpcId") == vpc:
            return {**no_rules, **group}
    stack = {key: value for key, value in request.tags.items() if key == STACK_TAG}
    tags = {**api.account.tags, **stack, OWNER_TAG: request.owner}
    with ignoring("InvalidGroup.Duplicate"):
        created = api.call(
            region,
            "CreateSecurityGroup",
            GroupName=name,
            Description="SSH from outside, and anything between the nodes of one gpufleet stack",
            VpcId=vpc,
            TagSpecifications=tag_specifications(tags, "security-group"),
        )
        return {**no_rules, "GroupId": created["GroupId"]}
    raise OutcomeUnknown(f"AWS {region} has the security group {name}, but doesn't show it yet")
