"""`gpufleet orphans` lists or deletes what carries a stack's tags but is not in its state."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Disk, Machine
from gpufleet.spec.diagnostics import format_value
from gpufleet.text import dollars
from gpufleet.views.orphans import CloudResource, kind_of
from pulumi_gpufleet.cli.support import terminal
from pulumi_gpufleet.cli.support.options import AsJson, ProjectFolder, StackName
from pulumi_gpufleet.cli.support.pulumi_cli import PulumiCli
from pulumi_gpufleet.tables import Outputs, format_location


def command(
    delete: Annotated[bool, typer.Option("--delete", help="Delete them, but no volume.")] = False,
    volume: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="With --delete: this volume and its data too.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    all_stacks: Annotated[
        bool, typer.Option("--all-stacks", help="Also list what other or lost stacks own.")
    ] = False,
    owner: Annotated[str | None, typer.Option(metavar="ID", help="A lost stack's, not this one's.")] = None,
    stack_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also look in this stack file's backends.")
    ] = None,
    as_json: AsJson = False,
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """List what carries the stack's tags but is not in its state, with its hourly cost.

    An interrupted `pulumi up` leaves such things. The next `up` adopts or removes them, and so does
    `destroy`. Nothing is deleted while an `up` may be running, and a retained volume never is.

    Example: gpufleet orphans --delete
    """
    _check_usage(delete, bool(volume), yes, all_stacks, owner)
    from pulumi_gpufleet.cli.support.orphan_search import OrphanSearch

    search = OrphanSearch(PulumiCli(stack, cwd), stack_file, owner and owner.lower(), all_stacks)
    found = search.orphans()
    rows = [_row(resource, search.price_of(resource), search.stack_of(resource)) for resource in found]
    if not as_json and (rows or not search.errors):
        terminal.echo(_format_orphans(rows, show_owners=bool(all_stacks or owner)))
    deleted: list[CloudResource] = []
    if delete and (chosen := _choose_deletions(found, volume or ())):
        if not yes:
            search.check_safe_to_delete(chosen)  # not worth asking otherwise
            _confirm(chosen, owner)
        deleted = search.delete(chosen)
    if as_json:
        print(
            json.dumps(
                [{**row, "deleted": resource in deleted} for row, resource in zip(rows, found, strict=True)]
            )
        )
    for resource in deleted if not as_json else ():
        terminal.echo([f"Deleted {kind_of(resource)} {resource.ref.id}."])
    if search.errors:
        raise GpufleetError("\n".join(search.errors))


def _check_usage(delete: bool, volumes: bool, yes: bool, all_stacks: bool, owner: str | None) -> None:
    if all_stacks and (delete or owner):
        raise typer.BadParameter(
            "it only lists. For one stack, use --owner alone.", param_hint="--all-stacks"
        )
    if (volumes or yes) and not delete:
        raise typer.BadParameter("it needs --delete.", param_hint="--volume" if volumes else "--yes")
    if owner is not None and not re.fullmatch("[0-9a-fA-F]{12}", owner):
        advice = "Copy the 12 digits that --all-stacks shows."
        raise typer.BadParameter(f"{owner!r} is not an owner's id. {advice}", param_hint="--owner")


def _row(resource: CloudResource, price: float | None, stack: str | None) -> dict[str, object]:
    """Returns an orphan under the keys of `--json`."""
    detail = ""
    if isinstance(resource, Machine):
        detail = f"{resource.instance_type}{' spot' if resource.spot else ''}, {resource.state}"
    elif isinstance(resource, Disk):
        detail = f"{resource.size_gb}GB {resource.type}{', retained' if resource.retained else ''}"
    return {
        "kind": kind_of(resource),
        "id": resource.ref.id,
        "name": getattr(resource, "name", None) or getattr(resource, "fleet", None),
        "backend": resource.ref.backend,
        "region": resource.ref.region,
        "zone": resource.ref.zone or None,
        "owner": resource.owner,
        "stack": stack,
        "detail": detail,
        "retained": isinstance(resource, Disk) and resource.retained,
        "hourly_cost": price,
    }


def _format_orphans(rows: Sequence[Outputs], show_owners: bool) -> list[str]:
    if not rows:
        return ["No orphans."]
    cells = [
        (
            *((row["owner"], row["stack"] or "-") if show_owners else ("", "")),
            row["kind"],
            row["name"] or "-",
            format_location(row),
            "-" if row["hourly_cost"] is None else dollars(row["hourly_cost"]),
            row["detail"],
            row["id"],
        )
        for row in rows
    ]
    cost = dollars(sum(row["hourly_cost"] or 0 for row in rows))
    unpriced = ", not counting what has no price here" if any(r["hourly_cost"] is None for r in rows) else ""
    return [
        *terminal.table(("OWNER", "STACK", "KIND", "NAME", "WHERE", "PRICE", "DETAIL", "ID"), cells),
        f"Not in this stack's state: {len(rows)}, at {cost}{unpriced}.",
    ]


def _choose_deletions(found: Sequence[CloudResource], volumes: Sequence[str]) -> list[CloudResource]:
    """Returns the orphans to delete: all but the volumes that were not named.

    Raises if a named volume is retained, or is no orphan.
    """
    disks = {resource.ref.id: resource for resource in found if isinstance(resource, Disk)}
    for volume in volumes:
        if volume not in disks:
            raise GpufleetError(
                f"--volume {format_value(volume)} is not among the orphans. Copy its id from the list."
            )
        if disks[volume].retained:
            raise GpufleetError(f"--volume {volume} is retained. Only the cloud's own tools delete it.")
    for spared in (disk for disk in disks.values() if not disk.retained and disk.ref.id not in volumes):
        terminal.warn(f"volume {spared.name} stays. To delete it and its data, add --volume {spared.ref.id}")
    return [resource for resource in found if not isinstance(resource, Disk) or resource.ref.id in volumes]


def _confirm(chosen: Sequence[CloudResource], owner: str | None) -> None:
    """Asks the user, and raises unless the answer is yes."""
    if not sys.stdin.isatty():
        raise GpufleetError("Nothing was deleted. With no terminal to ask at, add --yes.")
    machines, volumes = (sum(isinstance(resource, kind) for resource in chosen) for kind in (Machine, Disk))
    lost = f"Make sure that no stack in another backend is {owner}. " if owner else ""
    counts = f"machines: {machines}, volumes: {volumes}, others: {len(chosen) - machines - volumes}"
    typer.confirm(f"{lost}Delete them ({counts})?", abort=True, err=True)
