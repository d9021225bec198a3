"""Prints warnings, tables and block maps. Colours are dropped when the output is piped."""

import os
import string
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import cycle

import typer

from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node
from gpufleet.text import dollars
from gpufleet.views.outputs import all_nodes
from pulumi_gpufleet import tables
from pulumi_gpufleet.tables import Outputs, Row, printable

MAX_MAP_WIDTH = 32
MAX_LEGEND_ENTRIES = 8
FREE, FOREIGN = ".", "#"
_HUES = ("cyan", "green", "magenta", "yellow", "blue", "red")
_COLOURS = (*_HUES, *(f"bright_{hue}" for hue in _HUES))


def echo(lines: Iterable[str]) -> None:
    typer.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)


def warn(text: str) -> None:
    typer.echo(f"warning: {printable(text)}", err=True)


def say(text: str) -> None:
    """Prints a line on standard error, where it doesn't mix with a job's output."""
    typer.echo(printable(text), err=True)


def table(header: Row, rows: Sequence[Row], limit: int = 0) -> list[str]:
    """Returns a table and a blank line, or nothing if it has no rows. A `limit` of 0 shows all rows."""
    if not rows:
        return []
    return _framed(tables.format_table(header, rows[: limit or None]), len(rows), limit)


def _framed(lines: Sequence[str], row_count: int, limit: int) -> list[str]:
    """Returns the lines with a bold heading, a count of the rows past `limit`, and a blank line."""
    more = [f"... and {row_count - limit:,} more. Show all with --limit 0."] if 0 < limit < row_count else []
    return [typer.style(lines[0], bold=True), *lines[1:], *more, ""]


def node_table(outputs: Outputs, records: Iterable[Node], limit: int) -> list[str]:
    """Returns the table of nodes, each with a map of its blocks.

    Where rows must be left out, unhealthy nodes are kept first, then busy ones.
    """
    nodes, by_name = all_nodes(outputs), {node.name: node for node in records}
    if not nodes:
        return []
    ranked = sorted(nodes, key=lambda node: (not tables.is_unhealthy(node), not node["busy_blocks"]))
    kept = {node["name"] for node in ranked[: limit or None]}
    shown = [node for node in nodes if node["name"] in kept]
    rows = [tables.node_cells(node, by_name[node["name"]], dollars) for node in shown]
    lines = tables.format_table(list(rows[0]), [list(row.values()) for row in rows])
    width = max(map(len, lines))
    held = _held_blocks(outputs["jobs"])
    maps = [_block_map(node, held.get(node["name"], ())) for node in shown]
    lines = [
        f"{line.ljust(width)}  {cell}".rstrip() for line, cell in zip(lines, ["MAP", *maps], strict=True)
    ]
    return _framed(lines, len(nodes), limit)


def _held_blocks(jobs: Outputs) -> dict[str, list[tuple[Sequence[int], str]]]:
    """Returns, for each node, the blocks that each job holds there. Members of a matrix count as one."""
    held: dict[str, dict[str, list[tuple[Sequence[int], str]]]] = defaultdict(lambda: defaultdict(list))
    for name, job in jobs.items():
        for placement in job["placements"]:
            # A rank can outlive its job, or end before it. Only `status` knows each one's state.
            if placement.get("state", job["status"]) in ("assigned", "running", "retrying"):
                held[placement["node"]][base_name(name)].append((placement["blocks"], name))
    return {node: [_together(*item) for item in groups.items()] for node, groups in held.items()}


def _together(matrix: str, members: Sequence[tuple[Sequence[int], str]]) -> tuple[Sequence[int], str]:
    if len(members) == 1:
        return members[0]
    return sorted(block for blocks, _ in members for block in blocks), f"{matrix} ({len(members)})"


def _block_map(node: Outputs, held: Sequence[tuple[Sequence[int], str]]) -> str:
    """Returns a map such as `[AABB....] A train, B eval`. Letters tell jobs apart without colour."""
    total = node["total_blocks"]
    if not total:
        return ""
    marks: dict[int, str] = {}
    legend = []
    for letter, (blocks, job) in zip(cycle(string.ascii_uppercase), sorted(held), strict=False):
        colour = _COLOURS[zlib.crc32(job.encode()) % len(_COLOURS)]
        marks |= dict.fromkeys(blocks, typer.style(letter, fg=colour, reverse=True))
        legend.append(typer.style(f"{letter} {printable(job)}", fg=colour))
    # We know how many blocks others hold, but not which.
    if (foreign := node["busy_blocks"] - len(marks)) > 0:
        marks |= dict.fromkeys([block for block in range(total) if block not in marks][:foreign], FOREIGN)
        legend.append(f"{FOREIGN} held by others")
    step = -(-total // MAX_MAP_WIDTH)
    cells = (
        next((marks[block] for block in range(start, start + step) if block in marks), FREE)
        for start in range(0, total, step)
    )
    if len(legend) > MAX_LEGEND_ENTRIES:
        legend[MAX_LEGEND_ENTRIES:] = [f"{len(legend) - MAX_LEGEND_ENTRIES} more"]
    return f"[{''.join(cells)}] {', '.join(legend)}"


def volume_table(volumes: Outputs, limit: int) -> list[str]:
    fleets = (sorted({use["fleet"] for use in volume["attachments"]}) for volume in volumes.values())
    rows = [(*row, ", ".join(names)) for row, names in zip(tables.volume_rows(volumes), fleets, strict=True)]
    return table((*tables.VOLUME_HEADER, "FLEETS"), rows, limit)


def troubled_first(jobs: Outputs, limit: int) -> Outputs:
    """Returns the jobs, with those that don't run first if there are more than `limit`.

    The rows that are kept then say why a job doesn't run.
    """
    if not 0 < limit < len(jobs):
        return jobs
    return dict(sorted(jobs.items(), key=lambda item: tables.STATUS_ORDER.index(item[1]["status"])))
