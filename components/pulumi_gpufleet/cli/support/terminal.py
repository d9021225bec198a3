"""Prints warnings, tables and block maps. Colours are dropped when the output is piped."""

import os
import sys
import zlib
from collections.abc import Collection, Iterable, Sequence

import typer

from gpufleet.model.nodes import Node
from gpufleet.text import dollars
from gpufleet.views.gpu_use import leaves_gpus_unused
from gpufleet.views.outputs import all_nodes
from pulumi_gpufleet import block_map, tables
from pulumi_gpufleet.cli.support.fitting import fitted, terminal_width
from pulumi_gpufleet.tables import Outputs, Row, printable

_HUES = ("cyan", "green", "magenta", "yellow", "blue", "red")
_COLOURS = (*_HUES, *(f"bright_{hue}" for hue in _HUES))


def echo(lines: Iterable[str]) -> None:
    """Prints the lines, with `?` for each character that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(lines).encode(encoding, "replace").decode(encoding)
    typer.echo(text, color=False if os.environ.get("NO_COLOR") else None)


def warn(text: str) -> None:
    typer.echo(f"warning: {printable(text)}", err=True)


def say(text: str) -> None:
    """Prints a line on standard error, where it doesn't mix with a job's output."""
    typer.echo(printable(text), err=True)


def table(header: Row, rows: Sequence[Row], limit: int = 0, spare: Collection[str] = ()) -> list[str]:
    """Returns a table and a blank line, or nothing if it has no rows. A `limit` of 0 shows all rows.

    A terminal that is too narrow for it does without the `spare` columns.
    """
    if not rows:
        return []
    shown = [list(map(printable, row)) for row in rows[: limit or None]]
    return _framed(fitted(header, shown, terminal_width(), spare), len(rows), limit)


def _framed(lines: Sequence[str], row_count: int, limit: int) -> list[str]:
    """Returns the lines with a bold heading, a count of the rows past `limit`, and a blank line."""
    more = [f"... and {row_count - limit:,} more. Show all with --limit 0."] if 0 < limit < row_count else []
    return [typer.style(lines[0], bold=True), *lines[1:], *more, ""]


def node_table(outputs: Outputs, records: Iterable[Node], limit: int) -> list[str]:
    """Returns the table of nodes, each with a map of its blocks.

    Where rows must be left out, those that need attention are kept first, then busy ones.
    """
    nodes, by_name = all_nodes(outputs), {node.name: node for node in records}
    if not nodes:
        return []
    ranked = sorted(nodes, key=lambda node: (not tables.needs_attention(node), node["status"] != "busy"))
    kept = {node["name"] for node in ranked[: limit or None]}
    shown = [node for node in nodes if node["name"] in kept]
    cells = [tables.node_cells(node, by_name[node["name"]], dollars) for node in shown]
    holders = block_map.holders_by_node(outputs["jobs"])
    maps = (block_map.format_map(n, by_name[n["name"]], holders.get(n["name"], ()), _paint) for n in shown)
    rows = [[*map(printable, row.values()), drawn] for row, drawn in zip(cells, maps, strict=True)]
    return _framed(fitted([*cells[0], "MAP"], rows, terminal_width()), len(nodes), limit)


def _paint(text: str, job: str, is_cell: bool) -> str:
    return typer.style(text, fg=_COLOURS[zlib.crc32(job.encode()) % len(_COLOURS)], reverse=is_cell or None)


def volume_table(volumes: Outputs, limit: int) -> list[str]:
    fleets = (sorted({use["fleet"] for use in volume["attachments"]}) for volume in volumes.values())
    rows = [(*row, ", ".join(names)) for row, names in zip(tables.volume_rows(volumes), fleets, strict=True)]
    return table((*tables.VOLUME_HEADER, "FLEETS"), rows, limit)


def troubled_first(jobs: Outputs, limit: int) -> Outputs:
    """Returns the jobs, with those that don't run first if there are more than `limit`.

    The rows that are kept then say why a job doesn't run, or that it leaves GPUs unused.
    """
    if not 0 < limit < len(jobs):
        return jobs

    def rank(name: str) -> int:
        job = jobs[name]
        is_wasteful = any(map(leaves_gpus_unused, job.get("members", {name: job}).values()))
        return tables.STATUS_ORDER.index("retrying" if is_wasteful else job["status"])

    return {name: jobs[name] for name in sorted(jobs, key=rank)}
