"""Where a machine's interfaces go, and the firewall rules in front of them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpufleet.clouds.errors import CloudError, NoCapacity
from gpufleet.clouds.gcp.api import Api, together
from gpufleet.clouds.gcp.errors import AlreadyExists, NotFound
from gpufleet.clouds.gcp.families import CLUSTER_INTERFACES
from gpufleet.clouds.gcp.names import BACKEND, describe, described, digest, last, log, name_filter, relative
from gpufleet.model.cloud import Account, AuxResource, LaunchRequest, Network, Ref

_ANYWHERE = ["0.0.0.0/0"]


@dataclass(frozen=True)
class Link:
    """A VPC and one of its subnets, as `projects/...` paths."""

    network: str
    subnetwork: str | None = None  # None lets the default VPC pick its own

    def fields(self) -> dict[str, Any]:
        return {"network": self.network, **({"subnetwork": self.subnetwork} if self.subnetwork else {})}


def _configured(account: Account, region: str) -> Network:
    if account.networks is None:
        return Network()
    network = account.networks.get(region)
    if network is None or not network.subnets:
        raise NoCapacity(f"backends.gcp.network has no subnet in {region}.")
    return network


def _link(api: Api, region: str, subnet: str) -> Link:
    parts = relative(subnet).split("/")
    if "regions" in parts[:-1] and parts[parts.index("regions") + 1] != region:
        raise CloudError(f"backends.gcp.network: the subnet {subnet} is not in {region}.")
    project = parts[1] if parts[0] == "projects" and len(parts) > 2 else api.project
    found = api.find("subnetworks.get", project=project, region=region, subnetwork=parts[-1])
    if found is None:
        raise CloudError(f"backends.gcp.network: project {project} has no subnet {subnet} in {region}.")
    return Link(relative(found.network), relative(found.self_link))


def primary(api: Api, account: Account, region: str) -> Link:
    subnets = _configured(account, region).subnets
    return (
        _link(api, region, subnets[0]) if subnets else Link(f"projects/{api.project}/global/networks/default")
    )


def cluster_interfaces(api: Api, account: Account, request: LaunchRequest) -> list[dict[str, Any]]:
    """The extra interfaces of A3 and A4 nodes."""
    offer = request.offer
    if not request.cluster or offer.instance_type not in CLUSTER_INTERFACES:
        return []
    subnets = _configured(account, offer.region).cluster_subnets
    if not subnets:
        log.warning(
            "%s nodes get one interface: backends.gcp.network has no cluster subnets", offer.instance_type
        )
        return []
    plain, rdma = _sort_links(
        api, together(lambda name: _link(api, offer.region, name), subnets), request.zone
    )
    plain_count, rdma_count = CLUSTER_INTERFACES[offer.instance_type]
    if len(plain) < plain_count or len(rdma) < rdma_count:
        raise NoCapacity(
            f"A cluster of {offer.instance_type} in {request.zone} needs cluster subnets in {plain_count} "
            f"ordinary VPCs and {rdma_count} in that zone's RoCE VPC; backends.gcp.network has "
            f"{len(plain)} and {len(rdma)}."
        )
    return [{**link.fields(), "nic_type": "GVNIC"} for link in plain[:plain_count]] + [
        {**link.fields(), "nic_type": "MRDMA"} for link in rdma[:rdma_count]
    ]


def _sort_links(api: Api, links: Sequence[Link], zone: str) -> tuple[list[Link], list[Link]]:
    """One subnet of each ordinary VPC, and those of this zone's RoCE VPC."""
    by_network = defaultdict(list)
    for link in links:
        by_network[link.network].append(link)
    networks = together(
        lambda path: api.call("networks.get", project=path.split("/")[1], network=last(path)), by_network
    )
    plain, rdma = [], []
    for network, members in zip(networks, by_network.values(), strict=True):
        if not network.network_profile:
            plain.append(members[0])
        elif last(network.network_profile).startswith(f"{zone}-"):
            rdma = members
    return plain, rdma


def firewall_tags(api: Api, account: Account, owner: str, region: str, link: Link) -> list[str]:
    """A new machine's network tags: the configured ones, or those of our own rules, made if missing."""
    if configured := _configured(account, region).security_groups:
        return list(configured)
    if account.networks and link.network.split("/")[1] != api.project and not api.project.isdigit():
        raise CloudError(
            f"backends.gcp.network: {link.network} is a Shared VPC, where gpufleet makes no firewall rules. "
            "Set security_groups to a network tag that its rules open SSH for."
        )
    # Rules are global. Each region has its own, so that clearing one region cannot cut off another.
    stack, here = f"gf-{owner}", f"gf-{owner}-{digest(region, link.network)}"
    everything = [{"I_p_protocol": "all"}]
    rules: dict[str, dict[str, Any]] = {
        "ssh": {"allowed": [{"I_p_protocol": "tcp", "ports": ["22"]}], "source_ranges": _ANYWHERE},
        "peers": {"allowed": everything, "source_tags": [stack]},
        # Beats the default VPC's own rules, at 65534, and yields to those that users add, at 1000.
        "rest": {"denied": everything, "source_ranges": _ANYWHERE, "priority": 65000},
    }
    common = {
        "network": link.network,
        "target_tags": [here],
        "description": describe(owner=owner, region=region),
    }
    present = {aux_resource.ref.id for aux_resource in firewalls(api, region, owner)}
    wanted = [{"name": f"{here}-{kind}", **common, **rule} for kind, rule in rules.items()]
    together(lambda rule: _add_rule(api, rule), [rule for rule in wanted if rule["name"] not in present])
    return [stack, here]


def _add_rule(api: Api, rule: dict[str, Any]) -> None:
    try:
        with suppress(AlreadyExists):
            api.change("firewalls.insert", firewall_resource=rule)
    except NotFound as error:
        raise CloudError(f"{error}. Set backends.gcp.network to `managed` or to existing subnets.") from error


def firewalls(api: Api, region: str, owner: str | None) -> list[AuxResource]:
    rules = api.items("firewalls.list", filter=name_filter(owner))
    return [
        AuxResource(Ref(BACKEND, region, "", rule.name), facts["owner"], "firewall")
        for rule in rules
        if (facts := described(rule.description)).get("region") == region
    ]
