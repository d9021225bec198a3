"""Formats the plan that a preview or an `up` prints."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from gpufleet.model.hardware import Shape
from gpufleet.model.nodes import Node
from gpufleet.text import dollars, format_ranges
from pulumi_gpufleet import tables
from pulumi_gpufleet.tables import Outputs, Row

MAX_ROWS = 60
_NODE_HEADER = ("NODE", "WHERE", "TYPE", "HARDWARE", "PRICE", "BLOCKS", "STATUS")
_WHEN_EMPTY = {"WHERE": "not known yet", "TYPE": "-", "PRICE": "-"}


def format_summary(outputs: Outputs, nodes: Sequence[Node], notes: Iterable[str]) -> str:
    """Returns a table for each of the nodes, jobs and volumes that `outputs` has, and then the notes."""
    lines = ["Plan:"]
    if "fleets" in outputs:
        listed = tables.all_nodes(outputs)
        count = f"{len(listed)} node{'' if len(listed) == 1 else 's'}"
        lines += _short_table(_NODE_HEADER, _node_rows(listed, {node.name: node.shape for node in nodes}))
        lines.append(f"Total: {count}, {dollars(outputs['hourly_cost'])}")
    if jobs := outputs.get("jobs"):
        lines += ["", *_short_table(tables.JOB_HEADER, tables.job_rows(jobs))]
    if volumes := outputs.get("volumes"):
        lines += ["", *_short_table(tables.VOLUME_HEADER, tables.volume_rows(volumes))]
    if notes := list(notes):
        lines += ["", *map(tables.printable, notes)]
    return "\n".join(lines)


def _node_rows(nodes: Sequence[Outputs], shapes: Mapping[str, Shape | None]) -> list[Row]:
    """Returns the nodes' rows. More than four alike in a row share one, named as in `pool-[0-7]`."""

    def fleet_and_cells(node: Outputs) -> Row:
        cells = tables.node_cells(node, shapes[node["name"]], _format_price)
        cells["NODE"] = node["name"].rpartition("-")[0]
        if tables.is_unhealthy(node):
            cells["STATUS"] += f", {cells['HEALTH']}"
        return [cells[heading] or _WHEN_EMPTY.get(heading, "") for heading in _NODE_HEADER]

    rows: list[Row] = []
    for (fleet, *cells), alike in groupby(nodes, fleet_and_cells):
        names = [node["name"] for node in alike]
        numbers = [name.rpartition("-")[2] for name in names]
        if len(names) > 4 and all(number.isdecimal() for number in numbers):
            names = [f"{fleet}-[{format_ranges(map(int, numbers))}]"]
        rows += [(name, *cells) for name in names]
    return rows


def _format_price(price: float) -> str:
    """Returns the price with two to four decimals."""
    return re.sub("0{1,2}$", "", f"${price:.4f}")


def _short_table(header: Row, rows: Sequence[Row]) -> list[str]:
    """Returns a table of the first MAX_ROWS rows, and a line that counts the rest."""
    lines = tables.format_table(header, rows[:MAX_ROWS])
    if len(rows) > MAX_ROWS:
        lines.append(f"... and {len(rows) - MAX_ROWS} more rows in the stack's outputs")
    return lines
