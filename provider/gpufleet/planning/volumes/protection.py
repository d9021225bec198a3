"""Refuses the changes to volumes that would lose data.

A disk has these protections. The first five are decided here:

1. An edit that would shrink or replace the disk is refused (`edit_errors`).
2. Dropping or renaming a volume is refused, unless it had `retain: false`, is retained or was registered
   (`volume_errors`). With `retain` unset, only a `destroy` deletes the disk (`on_delete`).
3. A disk that has vanished fails the update, and is never replaced by an empty one (`lost_disks`).
4. One disk can't be two volumes, and one that the stack would still delete can't be registered
   (`register_errors`).
5. `retain: true` sets the disk's retain tag to true (`missing_retain_tag`). Deleting its Volume then
   leaves it (`on_delete`), and so does every sweep (clouds/teardown.py).
6. A disk that is registered by `volume_id` is never deleted (resources/volume.py).
7. A disk is not detached from a running machine without an unmount, unless its volume has `force_detach`
   (resources/support/shim_access.py), or the disk is being deleted anyway.
8. Only a blank disk that we made is formatted (shim/volumes.py).
9. Two disks with one volume's tags are an error, and neither is chosen (discovery.py).
10. An `up` never sweeps a region that has one of the stack's volumes (capacity/regions.py).
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from gpufleet.model.cloud import VOLUME_TAG, Disk
from gpufleet.model.desired import Volume
from gpufleet.planning.volumes.discovery import can_be_looked_up
from gpufleet.spec.unknown import is_unknown


def missing_retain_tag(volumes: Sequence[Volume], disks: Mapping[str, Disk]) -> list[Disk]:
    """Returns the disks of volumes with `retain: true` that lack the tag, which a sweep would delete."""
    retained = [volume.name for volume in volumes if volume.retain and not volume.volume_id]
    return [disks[name] for name in retained if name in disks and not disks[name].retained]


def volume_errors(
    wanted: Sequence[Volume],
    before: Sequence[Volume],
    disks: Mapping[str, Disk],
    disks_before: Mapping[str, Disk],
) -> list[str]:
    """Returns an error for each drop, edit, unknown id or duplicate that must stop the operation.

    `disks` has what exists of both the wanted and the earlier volumes, as they were last defined.
    """
    names = {volume.name for volume in wanted}
    old = {volume.name: volume for volume in before}
    errors = [
        drop_error(volume.name, disks[volume.name])
        for volume in before
        if volume.name not in names and volume.name in disks
        # `retain: true` counts only once it is on the disk, since the `up` that set it may have failed.
        if not volume.volume_id and not disks[volume.name].retained and volume.retain is not False
    ]
    for volume in wanted:
        disk, known = disks.get(volume.name), disks_before.get(volume.name)
        if disk:
            # Where the last definition has no disk, there is nothing that a new one would replace.
            same = known.ref == disk.ref if known else disk.name == volume.name
            errors += edit_errors(volume, old.get(volume.name) if same else None, disk)
        elif can_be_looked_up(volume) and volume.volume_id and not _is_lost(volume, old, disks_before):
            errors.append(
                f"volumes.{volume.name}.volume_id: {volume.backend} has no volume {volume.volume_id} in "
                f"{volume.region}. Check the id, the region and the account."
            )
    return errors + list(_duplicate_errors(disks, names))


def lost_disks(
    wanted: Sequence[Volume],
    before: Sequence[Volume],
    disks: Mapping[str, Disk],
    disks_before: Mapping[str, Disk],
) -> dict[str, Disk]:
    """Returns the disks that volumes had, and that no longer exist."""
    old = {volume.name: volume for volume in before}
    missing = (volume for volume in wanted if volume.name not in disks and can_be_looked_up(volume))
    return {v.name: disks_before[v.name] for v in missing if _is_lost(v, old, disks_before)}


def _is_lost(volume: Volume, old: Mapping[str, Volume], disks_before: Mapping[str, Disk]) -> bool:
    """Returns whether a volume that has no disk had one, and has not been given the id of another since."""
    return volume.name in disks_before and volume.volume_id in (None, old[volume.name].volume_id)


def missing_disk_error(name: str, disk: Disk) -> str:
    return (
        f"volumes.{name}: its disk {disk.ref.id} no longer exists. Check that your credentials are for the "
        "right account. If a `pulumi destroy` was cut short, run it again. Otherwise give the volume_id of a "
        "restored disk or, for an empty one, another name."
    )


def drop_error(name: str, disk: Disk) -> str:
    return (
        f"volumes.{name}: dropping or renaming it would delete {disk.ref.id} and its data. Put it "
        "back with `retain: true` to keep the disk or `retain: false` to delete it, run `pulumi up`, and "
        "then drop it."
    )


def register_errors(volume: Volume, disk: Disk, owner: str) -> Iterator[str]:
    """Yields an error if the volume registers a disk that this stack made, and would still delete."""
    if volume.volume_id and disk.owner == owner and not disk.retained:
        yield (
            f"volumes.{volume.name}.volume_id: this stack made {disk.ref.id} as volume {disk.name}, and "
            f"would still delete it. Declare {disk.name} with `retain: true`, run `pulumi up`, and drop it; "
            f"then it can be registered. If it is only a copy, take the tag {VOLUME_TAG} off it."
        )


def edit_errors(volume: Volume, old: Volume | None, disk: Disk) -> Iterator[str]:
    """Yields an error for each setting that would shrink or replace the disk.

    `old` is the volume's previous definition, which is needed for the settings that are not read from a disk.
    """
    where = f"volumes.{volume.name}"
    fixed: list[tuple[str, object, object]] = [
        ("backend", volume.backend, disk.ref.backend),
        ("region", volume.region, disk.ref.region),
        ("availability_zone", volume.zone or disk.ref.zone, disk.ref.zone),
    ]
    if old:
        fixed.append(("volume_id", volume.volume_id, old.volume_id))
    if not volume.volume_id:
        fixed += [
            ("type", (volume.type or disk.type).lower(), disk.type.lower()),
            ("multi_attach", volume.multi_attach, disk.multi_attach),
        ]
        if old:
            fixed += [
                ("encrypted", volume.encrypted, old.encrypted),
                ("iops", volume.iops or old.iops, old.iops),
            ]
        if volume.size_gb is not None and volume.size_gb < disk.size_gb:
            fix = f"Set {disk.size_gb}GB or more."
            yield f"{where}.size: {volume.size_gb}GB would shrink {disk.ref.id}. {fix}"
    for key, new, existing in fixed:
        if new != existing and not is_unknown(new):
            yield (
                f"{where}.{key}: {_format_value(new)} would replace {disk.ref.id}, which has "
                f"{_format_value(existing)}. Change it back, and add a volume of another name."
            )


def _duplicate_errors(disks: Mapping[str, Disk], wanted: set[str]) -> Iterator[str]:
    """Yields an error for each disk that two volumes name.

    Detaching or deleting a disk under one name would take it from the jobs that use the other.
    """
    first: dict[str, str] = {}
    for name, disk in sorted(disks.items()):
        other = first.setdefault(disk.ref.id, name)
        if other != name and wanted & {name, other}:
            yield (
                f"volumes.{name} and volumes.{other} are both {disk.ref.id}. Keep one; to rename a volume, "
                "drop it with `retain: true` in one `pulumi up` and register it in the next."
            )


def _format_value(value: object) -> str:
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def on_delete(volume: Volume, disk: Disk, during_up: bool) -> Literal["retain", "refuse", "delete"]:
    """Returns what deleting a Volume resource does to the disk that it made.

    With `retain` unset, only a `destroy` deletes it. A preview refuses that drop sooner, unless it could not
    see the disk or the volume's component was renamed.
    """
    if volume.retain or disk.retained:
        return "retain"
    return "refuse" if volume.retain is None and during_up else "delete"
