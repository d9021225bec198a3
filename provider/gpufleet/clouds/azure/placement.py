"""What keeps a cluster together: a proximity placement group, and a scale set for InfiniBand."""

from contextlib import suppress

from gpufleet.clouds.azure import names
from gpufleet.clouds.azure.api import COMPUTE_API, Arm, Json, Part
from gpufleet.clouds.azure.errors import Missing, translated
from gpufleet.clouds.azure.instances import list_vms
from gpufleet.clouds.azure.names import canonical, group_and_name, linked
from gpufleet.clouds.azure.resource_groups import helper_tags, resource_group
from gpufleet.clouds.azure.vm_spec import zone_for
from gpufleet.clouds.errors import InUse
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, Group, LaunchRequest, Ref
from gpufleet.model.offers import Offer


class Placement(Part):
    def create_group(self, owner: str, fleet: str, offer: Offer, zone: str) -> Group:
        home = resource_group(self.arm, owner, offer.region, "machines")
        name = names.unique_name(fleet, owner, offer.region, zone, offer.instance_type)
        group_id = f"{home}/{names.PLACEMENT_GROUPS}/{name}"
        body = {
            **names.placed(offer.region, zone),
            "tags": {**helper_tags(self.arm, owner), FLEET_TAG: fleet},
            "properties": {
                "proximityPlacementGroupType": "Standard",
                "intent": {"vmSizes": [offer.instance_type]},
            },
        }
        with translated(f"make the proximity placement group {name}"):
            self.arm.compute.proximity_placement_groups.create_or_update(*group_and_name(group_id), body)
        return _group({**body, "id": group_id})

    def groups(self, region: str, owner: str | None) -> list[Group]:
        path = f"{self.arm.scope}/{names.PLACEMENT_GROUPS}"
        listed = self.arm.listing(path, COMPUTE_API, "list proximity placement groups")
        return [_group(group) for group in names.owned(listed, region, owner)]

    def delete_group(self, ref: Ref) -> None:
        doing = f"delete {ref.id}"
        group = self.arm.get(ref.id, COMPUTE_API, doing)
        if group is None:
            return
        if members := group["properties"].get("virtualMachines"):
            raise InUse(f"Azure's placement group {group['name']} still holds {len(members)} VMs.")
        for scale_set in group["properties"].get("virtualMachineScaleSets") or []:
            delete_scale_set(self.arm, scale_set["id"])
        with suppress(Missing), translated(doing):
            self.arm.compute.proximity_placement_groups.delete(*group_and_name(ref.id))


def _group(group: Json) -> Group:
    return Group(names.ref_of(group), group["tags"][OWNER_TAG], group["tags"].get(FLEET_TAG, ""))


def make_scale_set(arm: Arm, home: str, request: LaunchRequest) -> str:
    """VMs share an InfiniBand fabric only within a scale set or an availability set.

    An availability set would take them out of their zone, and so away from their volumes.
    """
    offer, zone = request.offer, zone_for(request)
    group = request.group.id if request.group and not offer.reservation else ""
    identity = request.owner, offer.region, zone, offer.instance_type, group
    name = names.unique_name(request.fleet, *identity, suffix="fabric")
    scale_set_id = f"{home}/{names.SCALE_SETS}/{name}"
    properties: Json = {
        "orchestrationMode": "Flexible",
        "singlePlacementGroup": True,
        "platformFaultDomainCount": 1,
    }
    if group:
        properties["proximityPlacementGroup"] = {"id": group}
    tags = {**helper_tags(arm, request.owner), FLEET_TAG: request.fleet}
    body = {**names.placed(offer.region, zone), "tags": tags, "properties": properties}
    create = arm.compute.virtual_machine_scale_sets.begin_create_or_update
    arm.finish(f"make the scale set {name}", create, *group_and_name(scale_set_id), body)
    return scale_set_id


def scale_sets_in_use(vms: list[Json]) -> set[str]:
    return {linked(vm["properties"], "virtualMachineScaleSet") for vm in vms}


def delete_scale_set(arm: Arm, scale_set_id: str) -> None:
    # Azure would delete its VMs along with it.
    if canonical(scale_set_id) in scale_sets_in_use(list_vms(arm, names.group_id(scale_set_id))):
        raise InUse(f"Azure's scale set {scale_set_id} still holds VMs.")
    with suppress(Missing):
        delete = arm.compute.virtual_machine_scale_sets.begin_delete
        arm.finish(f"delete {scale_set_id}", delete, *group_and_name(scale_set_id))
