"""Formats the plan that a preview or an `up` prints. Changes come first, and like rows are counted."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from gpufleet.model.members import base_name, is_member
from gpufleet.text import MOST_LISTED, count_of, dollars, format_ranges, group_names
from gpufleet.views.outputs import all_nodes, hourly_cost
from gpufleet.views.plan_report import PlanReport
from pulumi_gpufleet import block_map, tables
from pulumi_gpufleet.tables import Outputs, Row

T = TypeVar("T")

MAX_ROWS = 30
MAX_CHANGES_LISTED = 16  # up to this many changed jobs each have a row, with their GPUs
_MAX_NAMES = 3
_NODE_HEADER = ("NODE", "CHANGE", "WHERE", "TYPE", "HARDWARE", "PRICE", "BLOCKS", "STATUS", "OUTDATED", "MAP")
_JOB_HEADER = ("JOB", "CHANGE", *tables.JOB_HEADER[1:])
_WHEN_EMPTY = {"WHERE": "not known yet", "TYPE": "-", "PRICE": "-"}
_CHANGE_ORDER = ("stop and wait", "restart", "start again", "start", "move", "queue", "dequeue", "wait", "")


def format_plan(report: PlanReport) -> str:
    """Returns the notes on changes, a table for each of the nodes, jobs and volumes, and the other notes."""
    outputs, sections = report.outputs, [_printable(report.change_notes)]
    if "fleets" in outputs:
        sections.append([*_short_table(_NODE_HEADER, _node_rows(report)), _format_total(report)])
    sections += [
        _short_table(("NODE", "MAP"), _map_rows(report)),
        _short_table(_JOB_HEADER, _job_rows(report)),
        _short_table(tables.VOLUME_HEADER, tables.volume_rows(outputs.get("volumes", {}))),
        _printable([*report.notes, *report.outlook, *report.reminders]),
    ]
    return "Plan:\n" + "\n\n".join("\n".join(lines) for lines in sections if lines)


def format_unchanged(report: PlanReport, *, with_totals: bool) -> str:
    """Returns what is left to say of a plan with no changes, which may be nothing."""
    totals = [tables.format_totals(report.outputs), *_printable(report.outlook)] if with_totals else []
    return "\n".join([*totals, *_printable(report.notes)])


def _format_total(report: PlanReport) -> str:
    now = f"{count_of(len(report.nodes), 'node')}, {dollars(report.outputs['hourly_cost'])}"
    before = f"{count_of(len(report.nodes_before), 'node')}, {dollars(hourly_cost(report.nodes_before))}"
    return f"Total: {now}" + f" (was {before})" * (before != now)


def _node_rows(report: PlanReport) -> list[Row]:
    """Returns the nodes' rows: new ones first, then those that need attention or are outdated."""
    nodes = {node.name: node for node in report.nodes}
    entries = {entry["name"]: entry for entry in all_nodes(report.outputs)}
    holders = block_map.holders_by_node(report.outputs.get("jobs", {}))

    def with_map(cells: dict[str, str]) -> dict[str, str]:
        """Adds any map. A Fleet does not know the jobs, so it leaves that to their Scheduler."""
        name = cells["NODE"]
        if "jobs" in report.outputs and _needs_map(entries[name]):
            return cells | {"MAP": block_map.format_map(entries[name], nodes[name], holders.get(name, ()))}
        return cells

    def cells_of(entry: Outputs) -> dict[str, str]:
        node = nodes[entry["name"]]
        cells = tables.node_cells(entry, node, _format_price)
        cells |= {"CHANGE": report.node_changes.get(node.name, ""), "OUTDATED": ", ".join(node.outdated)}
        if tables.is_unhealthy(entry):
            cells["STATUS"] += f", {cells['HEALTH']}"
        return {heading: cells.get(heading) or _WHEN_EMPTY.get(heading, "") for heading in _NODE_HEADER}

    def likeness(cells: dict[str, str]) -> Hashable:
        node = nodes[cells["NODE"]]
        own = ("NODE", "BLOCKS") if node.offer else ("NODE", "BLOCKS", "WHERE")
        return node.fleet, *(cell for heading, cell in cells.items() if heading not in own)

    def order(entry: Outputs) -> tuple[bool, ...]:
        name = entry["name"]
        return name not in report.node_changes, not tables.needs_attention(entry), not nodes[name].outdated

    rows: list[dict[str, str]] = []
    for alike in _groups(map(cells_of, sorted(entries.values(), key=order)), likeness):
        rows += [_shared_node_row(alike)] if len(alike) > MOST_LISTED else map(with_map, alike)
    return [list(row.values()) for row in rows]


def _needs_map(entry: Outputs) -> bool:
    """Returns whether a node's count of blocks would not tell enough."""
    return bool(entry["free"]) or block_map.has_marks(entry)


def _map_rows(report: PlanReport) -> list[Row]:
    """Returns the maps of a Scheduler's nodes, but for those of which nothing is held."""
    holders = block_map.holders_by_node(report.outputs["jobs"]) if report.fleet_nodes else {}
    return [
        (node.name, block_map.format_map(entry, node, holders.get(node.name, ())))
        for node, entry in report.fleet_nodes
        if _needs_map(entry) and (node.name in holders or entry["busy_blocks"])
    ]


def _shared_node_row(alike: Sequence[dict[str, str]]) -> dict[str, str]:
    counts = [cells["BLOCKS"].split("/") for cells in alike if cells["BLOCKS"]]
    busy, totals = {int(busy) for busy, _ in counts}, sorted({total for _, total in counts})
    return alike[0] | {
        "NODE": _counted([cells["NODE"] for cells in alike]),
        "WHERE": _format_some(cells["WHERE"] for cells in alike),
        "BLOCKS": f"{format_ranges(busy)}/{','.join(totals)}" if counts else "",
    }


def _job_rows(report: PlanReport) -> list[Row]:
    """Returns the jobs' rows: those that change first, then those that are in trouble."""
    jobs, changes = report.outputs.get("jobs", {}), report.job_changes
    starting = sum(job["status"] != "pending" for name, job in jobs.items() if name in changes)

    def likeness(name: str) -> tuple[int, int, str, str]:
        status, reason = jobs[name]["status"], jobs[name]["reason"]
        matrix = base_name(name) if is_member(name) else ""
        return _CHANGE_ORDER.index(changes.get(name, "")), tables.STATUS_ORDER.index(status), reason, matrix

    rows: list[Row] = []
    for alike in _groups(sorted(jobs, key=lambda name: likeness(name)[:2]), likeness):
        change, first = changes.get(alike[0], ""), jobs[alike[0]]
        is_listed = change and first["placements"] and starting <= MAX_CHANGES_LISTED
        for names in [[name] for name in alike] if is_listed or len(alike) <= MOST_LISTED else [alike]:
            placements = [placement for name in names for placement in jobs[name]["placements"]]
            if len(names) > 1 or len(placements) > MOST_LISTED:
                queues = (jobs[name]["queued_on"] for name in names if jobs[name]["queued_on"])
                where = _format_some([*(placement["node"] for placement in placements), *queues]) or "-"
                rows.append((_counted(names), change, first["status"], where, "", "", "", first["reason"]))
            else:
                listed = tables.job_rows({names[0]: jobs[names[0]]}, unplaced=_queue_cells)
                rows += [(name, change if name else "", *cells) for name, *cells in listed]
    return rows


def _queue_cells(job: Outputs) -> Row:
    return job["queued_on"] or "-", "-", "-", "-"


def _groups(items: Iterable[T], likeness: Callable[[T], Hashable]) -> list[list[T]]:
    """Returns the items that are alike together, in the order of each group's first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(likeness(item), []).append(item)
    return list(groups.values())


def _counted(names: Sequence[str]) -> str:
    """Returns several names as in `sweep-[0-47] (48)`."""
    text, count = _format_some(names), f" ({len(names):,}"
    return text if len(names) == 1 or text.endswith(f"{count} members)") else f"{text}{count})"


def _format_some(names: Iterable[str]) -> str:
    parts = group_names(names)
    return ", ".join([*parts[:_MAX_NAMES], *["..."] * (len(parts) > _MAX_NAMES)])


def _format_price(price: float) -> str:
    """Returns the price with two to four decimals."""
    return re.sub("0{1,2}$", "", f"${price:.4f}")


def _short_table(header: Row, rows: Sequence[Row]) -> list[str]:
    """Returns a table of the first MAX_ROWS rows, and a line that counts the rest."""
    lines = tables.format_table(header, rows[:MAX_ROWS])
    if len(rows) > MAX_ROWS:
        lines.append(f"... and {count_of(len(rows) - MAX_ROWS, 'more row')}")
    return lines


def _printable(notes: Iterable[str]) -> list[str]:
    return [tables.printable(note) for note in notes]
