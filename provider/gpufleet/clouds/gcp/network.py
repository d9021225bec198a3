"""Finds subnets, makes our firewall rules, and lays out a new machine's interfaces."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpufleet.clouds.errors import CloudError, NoCapacity
from gpufleet.clouds.gcp.api import MAX_THREADS, Api
from gpufleet.clouds.gcp.errors import AlreadyExists, NotFound
from gpufleet.clouds.gcp.families import CLUSTER_INTERFACES
from gpufleet.clouds.gcp.names import BACKEND, basename, digest, log, name_filter, relative_path
from gpufleet.clouds.gcp.tags import parse_description, to_description
from gpufleet.model.cloud import Account, AuxResource, LaunchRequest, Network, Ref
from gpufleet.parallel import in_parallel

_ANYWHERE = ["0.0.0.0/0"]


@dataclass(frozen=True)
class Subnet:
    """A subnet and its VPC, as `projects/...` paths."""

    network: str
    subnetwork: str | None = None  # None lets the default VPC pick its own

    def fields(self) -> dict[str, Any]:
        """Returns the fields that put an interface in this subnet."""
        return {"network": self.network, **({"subnetwork": self.subnetwork} if self.subnetwork else {})}


def _configured_network(account: Account, region: str) -> Network:
    if account.networks is None:
        return Network()
    network = account.networks.get(region)
    if network is None or not network.subnets:
        raise NoCapacity(f"backends.gcp.network has no subnet in {region}.")
    return network


def _find_subnet(api: Api, region: str, name: str) -> Subnet:
    parts = relative_path(name).split("/")
    if "regions" in parts[:-1] and parts[parts.index("regions") + 1] != region:
        raise CloudError(f"backends.gcp.network: the subnet {name} is not in {region}.")
    project = parts[1] if parts[0] == "projects" and len(parts) > 2 else api.project
    found = api.find("subnetworks.get", project=project, region=region, subnetwork=parts[-1])
    if found is None:
        raise CloudError(f"backends.gcp.network: project {project} has no subnet {name} in {region}.")
    return Subnet(relative_path(found.network), relative_path(found.self_link))


def primary_subnet(api: Api, region: str) -> Subnet:
    """Returns the subnet of a machine's first interface: the first configured one, or the default VPC's."""
    subnets = _configured_network(api.account, region).subnets
    return (
        _find_subnet(api, region, subnets[0])
        if subnets
        else Subnet(f"projects/{api.project}/global/networks/default")
    )


def cluster_interfaces(api: Api, request: LaunchRequest) -> list[dict[str, Any]]:
    """Returns the extra interfaces of an A3 or A4 machine in a cluster."""
    offer = request.offer
    if not request.cluster or offer.instance_type not in CLUSTER_INTERFACES:
        return []
    subnets = _configured_network(api.account, offer.region).cluster_subnets
    if not subnets:
        log.warning(
            "%s nodes get one interface: backends.gcp.network has no cluster subnets", offer.instance_type
        )
        return []
    plain, rdma = _split_by_vpc_kind(
        api,
        in_parallel(lambda name: _find_subnet(api, offer.region, name), subnets, MAX_THREADS),
        request.zone,
    )
    plain_count, rdma_count = CLUSTER_INTERFACES[offer.instance_type]
    if len(plain) < plain_count or len(rdma) < rdma_count:
        raise NoCapacity(
            f"A cluster of {offer.instance_type} in {request.zone} needs cluster subnets in {plain_count} "
            f"ordinary VPCs and {rdma_count} in that zone's RoCE VPC; backends.gcp.network has "
            f"{len(plain)} and {len(rdma)}."
        )
    return [{**subnet.fields(), "nic_type": "GVNIC"} for subnet in plain[:plain_count]] + [
        {**subnet.fields(), "nic_type": "MRDMA"} for subnet in rdma[:rdma_count]
    ]


def _split_by_vpc_kind(api: Api, subnets: Sequence[Subnet], zone: str) -> tuple[list[Subnet], list[Subnet]]:
    """Returns one subnet of each ordinary VPC, and the subnets of this zone's RoCE VPC."""
    by_network = defaultdict(list)
    for subnet in subnets:
        by_network[subnet.network].append(subnet)
    networks = in_parallel(
        lambda path: api.call("networks.get", project=path.split("/")[1], network=basename(path)),
        by_network,
        MAX_THREADS,
    )
    plain, rdma = [], []
    for network, members in zip(networks, by_network.values(), strict=True):
        if not network.network_profile:
            plain.append(members[0])
        elif basename(network.network_profile).startswith(f"{zone}-"):
            rdma = members
    return plain, rdma


def firewall_tags(api: Api, owner: str, region: str, subnet: Subnet) -> list[str]:
    """Returns a new machine's network tags: the configured ones, or those of our rules, made if missing."""
    if configured := _configured_network(api.account, region).security_groups:
        return list(configured)
    if api.account.networks and subnet.network.split("/")[1] != api.project and not api.project.isdigit():
        raise CloudError(
            f"backends.gcp.network: {subnet.network} is a Shared VPC, where gpufleet makes no firewall "
            "rules. Set security_groups to a network tag that its rules open SSH for."
        )
    # Rules are global. Each region has its own, so that clearing one region cannot cut off another.
    stack_tag, region_tag = f"gf-{owner}", f"gf-{owner}-{digest(region, subnet.network)}"
    everything = [{"I_p_protocol": "all"}]
    rules: dict[str, dict[str, Any]] = {
        "ssh": {"allowed": [{"I_p_protocol": "tcp", "ports": ["22"]}], "source_ranges": _ANYWHERE},
        "peers": {"allowed": everything, "source_tags": [stack_tag]},
        # Beats the default VPC's own rules, at 65534, and yields to those that users add, at 1000.
        "rest": {"denied": everything, "source_ranges": _ANYWHERE, "priority": 65000},
    }
    common = {
        "network": subnet.network,
        "target_tags": [region_tag],
        "description": to_description(owner=owner, region=region),
    }
    present = {aux_resource.ref.id for aux_resource in firewalls(api, region, owner)}
    wanted = [{"name": f"{region_tag}-{kind}", **common, **rule} for kind, rule in rules.items()]
    in_parallel(
        lambda rule: _add_rule(api, rule),
        [rule for rule in wanted if rule["name"] not in present],
        MAX_THREADS,
    )
    return [stack_tag, region_tag]


def _add_rule(api: Api, rule: dict[str, Any]) -> None:
    try:
        with suppress(AlreadyExists):
            api.run_operation("firewalls.insert", firewall_resource=rule)
    except NotFound as error:
        raise CloudError(f"{error}. Set backends.gcp.network to `managed` or to existing subnets.") from error


def firewalls(api: Api, region: str, owner: str | None) -> list[AuxResource]:
    """Returns the firewall rules that we made for this region, for the owner or for any owner."""
    rules = api.items("firewalls.list", filter=name_filter(owner))
    return [
        AuxResource(Ref(BACKEND, region, "", rule.name), fields["owner"], "firewall")
        for rule in rules
        if (fields := parse_description(rule.description)).get("region") == region
    ]
