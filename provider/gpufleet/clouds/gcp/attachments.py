"""Disks on VMs and on TPUs."""

import itertools
from contextlib import suppress
from typing import Any

from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.gcp import instances, names, tpus
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.errors import NotFound
from gpufleet.model.cloud import Attachment, Device, Ref


def _attachment(machine: Ref, name: str) -> Attachment:
    return Attachment(machine, name, "attached", Device(links=(f"/dev/disk/by-id/google-{name}",)))


def _same(link: str, other: str) -> bool:
    """Compared from the zone on, since a link may give the project's number in place of its id."""
    return link.split("/")[-3:] == other.split("/")[-3:]


def _on_vm(vm: Any, link: str) -> Any | None:
    return next((entry for entry in vm.disks if _same(entry.source, link)), None)


def _on_tpu(node: Any, link: str) -> Any | None:
    return next((entry for entry in node.data_disks if _same(entry.source_disk, link)), None)


def _number_label(link: str) -> str:
    return f"gpufleet-disk-{names.digest(names.last(link))}"


def _tpu_numbers(node: Any) -> dict[str, int]:
    """A TPU numbers its disks itself and doesn't report the numbers, so we note them in its labels.

    A disk keeps its number when an earlier one leaves, so its place in the list would name the wrong device.
    """
    labels = [_number_label(entry.source_disk) for entry in node.data_disks]
    return {label: int(node.labels.get(label, place)) for place, label in enumerate(labels, start=1)}


def _tpu_attachment(node: Any, number: int) -> Attachment:
    return _attachment(tpus.ref_of(node), f"persistent-disk-{number}")


def of_disk(api: Api, disk: Any) -> tuple[Attachment, ...]:
    zone, found, strangers = names.last(disk.zone), [], []
    for user in disk.users:
        ref = names.zonal_ref(zone, names.last(user))
        if names.relative(user).split("/")[1] != names.relative(disk.self_link).split("/")[1]:
            strangers.append(Attachment(ref, "", "attached", Device()))
        elif (vm := instances.find(api, ref)) and (entry := _on_vm(vm, disk.self_link)):
            found.append(_attachment(ref, entry.device_name))
        else:
            found.append(Attachment(ref, "", "detaching", Device()))
    if strangers:  # a TPU's VM is in a project of Google's
        holders = [node for node in tpus.nodes(api, names.region_of(zone)) if _on_tpu(node, disk.self_link)]
        found += [
            _tpu_attachment(node, _tpu_numbers(node)[_number_label(disk.self_link)]) for node in holders
        ]
        found += strangers[len(holders) :]
    return tuple(found)


def attach(api: Api, disk: Any, machine: Ref, mode: str) -> Attachment:
    tpu = names.is_tpu(machine)
    holder = (tpus.find if tpu else instances.find)(api, machine)
    if holder is None:
        raise CloudError(f"GCP: cannot attach {disk.name} to {machine.id}, which no longer exists.")
    if names.last(disk.zone) != machine.zone:
        raise CloudError(
            f"GCP: {disk.name} is in zone {names.last(disk.zone)}, and {machine.id} in {machine.zone}."
        )
    return (_attach_to_tpu if tpu else _attach_to_vm)(api, disk, machine, holder, mode)


def _require_mode(disk: Any, machine: Ref, present: str, wanted: str) -> None:
    if (present, wanted) == ("READ_ONLY", "READ_WRITE"):
        raise InUse(f"GCP: {disk.name} is attached to {machine.id} read-only, and must be detached first.")


def _require_ready(disk: Any, machine: Ref, ready: bool, mode: str) -> None:
    if not ready:
        raise InUse(f"GCP: {machine.id} is not running, so {disk.name} cannot be attached yet.")
    if disk.users and mode == "READ_WRITE" and disk.access_mode != "READ_WRITE_MANY":
        raise InUse(f"GCP: {disk.name} is still attached to {names.last(disk.users[0])}.")


def _attach_to_vm(api: Api, disk: Any, machine: Ref, vm: Any, mode: str) -> Attachment:
    if entry := _on_vm(vm, disk.self_link):
        _require_mode(disk, machine, entry.mode, mode)
        return _attachment(machine, entry.device_name)
    _require_ready(disk, machine, vm.status == "RUNNING", mode)
    # Taken from the disk, so that two attachments under way at once cannot pick the same name.
    name = f"gf-{names.digest(disk.name)}"
    body = {"source": disk.self_link, "device_name": name, "mode": mode, "auto_delete": False}
    api.change("instances.attach_disk", zone=machine.zone, instance=machine.id, attached_disk_resource=body)
    return _attachment(machine, name)


def _attach_to_tpu(api: Api, disk: Any, machine: Ref, node: Any, mode: str) -> Attachment:
    numbers, label = _tpu_numbers(node), _number_label(disk.self_link)
    if entry := _on_tpu(node, disk.self_link):
        _require_mode(disk, machine, entry.mode.name, mode)
        return _tpu_attachment(node, numbers[label])
    _require_ready(disk, machine, tpus.state_of(node) == "READY", mode)
    numbers[label] = next(number for number in itertools.count(1) if number not in numbers.values())
    others = {key: value for key, value in node.labels.items() if not key.startswith("gpufleet-disk-")}
    tpus.update(api, machine, "labels", others | {key: str(number) for key, number in numbers.items()})
    added = {"source_disk": names.relative(disk.self_link), "mode": mode}
    tpus.update(api, machine, "data_disks", [*node.data_disks, added])
    return _tpu_attachment(node, numbers[label])


def detach(api: Api, disk: Ref, machine: Ref) -> None:
    link = f"{disk.zone}/disks/{names.last(disk.id)}"
    with suppress(NotFound):
        if names.is_tpu(machine):
            if (node := tpus.find(api, machine)) and _on_tpu(node, link):
                kept = [entry for entry in node.data_disks if not _same(entry.source_disk, link)]
                tpus.update(api, machine, "data_disks", kept)
        elif (vm := instances.find(api, machine)) and (entry := _on_vm(vm, link)):
            api.change(
                "instances.detach_disk", zone=machine.zone, instance=machine.id, device_name=entry.device_name
            )
