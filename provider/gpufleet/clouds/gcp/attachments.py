"""Attaches disks to VMs and TPUs, detaches them, and reads their attachments."""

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


def _same_disk(link: str, other: str) -> bool:
    """Returns whether two links name one disk.

    They are compared from the zone on, since a link may give the project's number in place of its id.
    """
    return link.split("/")[-3:] == other.split("/")[-3:]


def _vm_entry(vm: Any, link: str) -> Any | None:
    return next((entry for entry in vm.disks if _same_disk(entry.source, link)), None)


def _tpu_entry(tpu: Any, link: str) -> Any | None:
    return next((entry for entry in tpu.data_disks if _same_disk(entry.source_disk, link)), None)


def _number_label(link: str) -> str:
    """Returns the key of the TPU label that holds this disk's number."""
    return f"gpufleet-disk-{names.digest(names.basename(link))}"


def _tpu_numbers(tpu: Any) -> dict[str, int]:
    """Returns the device number of each of the TPU's disks, by its label.

    A TPU numbers its disks itself and doesn't report the numbers, so we note them in its labels. A disk keeps
    its number when an earlier one leaves, so its position in the list would name the wrong device.
    """
    labels = [_number_label(entry.source_disk) for entry in tpu.data_disks]
    return {label: int(tpu.labels.get(label, position)) for position, label in enumerate(labels, start=1)}


def _tpu_attachment(tpu: Any, number: int) -> Attachment:
    return _attachment(tpus.ref_of(tpu), f"persistent-disk-{number}")


def of_disk(api: Api, disk: Any) -> tuple[Attachment, ...]:
    """Returns the disk's attachments, to VMs and to TPUs."""
    zone, found, foreign = names.basename(disk.zone), [], []
    for user in disk.users:
        ref = names.zonal_ref(zone, names.basename(user))
        if names.relative_path(user).split("/")[1] != names.relative_path(disk.self_link).split("/")[1]:
            foreign.append(Attachment(ref, "", "attached", Device()))
        elif (vm := instances.find(api, ref)) and (entry := _vm_entry(vm, disk.self_link)):
            found.append(_attachment(ref, entry.device_name))
        else:
            found.append(Attachment(ref, "", "detaching", Device()))
    if foreign:  # a TPU's VM is in a project of Google's
        attached_tpus = [
            tpu for tpu in tpus.list_tpus(api, names.region_of(zone)) if _tpu_entry(tpu, disk.self_link)
        ]
        found += [
            _tpu_attachment(tpu, _tpu_numbers(tpu)[_number_label(disk.self_link)]) for tpu in attached_tpus
        ]
        found += foreign[len(attached_tpus) :]
    return tuple(found)


def attach(api: Api, disk: Any, machine: Ref, mode: str) -> Attachment:
    """Attaches the disk in `mode`, or returns the attachment that exists."""
    on_tpu = names.is_tpu(machine)
    vm_or_tpu = (tpus.find if on_tpu else instances.find)(api, machine)
    if vm_or_tpu is None:
        raise CloudError(f"GCP: cannot attach {disk.name} to {machine.id}, which no longer exists.")
    if names.basename(disk.zone) != machine.zone:
        raise CloudError(
            f"GCP: {disk.name} is in zone {names.basename(disk.zone)}, and {machine.id} in {machine.zone}."
        )
    return (_attach_to_tpu if on_tpu else _attach_to_vm)(api, disk, machine, vm_or_tpu, mode)


def _require_mode(disk: Any, machine: Ref, present: str, wanted: str) -> None:
    if (present, wanted) == ("READ_ONLY", "READ_WRITE"):
        raise InUse(f"GCP: {disk.name} is attached to {machine.id} read-only, and must be detached first.")


def _require_ready(disk: Any, machine: Ref, ready: bool, mode: str) -> None:
    if not ready:
        raise InUse(f"GCP: {machine.id} is not running, so {disk.name} cannot be attached yet.")
    if disk.users and mode == "READ_WRITE" and disk.access_mode != "READ_WRITE_MANY":
        raise InUse(f"GCP: {disk.name} is still attached to {names.basename(disk.users[0])}.")


def _attach_to_vm(api: Api, disk: Any, machine: Ref, vm: Any, mode: str) -> Attachment:
    if entry := _vm_entry(vm, disk.self_link):
        _require_mode(disk, machine, entry.mode, mode)
        return _attachment(machine, entry.device_name)
    _require_ready(disk, machine, vm.status == "RUNNING", mode)
    # Taken from the disk, so that two attachments under way at once cannot pick the same name.
    name = f"gf-{names.digest(disk.name)}"
    body = {"source": disk.self_link, "device_name": name, "mode": mode, "auto_delete": False}
    api.run_operation(
        "instances.attach_disk", zone=machine.zone, instance=machine.id, attached_disk_resource=body
    )
    return _attachment(machine, name)


def _attach_to_tpu(api: Api, disk: Any, machine: Ref, tpu: Any, mode: str) -> Attachment:
    numbers, label = _tpu_numbers(tpu), _number_label(disk.self_link)
    if entry := _tpu_entry(tpu, disk.self_link):
        _require_mode(disk, machine, entry.mode.name, mode)
        return _tpu_attachment(tpu, numbers[label])
    _require_ready(disk, machine, tpus.state_of(tpu) == "READY", mode)
    numbers[label] = next(number for number in itertools.count(1) if number not in numbers.values())
    others = {key: value for key, value in tpu.labels.items() if not key.startswith("gpufleet-disk-")}
    tpus.update(api, machine, "labels", others | {key: str(number) for key, number in numbers.items()})
    added = {"source_disk": names.relative_path(disk.self_link), "mode": mode}
    tpus.update(api, machine, "data_disks", [*tpu.data_disks, added])
    return _tpu_attachment(tpu, numbers[label])


def detach(api: Api, disk: Ref, machine: Ref) -> None:
    """Detaches the disk. It succeeds where either is gone or they are apart."""
    link = f"{disk.zone}/disks/{names.basename(disk.id)}"
    with suppress(NotFound):
        if names.is_tpu(machine):
            if (tpu := tpus.find(api, machine)) and _tpu_entry(tpu, link):
                kept = [entry for entry in tpu.data_disks if not _same_disk(entry.source_disk, link)]
                tpus.update(api, machine, "data_disks", kept)
        elif (vm := instances.find(api, machine)) and (entry := _vm_entry(vm, link)):
            api.run_operation(
                "instances.detach_disk", zone=machine.zone, instance=machine.id, device_name=entry.device_name
            )
