"""What launches make on the side, found by tag across the subscription."""

from contextlib import suppress

from gpufleet.clouds.azure import names
from gpufleet.clouds.azure.api import COMPUTE_API, NETWORK_API, Json, Part
from gpufleet.clouds.azure.errors import Missing
from gpufleet.clouds.azure.instances import list_vms
from gpufleet.clouds.azure.names import canonical, group_and_name, linked, tags_of
from gpufleet.clouds.azure.placement import delete_scale_set, scale_sets_in_use
from gpufleet.clouds.azure.resource_groups import own_group_name
from gpufleet.clouds.azure.storage import delete_disk, list_disks
from gpufleet.clouds.errors import InUse
from gpufleet.model.cloud import FLEET_TAG, OWNER_TAG, VOLUME_TAG, AuxResource

RESOURCES_API = "2025-04-01"


class AuxResources(Part):
    def aux_resources(self, region: str, owner: str | None) -> list[AuxResource]:
        def ours(kind: str, api: str = NETWORK_API) -> list[Json]:
            listed = self.arm.listing(f"{self.arm.scope}/{kind}", api, f"list {kind.rsplit('/', 1)[-1]}")
            return names.owned(listed, region, owner)

        vms = list_vms(self.arm, self.arm.scope)
        # A VM that is being made has not yet taken up all its parts, which carry its token and slot.
        launching = {_launch_of(vm) for vm in vms if names.TOKEN_TAG in tags_of(vm)}
        homes = {names.group_id(vm["id"]) for vm in names.owned(vms, region, None)}
        nics = ours(names.INTERFACES)
        disks = names.owned(list_disks(self.arm, self.arm.scope), region, owner)
        fabrics = scale_sets_in_use(vms)
        found = [
            *(_leftover(n, "interface", _attached(n) or _launch_of(n) in launching) for n in nics),
            *(_leftover(a, "address", _launch_of(a) in launching) for a in ours(names.ADDRESSES)),
            *(
                _leftover(d, "os-disk", bool(d.get("managedBy")) or _launch_of(d) in launching)
                for d in disks
                if _is_os_disk(d)
            ),
            *(
                _leftover(s, "scale-set", canonical(s["id"]) in fabrics)
                for s in ours(names.SCALE_SETS, COMPUTE_API)
            ),
            *(_leftover(g, "security-group", _guards(g, vms)) for g in ours(names.SECURITY_GROUPS)),
        ]
        return found + self._resource_groups(region, owner, homes)

    def _resource_groups(self, region: str, owner: str | None, homes: set[str]) -> list[AuxResource]:
        """Not those that hold a volume or something of the user's: they must stay."""
        listed = self.arm.listing(f"{self.arm.scope}/resourcegroups", RESOURCES_API, "list resource groups")
        found = []
        for group in filter(_is_own_group, names.owned(listed, region, owner)):
            # The index can still show a volume that was deleted a moment ago.
            contents = [t for t in self._index(group["id"]) if not names.is_id(t["id"], names.DISKS)]
            contents += list_disks(self.arm, group["id"])
            if all(_is_disposable(thing, group["tags"][OWNER_TAG]) for thing in contents):
                placed = any(names.is_id(thing["id"], names.PLACEMENT_GROUPS) for thing in contents)
                found.append(_leftover(group, "resource-group", placed or canonical(group["id"]) in homes))
        return found

    def _index(self, group_id: str) -> list[Json]:
        """All that a group holds, by a listing that lags behind those of each kind."""
        return self.arm.listing(f"{group_id}/resources", RESOURCES_API, f"list {group_id}")

    def delete_aux_resource(self, aux_resource: AuxResource) -> None:
        resource_id = aux_resource.ref.id
        if aux_resource.kind == "resource-group":
            self._delete_resource_group(resource_id)
        elif aux_resource.kind == "scale-set":
            delete_scale_set(self.arm, resource_id)
        elif aux_resource.kind == "os-disk":
            delete_disk(self.arm, resource_id)
        else:
            with suppress(Missing):
                delete = self.arm.generic.resources.begin_delete_by_id
                self.arm.finish(
                    f"delete {resource_id}", delete, resource_id.lstrip("/"), api_version=NETWORK_API
                )

    def _delete_resource_group(self, group_id: str) -> None:
        name = group_and_name(group_id)[0]
        contents = [*self._index(group_id), *list_disks(self.arm, group_id), *list_vms(self.arm, group_id)]
        if contents:
            raise InUse(f"Azure's resource group {name} still holds {contents[0]['name']}.")
        # Waited for, so that a later launch doesn't find it half gone.
        with suppress(Missing):
            self.arm.finish(
                f"delete the resource group {name}", self.arm.generic.resource_groups.begin_delete, name
            )


def _leftover(resource: Json, kind: str, in_use: bool) -> AuxResource:
    return AuxResource(names.ref_of(resource), resource["tags"][OWNER_TAG], kind, in_use)


def _launch_of(resource: Json) -> tuple[str | None, ...]:
    return tuple(tags_of(resource).get(key) for key in (OWNER_TAG, names.TOKEN_TAG, names.SLOT_TAG))


def _attached(nic: Json) -> bool:
    return bool(linked(nic["properties"], "virtualMachine"))


def _guards(security_group: Json, vms: list[Json]) -> bool:
    return bool(names.owned(vms, security_group["location"].lower(), security_group["tags"][OWNER_TAG]))


def _is_os_disk(disk: Json) -> bool:
    """By name as well as by the tags that it has from its VM, which a user's copy of it would also have."""
    tags = tags_of(disk)
    if VOLUME_TAG in tags or names.SLOT_TAG not in tags:
        return False
    identity = tags[OWNER_TAG], tags.get(names.TOKEN_TAG, "")
    vm_name = names.unique_name(tags.get(FLEET_TAG, ""), *identity, suffix=tags[names.SLOT_TAG])
    return bool(disk["name"].lower() == f"{vm_name}-os")


def _is_own_group(group: Json) -> bool:
    owner, region = group["tags"][OWNER_TAG], group["location"].lower()
    return group["name"] in (
        own_group_name(owner, region, "machines"),
        own_group_name(owner, region, "volumes"),
    )


def _is_disposable(thing: Json, owner: str) -> bool:
    if tags_of(thing).get(OWNER_TAG) != owner:
        return False
    return _is_os_disk(thing) if names.is_id(thing["id"], names.DISKS) else True
