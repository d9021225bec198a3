"""VPCs, subnets, firewall rules and placement policies."""

from tests.rigs.cloud_state import Refusal, RigThing
from tests.rigs.gcp import wire
from tests.rigs.gcp.wire import PROJECT, require, route


class Networks:
    def reset_networks(self):
        self.vpcs = {f"projects/{PROJECT}/global/networks/default": None}  # to the zone of a RoCE VPC
        self.subnets = {}  # to their VPCs

    def add_subnet(self, name, vpc=None, region=None, project=PROJECT, roce_zone=None):
        network = f"projects/{project}/global/networks/{vpc or name}"
        subnet = f"projects/{project}/regions/{region or self.region}/subnetworks/{name}"
        self.vpcs[network], self.subnets[subnet] = roce_zone, network
        return subnet

    def check_link(self, link, region):
        """The VPC of an interface."""
        network, subnet = wire.path_of(link["network"]), wire.path_of(link.get("subnetwork", ""))
        if network not in self.vpcs:
            raise Refusal("not-found", f"The resource '{network}' was not found")
        if subnet or wire.last(network) != "default":
            fits = self.subnets.get(subnet) == network and f"/regions/{region}/" in subnet
            require(fits, "networkInterfaces", "The subnetwork must be in the network and the region.")
        return network

    @route("subnetworks.get", "read", "GET /regions/{region}/subnetworks/{name}", "compute.subnetworks.get")
    def get_subnet(self, ask):
        path = f"regions/{ask.region}/subnetworks/{ask.name}"
        if network := self.subnets.get(f"projects/{ask.project}/{path}"):
            return {"name": ask.name, "network": wire.ROOT + network, "selfLink": wire.url(path, ask.project)}
        raise wire.missing(path, ask.project)

    @route("networks.get", "read", "GET /global/networks/{name}", "compute.networks.get")
    def get_network(self, ask):
        zone = self.vpcs[f"projects/{ask.project}/global/networks/{ask.name}"]
        profile = {"networkProfile": wire.url(f"global/networkProfiles/{zone}-vpc-roce")} if zone else {}
        return {"name": ask.name, **profile}

    def _add(self, things, ask, scope, collection, kind):
        name = ask.body["name"]
        wire.check_name(name)
        if name in things:
            raise wire.taken(f"{scope}/{collection}/{name}")
        things[name] = RigThing(name, ask.region, kind=kind, extra=ask.body)
        return self.begin(scope, "insert", f"{collection}/{name}")

    @route("firewalls.insert", "create_helper", "POST /global/firewalls", "compute.firewalls.create")
    def insert_firewall(self, ask):
        self.need("compute.networks.updatePolicy")
        rule, network = ask.body, wire.path_of(ask.body["network"])
        if network not in self.vpcs:
            raise Refusal("not-found", f"The resource '{network}' was not found")
        require(network.startswith(f"projects/{PROJECT}/"), "network", "It must be in the rule's project.")
        require(
            ("allowed" in rule) != ("denied" in rule), "allowed", "Give exactly one of allowed and denied."
        )
        require(
            all("IPProtocol" in entry for entry in rule.get("allowed") or rule["denied"]),
            "allowed",
            "No protocol.",
        )
        return self._add(self.helper_by_id, ask, "global", "firewalls", "firewall")

    @route("firewalls.list", "helpers", "GET /global/firewalls", "compute.firewalls.list")
    def list_firewalls(self, ask):
        theirs = {"name": "default-allow-ssh", "description": "Allow SSH from anywhere"}
        return self.listing(ask, [theirs, *(rule.extra for rule in self.helper_by_id.values())])

    @route("firewalls.delete", "delete_helper", "DELETE /global/firewalls/{name}", "compute.firewalls.delete")
    def delete_firewall(self, ask):
        if not self.helper_by_id.pop(ask.name, None):
            raise wire.missing(f"global/firewalls/{ask.name}")
        return self.begin("global", "delete", f"firewalls/{ask.name}")

    @route(
        "resource_policies.insert",
        "create_group",
        "POST /regions/{region}/resourcePolicies",
        "compute.resourcePolicies.create",
    )
    def insert_policy(self, ask):
        require("groupPlacementPolicy" in ask.body, "groupPlacementPolicy", "A policy needs a kind.")
        return self._add(self.group_by_id, ask, f"regions/{ask.region}", "resourcePolicies", "group")

    @route(
        "resource_policies.list",
        "groups",
        "GET /regions/{region}/resourcePolicies",
        "compute.resourcePolicies.list",
    )
    def list_policies(self, ask):
        return self.listing(
            ask, [group.extra for group in self.group_by_id.values() if group.region == ask.region]
        )

    @route(
        "resource_policies.delete",
        "delete_group",
        "DELETE /regions/{region}/resourcePolicies/{name}",
        "compute.resourcePolicies.delete",
    )
    def delete_policy(self, ask):
        group = self.group_by_id.get(ask.name)
        if group is None or group.region != ask.region:
            raise wire.missing(f"regions/{ask.region}/resourcePolicies/{ask.name}")
        self.remove_group(group)
        return self.begin(f"regions/{ask.region}", "delete", f"resourcePolicies/{ask.name}")
