"""Emulates VPCs, subnets, firewall rules and placement policies."""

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
        """Checks an interface's network and subnet, and returns its VPC."""
        network, subnet = wire.path_of(link["network"]), wire.path_of(link.get("subnetwork", ""))
        if network not in self.vpcs:
            raise Refusal("not-found", f"The resource '{network}' was not found")
        if subnet or wire.last(network) != "default":
            fits = self.subnets.get(subnet) == network and f"/regions/{region}/" in subnet
            require(fits, "networkInterfaces", "The subnetwork must be in the network and the region.")
        return network

    @route("subnetworks.get", "read", "GET /regions/{region}/subnetworks/{name}", "compute.subnetworks.get")
    def get_subnet(self, request):
        path = f"regions/{request.region}/subnetworks/{request.name}"
        if network := self.subnets.get(f"projects/{request.project}/{path}"):
            return {
                "name": request.name,
                "network": wire.ROOT + network,
                "selfLink": wire.url(path, request.project),
            }
        raise wire.missing(path, request.project)

    @route("networks.get", "read", "GET /global/networks/{name}", "compute.networks.get")
    def get_network(self, request):
        zone = self.vpcs[f"projects/{request.project}/global/networks/{request.name}"]
        profile = {"networkProfile": wire.url(f"global/networkProfiles/{zone}-vpc-roce")} if zone else {}
        return {"name": request.name, **profile}

    def _add(self, resources, request, scope, collection, kind):
        name = request.body["name"]
        wire.check_name(name)
        if name in resources:
            raise wire.taken(f"{scope}/{collection}/{name}")
        resources[name] = RigThing(name, request.region, kind=kind, extra=request.body)
        return self.begin(scope, "insert", f"{collection}/{name}")

    @route("firewalls.insert", "create_helper", "POST /global/firewalls", "compute.firewalls.create")
    def insert_firewall(self, request):
        self.need("compute.networks.updatePolicy")
        rule, network = request.body, wire.path_of(request.body["network"])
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
        return self._add(self.helper_by_id, request, "global", "firewalls", "firewall")

    @route("firewalls.list", "helpers", "GET /global/firewalls", "compute.firewalls.list")
    def list_firewalls(self, request):
        theirs = {"name": "default-allow-ssh", "description": "Allow SSH from anywhere"}
        return self.listing(request, [theirs, *(rule.extra for rule in self.helper_by_id.values())])

    @route("firewalls.delete", "delete_helper", "DELETE /global/firewalls/{name}", "compute.firewalls.delete")
    def delete_firewall(self, request):
        if not self.helper_by_id.pop(request.name, None):
            raise wire.missing(f"global/firewalls/{request.name}")
        return self.begin("global", "delete", f"firewalls/{request.name}")

    @route(
        "resource_policies.insert",
        "create_group",
        "POST /regions/{region}/resourcePolicies",
        "compute.resourcePolicies.create",
    )
    def insert_policy(self, request):
        require("groupPlacementPolicy" in request.body, "groupPlacementPolicy", "A policy needs a kind.")
        return self._add(self.group_by_id, request, f"regions/{request.region}", "resourcePolicies", "group")

    @route(
        "resource_policies.list",
        "groups",
        "GET /regions/{region}/resourcePolicies",
        "compute.resourcePolicies.list",
    )
    def list_policies(self, request):
        return self.listing(
            request, [group.extra for group in self.group_by_id.values() if group.region == request.region]
        )

    @route(
        "resource_policies.delete",
        "delete_group",
        "DELETE /regions/{region}/resourcePolicies/{name}",
        "compute.resourcePolicies.delete",
    )
    def delete_policy(self, request):
        group = self.group_by_id.get(request.name)
        if group is None or group.region != request.region:
            raise wire.missing(f"regions/{request.region}/resourcePolicies/{request.name}")
        self.remove_group(group)
        return self.begin(f"regions/{request.region}", "delete", f"resourcePolicies/{request.name}")
