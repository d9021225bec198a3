"""`gpufleet cost-diff`.

A preview's JSON has no future outputs, but it has what Offers and Schedule decided, among their inputs.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, TypeVar

import typer

from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.nodes import Node
from gpufleet.model.runs import JobPlan, Run
from gpufleet.text import dollars
from gpufleet.views.outputs import hourly_cost
from pulumi_gpufleet.cli.support.options import AsJson
from pulumi_gpufleet.summary import hardware, printable

T = TypeVar("T")
Step = Mapping[str, Any]
Row = dict[str, Any]

HOW = "Make it with: pulumi preview --json --show-sames"
MOST_BYTES = 512 << 20
# These keep a comment well under GitHub's 65,536 characters.
MOST_ROWS, WIDEST_CELL, MOST_TEXT = 40, 160, 8000
OURS = "pulumi-python:dynamic/gpufleet:"
CHANGING = ("create", "update", "replace", "delete")


@dataclass
class Changes:
    """The keys of `--json`. A failed preview has only `errors` and `messages`."""

    hourly_cost_before: float | None = None
    hourly_cost_after: float | None = None
    nodes: list[Row] = field(default_factory=list)
    jobs: list[Row] = field(default_factory=list)
    volumes: list[Row] = field(default_factory=list)
    other_resources: dict[str, int] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def command(
    preview: Annotated[
        typer.FileBinaryRead,
        typer.Argument(metavar="FILE", help="A preview as JSON, or - for standard input."),
    ],
    as_json: AsJson = False,
) -> None:
    """Turn a preview into Markdown for a pull request.

    It gives the hourly cost before and after, and the nodes, jobs and volumes that change. For a preview
    that failed it gives the errors, and the exit status is 1.

    Example: pulumi preview --json --show-sames | gpufleet cost-diff -
    """
    data = preview.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise GpufleetError(f"{preview.name}: is larger than {MOST_BYTES >> 20} MiB. {HOW}")
    try:
        changes = changes_in(json.loads(data))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        fault = "is not a preview as JSON" if data.strip() else "is empty, so pulumi failed before it began"
        raise GpufleetError(f"{preview.name}: {fault}. {HOW}") from None
    print(json.dumps(asdict(changes), indent=2) if as_json else markdown(changes))
    if changes.errors:
        raise typer.Exit(1)


def changes_in(preview: Mapping[str, Any]) -> Changes:
    changes = Changes()
    for diagnostic in preview.get("diagnostics", ()):
        listed = changes.errors if diagnostic["severity"] == "error" else changes.messages
        listed.append(diagnostic["message"].strip())
    if changes.errors:
        return changes
    steps = [step for step in preview["steps"] if step["op"] in ("same", *CHANGING)]
    # Unchanged fleets cost money too. The one unchanged step that is always listed is the stack's own.
    if preview["changeSummary"].get("same", 0) > 1 >= sum(step["op"] == "same" for step in steps):
        raise GpufleetError(f"The preview leaves out the resources that don't change. {HOW}")

    before: list[Node] = []
    after: list[Node] = []
    for step in _of_kind("Offers", steps):
        decision = _read(step, "newState", "decision", CapacityPlan) or _removal(step, steps)
        leaving = [node for node in decision.leaving if node.offer]
        before += [*decision.nodes, *(node for node in leaving if node.status != "terminated")]
        after += [*decision.nodes, *decision.planned]
        changes.nodes += [
            *(_node_row(node, bought=True) for node in decision.planned),
            *map(_node_row, leaving),
        ]
    changes.hourly_cost_before, changes.hourly_cost_after = hourly_cost(before), hourly_cost(after)
    for step in _of_kind("Schedule", steps):
        old, new = (_read(step, side, "decision", JobPlan) or JobPlan() for side in ("oldState", "newState"))
        changes.jobs += _job_rows(old, new)
    changes.volumes = [row for step in _of_kind("Volume", steps) for row in _volume_rows(step)]
    changes.other_resources = dict(
        Counter(
            step["op"]
            for step in steps
            if step["op"] in CHANGING and not _type(step).startswith((OURS, "gpufleet:", "pulumi:"))
        )
    )
    return changes


def _type(step: Step) -> str:
    return (step.get("newState") or step["oldState"])["type"]


def _of_kind(kind: str, steps: Sequence[Step]) -> list[Step]:
    return sorted((step for step in steps if _type(step) == OURS + kind), key=lambda step: step["urn"])


def _read(step: Step, side: str, prop: str, kind: type[T], among: str = "inputs") -> T | None:
    from gpufleet.resources.support.base import Props

    return Props(step[side][among], object).get(prop, kind) if step.get(side) else None


def _removal(step: Step, steps: Sequence[Step]) -> CapacityPlan:
    """An Offers that is deleted decides nothing, so its nodes are those that it last kept or had bought."""
    from gpufleet.resources.launch import LaunchResult

    last = _read(step, "oldState", "decision", CapacityPlan) or CapacityPlan()
    offers = {
        bought.machine.name: bought.offer
        for launch in _of_kind("Launch", steps)
        if step["urn"] in launch.get("oldState", {}).get("dependencies", ())
        for bought in (_read(launch, "oldState", "result", LaunchResult, "outputs") or LaunchResult()).bought
    }
    nodes = [*last.nodes, *(replace(n, offer=offers[n.name]) for n in last.planned if n.name in offers)]
    return CapacityPlan(leaving=tuple(replace(node, reason="removed from the program") for node in nodes))


def _node_row(node: Node, bought: bool = False) -> Row:
    assert node.offer
    gone = node.status == "terminated"
    return {
        "name": node.name,
        "change": "buy" if bought else "already gone" if gone else "release",
        "machine": f"{node.offer.instance_type}{' spot' * node.offer.spot}, {hardware(node.shape)}",
        "where": f"{node.backend} {node.zone or node.offer.region}",
        "hourly_cost": hourly_cost([] if gone else [node]) * (1 if bought else -1),
        "reason": "" if bought else node.reason,
    }


def _job_rows(old: JobPlan, new: JobPlan) -> Iterator[Row]:
    stopped = {task for tasks in new.stops.values() for task in tasks}
    asked = {node.uid for node in new.nodes if node.reachable}

    def was_running(run: Run) -> bool:
        """It may have ended since the last `up`. A host that answered has said so."""
        return any(
            run.task_id(number) in stopped or (rank.active and not run.finished and rank.place not in asked)
            for number, rank in enumerate(run.ranks)
        )

    for name in sorted({*old.runs, *new.runs, *new.unplaced}):
        before, after, waits = old.runs.get(name), new.runs.get(name), new.unplaced.get(name)
        if before and after and before.serial == after.serial:
            continue
        stops = before and was_running(before)
        if after:
            change = "restart" if stops else "start again" if before else "start"
        elif waits:
            change = "stop and wait" if stops else "wait"
        else:
            change = "stop" if stops else "forget"
        run = after or before
        nodes = ", ".join(rank.node for rank in run.ranks) if run else ""
        yield {"name": name, "change": change, "nodes": nodes, "reason": waits.reason if waits else ""}


def _volume_rows(step: Step) -> Iterator[Row]:
    from gpufleet.resources.volume import VolumeArgs

    old, new = (_read(step, side, "args", VolumeArgs) for side in ("oldState", "newState"))
    args = new or old
    assert args
    volume = args.volume
    if not old:
        change = "use" if volume.volume_id else "create"
    elif not new:
        change = "forget, keeping its data" if volume.volume_id or volume.retain else "delete, with its data"
    elif old.volume.size_gb != volume.size_gb:
        change = "grow"
    else:
        return
    size = f"{volume.size_gb}GB" if volume.size_gb else ""
    yield {"name": volume.name, "change": change, "size": size, "where": f"{volume.backend} {volume.region}"}


def markdown(changes: Changes) -> str:
    before, after = changes.hourly_cost_before, changes.hourly_cost_after
    if before is None or after is None:
        return "\n\n".join(["### The preview failed", _fenced(changes.errors)])
    difference = round(after - before, 2)
    parts = [
        f"### Hourly cost: {dollars(before)} to {dollars(after)} ({_signed(difference)})"
        if difference
        else f"### Hourly cost: {dollars(after)}, unchanged"
    ]
    tables = {"Node": changes.nodes, "Job": changes.jobs, "Volume": changes.volumes}
    parts += [_table(title, rows) for title, rows in tables.items() if rows] or [
        "No node, job or volume changes."
    ]
    if others := ", ".join(f"{count} to {op}" for op, count in sorted(changes.other_resources.items())):
        parts.append(f"Other resources: {others}.")
    parts.append("These are list prices of machines. Disks, traffic and other resources are not counted.")
    if changes.messages:
        parts += ["<details><summary>Plan and warnings</summary>", _fenced(changes.messages), "</details>"]
    return "\n\n".join(parts)


def _signed(hourly: float) -> str:
    return ("-" if hourly < 0 else "+") + dollars(abs(hourly)) if hourly else ""


def _table(title: str, rows: Sequence[Row]) -> str:
    # What loses work or data comes first, so that it is never what a long table leaves out.
    rows = sorted(
        rows, key=lambda row: not row["change"].startswith(("release", "restart", "stop", "delete"))
    )
    keys = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [
        [title, *(key.replace("_", " ").capitalize() for key in keys[1:])],
        ["---"] * len(keys),
        *([_cell(key, row[key]) for key in keys] for row in rows[:MOST_ROWS]),
    ]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    left_out = Counter(row["change"] for row in rows[MOST_ROWS:])
    more = ", ".join(f"{count:,} ({change})" for change, count in left_out.items())
    return f"{text}\n\nNot shown: {more}." if more else text


def _cell(key: str, value: Any) -> str:
    """Text from users and hosts goes in a code span, where it can't be a link, a mention or markup."""
    if key == "hourly_cost":
        return _signed(value)
    if key == "change" or not value:
        return value
    text = printable(value).replace("`", "'").replace("|", "/")
    return f"`{text if len(text) <= WIDEST_CELL else text[: WIDEST_CELL - 3] + '...'}`"


def _fenced(messages: Sequence[str]) -> str:
    text = "\n\n".join(messages)
    shown = "\n".join(map(printable, text[:MOST_TEXT].splitlines())) + "\n..." * (len(text) > MOST_TEXT)
    shown = re.sub("`{3,}", "'''", shown)  # which would end the block
    return f"```text\n{shown}\n```"
