"""The account's SSH keys. A launch must name one, so each stack has one for each region that it uses."""

import threading

from gpufleet.clouds.aux_names import aux_name, aux_owner
from gpufleet.clouds.errors import InUse
from gpufleet.clouds.lambdalabs.api import Api
from gpufleet.model.cloud import AuxResource, LaunchRequest, Ref

# Held from looking for a key until it is used or deleted. Two creates at once can make two keys of one name.
LOCK = threading.Lock()


def ensure_key(api: Api, request: LaunchRequest) -> str:
    """Returns the name of the request's key, which it adds if the account lacks it."""
    public_key = request.public_key.strip()
    name = aux_name(request.owner, request.offer.region, public_key)
    found = [key for key in api.call("GET", "/ssh-keys") if key["name"] == name]
    if not found:
        api.call("POST", "/ssh-keys", {"name": name, "public_key": public_key})
    for duplicate in found[1:]:  # a launch fails on a name that two keys have
        api.call("DELETE", f"/ssh-keys/{duplicate['id']}", allow=(404,))
    return name


def list_keys(api: Api, region: str, owner: str | None) -> list[AuxResource]:
    """Returns the keys that the owner's launches, or anyone's, have made for the region."""
    ours = [
        (key, whose)
        for key in api.call("GET", "/ssh-keys")
        if (whose := aux_owner(key["name"], region)) and owner in (None, whose)
    ]
    instances = api.instances() if ours else []
    used = {name for each in instances if each["status"] != "terminated" for name in each["ssh_key_names"]}
    return [
        AuxResource(Ref("lambda", region, "", key["id"]), whose, "SSH key", in_use=key["name"] in used)
        for key, whose in ours
    ]


def delete_key(api: Api, key: AuxResource) -> None:
    """Deletes the key unless it is gone. Raises InUse while a machine has it, which Lambda doesn't check."""
    with LOCK:
        if any(each.ref == key.ref and each.in_use for each in list_keys(api, key.ref.region, key.owner)):
            raise InUse(f"A machine in lambda {key.ref.region} still has the SSH key {key.ref.id}.")
        api.call("DELETE", f"/ssh-keys/{key.ref.id}", allow=(404,))
