"""Reads and changes VMs that exist."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpufleet.clouds.errors import InUse
from gpufleet.clouds.gcp import names
from gpufleet.clouds.gcp.api import Api, is_done, together
from gpufleet.clouds.gcp.errors import NotFound, check_operation
from gpufleet.clouds.gcp.tags import marked
from gpufleet.model.cloud import LaunchRequest, Machine, Ref

# REPAIRING is a running machine that `impaired` reports. TERMINATED is GCP's word for stopped.
_STATES = {
    "PENDING": "pending",
    "PROVISIONING": "pending",
    "STAGING": "pending",
    "RUNNING": "running",
    "REPAIRING": "running",
}
_PREEMPTED = "compute.instances.preempted"
# The operations that stop a VM.
_REASONS = {
    _PREEMPTED: "preempted",
    "stop": "stopped through the API",
    "suspend": "suspended through the API",
    "compute.instances.guestTerminate": "shut down from inside",
    "compute.instances.hostError": "its host failed",
    "compute.instances.terminateOnHostMaintenance": "stopped for host maintenance",
}


def find(api: Api, ref: Ref) -> Any | None:
    return api.find("instances.get", zone=ref.zone, instance=ref.id)


def _listed(api: Api, region: str, owner: str | None) -> list[Any]:
    listed = api.in_regions("instances.aggregated_list", [region], filter=names.owner_filter(owner))
    return [vm for vm in listed if names.slot_of(vm.name) is not None]


def machines(api: Api, region: str, owner: str | None) -> list[Machine]:
    return _read_all(api, _listed(api, region, owner))


def launched(api: Api, request: LaunchRequest, expected: bool) -> list[Machine]:
    """The request's VMs. Lists can lag, so those that are `expected` and not listed are asked for by name."""
    wanted = {names.machine_name(request, slot) for slot in request.slots}
    listed = _listed(api, request.offer.region, request.owner)
    found = [vm for vm in listed if vm.name in wanted and names.last(vm.zone) == request.zone]
    missing = wanted - {vm.name for vm in found} if expected else set()
    found += filter(None, together(lambda name: find(api, names.zonal_ref(request.zone, name)), missing))
    return _read_all(api, found)


def _read_all(api: Api, ours: Sequence[Any]) -> list[Machine]:
    # Read second, so that whatever caused a status above is among them.
    history: dict[int, list[Any]] = {}
    for zone in sorted({names.last(vm.zone) for vm in ours}):
        history |= _history(api, zone)
    return [_read(vm, history.get(vm.id, [])) for vm in ours]


def _history(api: Api, zone: str) -> dict[int, list[Any]]:
    """By VM, oldest first. A status alone cannot tell a deletion, a stop and a preemption apart."""
    wanted = f'(targetLink eq ".*/instances/gf-.*") (operationType eq "delete|{"|".join(_REASONS)}")'
    operations = api.items("zone_operations.list", zone=zone, filter=wanted)
    history: dict[int, list[Any]] = {}
    for operation in sorted(operations, key=lambda operation: names.seconds(operation.insert_time)):
        if not operation.error.errors:
            history.setdefault(operation.target_id, []).append(operation)
    return history


def _condition(vm: Any, spot: bool, history: Sequence[Any]) -> dict[str, Any]:
    deletions = [operation for operation in history if operation.operation_type == "delete"]
    if deletions:
        return {"state": "terminated" if any(map(is_done, deletions)) else "terminating"}
    if vm.status in _STATES:
        return {"state": _STATES[vm.status]}
    # Operations expire. With none left, a stopped spot VM was most likely taken back.
    cause = history[-1].operation_type if history else _PREEMPTED if spot else ""
    reason = _REASONS.get(cause) or vm.status_message or "stopped"
    return {"state": "stopped", "reason": reason, "preempted": cause == _PREEMPTED}


def _read(vm: Any, history: Sequence[Any]) -> Machine:
    ref = names.zonal_ref(names.last(vm.zone), vm.name)
    spot = vm.scheduling.provisioning_model == "SPOT"
    first = list(vm.network_interfaces)[:1]
    group = names.described(vm.description).get("group")
    return Machine(
        ref=ref,
        instance_type=names.last(vm.machine_type),
        launched_at=names.seconds(vm.creation_timestamp),
        spot=spot,
        public_ip=next((access.nat_i_p for nic in first for access in nic.access_configs), None) or None,
        private_ip=next((nic.network_i_p for nic in first), None) or None,
        disk_gb=next((disk.disk_size_gb for disk in vm.disks if disk.boot), None),
        group=Ref(names.BACKEND, ref.region, "", group) if group else None,
        **marked(vm),
        **_condition(vm, spot, history),
    )


def impaired(api: Api, ref: Ref) -> bool:
    vm = find(api, ref)
    return vm is not None and vm.status == "REPAIRING"


def retag(api: Api, ref: Ref, tags: Mapping[str, str], remove: Sequence[str]) -> None:
    vm = find(api, ref)
    if vm is None or (labels := names.relabelled(vm.labels, tags, remove)) == dict(vm.labels):
        return
    body = {"labels": labels, "label_fingerprint": vm.label_fingerprint}
    with suppress(NotFound):
        api.change(
            "instances.set_labels", zone=ref.zone, instance=ref.id, instances_set_labels_request_resource=body
        )


def terminate(api: Api, ref: Ref) -> None:
    try:
        with suppress(NotFound):
            check_operation("instances.delete", api.start("instances.delete", zone=ref.zone, instance=ref.id))
    except InUse:  # "not ready" is also the answer for one that is being deleted
        vm = find(api, ref)
        if vm is not None and all(
            op.operation_type != "delete" for op in _history(api, ref.zone).get(vm.id, [])
        ):
            raise
