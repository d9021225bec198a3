"""Lists and deletes Verda's instances."""

from collections.abc import Sequence

from gpufleet.clouds.errors import CloudError, InUse, OutcomeUnknown, Throttled
from gpufleet.clouds.marks import marked_machine
from gpufleet.clouds.rest import Reply
from gpufleet.clouds.verda.api import Api, Json, NotFound, error_of, ref_of
from gpufleet.clouds.verda.tags import tags_of
from gpufleet.model.cloud import Machine, Ref

_GONE = ("discontinued", "notfound")
# These are reported as stopped, since they stay until they are deleted.
_REASONS = {
    "offline": "shut down",
    "no_capacity": "Verda had no capacity for it",
    "installation_failed": "Verda could not install its image",
    "error": "Verda reports an error",
}
_STATES = {
    **dict.fromkeys(("new", "ordered", "validating", "pending", "provisioning"), "pending"),
    **dict.fromkeys(_REASONS, "stopped"),
    **dict.fromkeys(_GONE, "terminated"),
    "deleting": "terminating",
}


def present_instances(api: Api) -> list[Json]:
    """Returns all of the project's instances that still hold their disks and keys."""
    return [row for row in api.rows("/instances") if row["status"] not in _GONE]


def machine_of(instance: Json) -> Machine | None:
    """Returns the instance as a machine, or None if gpufleet did not make it."""
    status = instance["status"]
    # With any other status, such as `unknown`, a job may be running. A probe will tell.
    state = _STATES.get(status, "running" if instance.get("ip") else "pending")
    return marked_machine(
        ref_of(instance["location"], instance["id"]),
        tags_of(instance),
        instance_type=instance["instance_type"],
        state=state,
        spot=bool(instance.get("is_spot")),
        public_ip=instance.get("ip"),
        private_ip=instance.get("private_ip"),
        reason=_REASONS.get(status, ""),
        still_billed=state == "stopped" and status != "no_capacity",
    )


def terminate(api: Api, refs: Sequence[Ref]) -> None:
    """Deletes each instance with its OS disk. It raises for a refusal only once it has tried the others."""
    listed = {row["id"]: row for row in api.rows("/instances")} if refs else {}
    errors = []
    for ref in refs:
        try:
            _terminate(api, ref, listed.get(ref.id))
        except Throttled:
            raise
        except CloudError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _terminate(api: Api, ref: Ref, listed: Json | None) -> None:
    def look() -> Json | None:
        return api.find(f"/instances/{ref.id}")

    if (instance := listed or look()) and not _is_ending(instance):
        try:
            _delete(api, instance)
        except (NotFound, InUse):
            # It may have been evicted meanwhile. But "not found" can also be about its OS disk.
            if (instance := look()) and not _is_ending(instance):
                raise


def _is_ending(instance: Json) -> bool:
    return instance["status"] in ("deleting", *_GONE)


def _delete(api: Api, instance: Json) -> None:
    # Only the volumes that are named here are deleted, and the others are detached.
    os_disks = [instance["os_volume_id"]] if instance.get("os_volume_id") else []
    action = {"action": "delete", "id": [instance["id"]], "volume_ids": os_disks}
    # The runs on a machine that is shut down could not be archived. The trash keeps its disk for 96 hours.
    action["delete_permanently"] = instance["status"] != "offline"
    results = api.call("PUT", "/instances", action)
    for result in results if isinstance(results, list) else ():
        if result["status"] != "success":  # the reply's own status is then 207
            request = f"to delete {instance['id']}"
            reply = Reply(result.get("statusCode") or 400, {"message": result.get("error")})
            raise error_of(request, reply) or OutcomeUnknown(f"verda failed {request}: {result.get('error')}")
