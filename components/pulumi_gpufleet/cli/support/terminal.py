"""Tables and block maps for terminals. Colours are dropped when the output is piped."""

import os
import string
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import typer

from gpufleet.model.hardware import Shape
from gpufleet.text import dollars
from pulumi_gpufleet.summary import hardware, printable, table, volume_rows

Outputs = Mapping[str, Any]

WIDEST_MAP = 32
MOST_IN_A_KEY = 8
FREE, FOREIGN = ".", "#"
_HUES = ("cyan", "green", "magenta", "yellow", "blue", "red")
_COLOURS = (*_HUES, *(f"bright_{hue}" for hue in _HUES))


def echo(lines: Iterable[str]) -> None:
    typer.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)


def warn(text: str) -> None:
    typer.echo(f"warning: {printable(text)}", err=True)


def listing(header: Sequence[str], rows: Sequence[Sequence[str]], limit: int = 0) -> list[str]:
    """A table and a blank line, or nothing. Columns with no text are left out."""
    if not rows:
        return []
    heading, *body = table(header, rows[: limit or None], None)
    return [typer.style(heading, bold=True), *body, *_more(len(rows), limit), ""]


def _more(count: int, limit: int) -> list[str]:
    return [f"... and {count - limit:,} more. Show all with --limit 0."] if 0 < limit < count else []


def listed_nodes(outputs: Outputs) -> list[Outputs]:
    return [node for fleet in outputs["fleets"].values() for node in fleet["nodes"]]


def node_table(outputs: Outputs, shapes: Mapping[str, Shape | None], limit: int) -> list[str]:
    """Where rows must be left out, troubled nodes are kept first, then busy ones."""
    nodes = listed_nodes(outputs)
    if not nodes:
        return []
    ranked = sorted(
        nodes, key=lambda node: (node["health"] in ("healthy", "unknown"), not node["busy_blocks"])
    )
    kept = {node["name"] for node in ranked[: limit or None]}
    shown = [node for node in nodes if node["name"] in kept]
    header = ("NODE", "WHERE", "TYPE", "HARDWARE", "PRICE", "STATUS", "HEALTH", "BLOCKS")
    lines = table(header, [_node_cells(node, shapes[node["name"]]) for node in shown], None)
    width = max(map(len, lines))
    holders = _holders(outputs["jobs"])
    maps = [_block_map(node, holders[node["name"]]) for node in shown]
    heading, *body = (
        f"{line.ljust(width)}  {drawn}".rstrip() for line, drawn in zip(lines, ["MAP", *maps], strict=True)
    )
    return [typer.style(heading, bold=True), *body, *_more(len(nodes), limit), ""]


def _node_cells(node: Outputs, shape: Shape | None) -> Sequence[str]:
    bought = node["instance_type"]
    return (
        node["name"],
        f"{node['backend']} {node['zone'] or node['region']}" if bought else node["hostname"] or "",
        f"{bought}{' spot' if node['spot'] else ''}" if bought else "",
        hardware(shape),
        dollars(node["price"]) if bought else "",
        node["status"],
        "" if node["health"] == "unknown" else node["health"],
        f"{node['busy_blocks']}/{node['total_blocks'] or '?'}",
    )


def _holders(jobs: Outputs) -> dict[str, list[tuple[Sequence[int], str]]]:
    holders = defaultdict(list)
    for name, job in jobs.items():
        for placement in job["placements"] if job["status"] in ("assigned", "running") else ():
            holders[placement["node"]].append((placement["blocks"], name))
    return holders


def _block_map(node: Outputs, holders: Sequence[tuple[Sequence[int], str]]) -> str:
    """`[AABB....] A train, B eval`. Letters tell jobs apart where there is no colour."""
    total = node["total_blocks"]
    if not total:
        return ""
    marks: dict[int, str] = {}
    key = []
    for letter, (blocks, job) in zip(cycle(string.ascii_uppercase), sorted(holders), strict=False):
        colour = _COLOURS[zlib.crc32(job.encode()) % len(_COLOURS)]
        marks |= dict.fromkeys(blocks, typer.style(letter, fg=colour, reverse=True))
        key.append(typer.style(f"{letter} {printable(job)}", fg=colour))
    # We know how many blocks others hold, but not which.
    if (foreign := node["busy_blocks"] - len(marks)) > 0:
        marks |= dict.fromkeys([block for block in range(total) if block not in marks][:foreign], FOREIGN)
        key.append(f"{FOREIGN} held by others")
    step = -(-total // WIDEST_MAP)
    cells = (
        next((marks[block] for block in range(start, start + step) if block in marks), FREE)
        for start in range(0, total, step)
    )
    if len(key) > MOST_IN_A_KEY:
        key[MOST_IN_A_KEY:] = [f"{len(key) - MOST_IN_A_KEY} more"]
    return f"[{''.join(cells)}] {', '.join(key)}"


def volume_table(volumes: Outputs, limit: int) -> list[str]:
    fleets = (sorted({use["fleet"] for use in volume["attachments"]}) for volume in volumes.values())
    rows = [(*row, ", ".join(names)) for row, names in zip(volume_rows(volumes), fleets, strict=True)]
    return listing(("VOLUME", "WHERE", "SIZE", "ID", "ATTACHED TO", "FLEETS"), rows, limit)


def troubled_first(jobs: Outputs, limit: int) -> Outputs:
    """Where rows must be left out, those that say why a job doesn't run are kept."""
    if not 0 < limit < len(jobs):
        return jobs
    order = ("unschedulable", "failed", "pending", "running", "assigned", "done")
    return dict(sorted(jobs.items(), key=lambda item: order.index(item[1]["status"])))


def totals(outputs: Outputs) -> str:
    nodes = listed_nodes(outputs)
    busy, blocks = (sum(node[key] or 0 for node in nodes) for key in ("busy_blocks", "total_blocks"))
    counts = Counter(job["status"] for job in outputs["jobs"].values())
    jobs = ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items())) or "none"
    return (
        f"Nodes: {len(nodes):,}, {dollars(outputs['hourly_cost'])}. "
        f"Busy blocks: {busy:,} of {blocks:,}. Jobs: {jobs}."
    )
