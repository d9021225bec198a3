"""Makes, finds and deletes what a launch leaves in a Verda project: SSH keys, scripts and OS disks.

None of these can have tags, so each is recognised by its name.
"""

from collections.abc import Iterator
from contextlib import suppress

from gpufleet.clouds.aux_names import aux_name, aux_owner
from gpufleet.clouds.errors import InUse
from gpufleet.clouds.verda.api import Api, Json, NotFound, ref_of
from gpufleet.clouds.verda.instances import machine_of, present_instances
from gpufleet.clouds.verda.storage import delete_volume, present_volumes
from gpufleet.model.cloud import AuxResource, LaunchRequest

KEY, SCRIPT, OS_DISK = "SSH key", "startup script", "OS disk"
_PATHS = {KEY: "/ssh-keys", SCRIPT: "/scripts"}
_FIELDS = {KEY: "key", SCRIPT: "script"}


def find_or_create(api: Api, kind: str, request: LaunchRequest, text: str) -> str:
    """Returns the id of the owner's key or script with this text in the request's region."""
    name = aux_name(request.owner, request.offer.region, text)
    found = next((row["id"] for row in api.rows(_PATHS[kind]) if row["name"] == name), None)
    return found or api.create(_PATHS[kind], {"name": name, _FIELDS[kind]: text})


def os_disk_name(owner: str, region: str, token: str, slot: int) -> str:
    return aux_name(owner, region, f"{token}/{slot}")


def aux_resources(api: Api, region: str, owner: str | None) -> list[AuxResource]:
    found = [(kind, row) for kind in (OS_DISK, SCRIPT, KEY) for row in _rows(api, kind, region, owner)]
    # Listed last, so that a machine that is made meanwhile is seen to have its things.
    held = set(_held(api)) if found else set()
    return [
        AuxResource(ref_of(region, row["id"]), _owner(row, region), kind, _is_in_use(kind, row, held))
        for kind, row in found
        if kind != OS_DISK or row["id"] not in held  # that one is part of its machine
    ]


def delete_aux_resource(api: Api, resource: AuxResource) -> None:
    kind, ref = resource.kind, resource.ref
    for row in _rows(api, kind, ref.region, resource.owner):
        if row["id"] != ref.id:
            continue
        if _is_in_use(kind, row, set(_held(api))):
            raise InUse(f"verda's {kind} {row['name']} is in use")
        if kind == OS_DISK:
            delete_volume(api, ref.id)
        else:
            with suppress(NotFound):
                api.call("DELETE", f"{_PATHS[kind]}/{ref.id}")


def _owner(row: Json, region: str) -> str:
    return aux_owner(row.get("name") or "", region)


def _rows(api: Api, kind: str, region: str, owner: str | None) -> list[Json]:
    if kind == OS_DISK:
        rows = [row for row in present_volumes(api, region) if row["is_os_volume"]]
    else:
        rows = api.rows(_PATHS[kind])
    return [row for row in rows if (found := _owner(row, region)) and owner in (None, found)]


def _held(api: Api) -> Iterator[str | None]:
    """Yields the id of each thing that an instance has, and the name of an OS disk that it has yet to get."""
    for instance in present_instances(api):
        yield from (instance.get("os_volume_id"), instance.get("startup_script_id"))
        yield from instance.get("ssh_key_ids") or ()
        if not instance.get("os_volume_id") and (machine := machine_of(instance)):
            yield os_disk_name(machine.owner, machine.ref.region, machine.token, machine.slot)


def _is_in_use(kind: str, row: Json, held: set[str | None]) -> bool:
    # An OS disk in any other state may be a machine's that is not listed yet, or is being cloned.
    is_busy = kind == OS_DISK and row["status"] != "detached"
    return is_busy or not held.isdisjoint((row["id"], row["name"]))
