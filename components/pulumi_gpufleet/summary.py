"""The table that a preview prints."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from gpufleet.model.hardware import Shape
from gpufleet.model.nodes import Node
from gpufleet.text import dollars, format_ranges

MOST_ROWS = 60


def summary(outputs: Mapping[str, Any], nodes: Sequence[Node], notes: Iterable[str]) -> str:
    parts = []
    if "fleets" in outputs:
        listed = [node for fleet in outputs["fleets"].values() for node in fleet["nodes"]]
        rows = _node_rows(listed, {node.name: node.shape for node in nodes})
        total = (
            f"Total: {len(listed)} node{'' if len(listed) == 1 else 's'}, {dollars(outputs['hourly_cost'])}"
        )
        parts += [*table(("NODE", "WHERE", "TYPE", "HARDWARE", "PRICE", "BLOCKS", "STATUS"), rows), total]
    if jobs := outputs.get("jobs"):
        parts += ["", *table(("JOB", "STATUS", "NODE", "BLOCKS", "GPUS", "CPUS", "REASON"), job_rows(jobs))]
    if volumes := outputs.get("volumes"):
        parts += ["", *table(("VOLUME", "WHERE", "SIZE", "ID", "ATTACHED TO"), volume_rows(volumes))]
    if notes := list(notes):
        parts += ["", *map(printable, notes)]
    return "\n".join(["Plan:", *parts])


def hardware(shape: Shape | None) -> str:
    if shape is None:
        return "not known yet"
    gpus = [f"{count}x{name}" for name, count in Counter(gpu.name for gpu in shape.gpus).items()]
    return " ".join([*gpus, f"{shape.cpus}cpu", f"{shape.memory_mib / 1024:.0f}GB"])


def where(node: Mapping[str, Any]) -> str:
    if node["region"]:
        return f"{node['backend']} {node['zone'] or node['region']}"
    return str(node["hostname"] or "not known yet")


def status(node: Mapping[str, Any]) -> str:
    return node["status"] + ("" if node["health"] in ("healthy", "unknown") else f", {node['health']}")


def _node_rows(nodes: Sequence[Mapping[str, Any]], shapes: Mapping[str, Shape | None]) -> list[Sequence[str]]:
    def cells(node: Mapping[str, Any]) -> tuple[str, ...]:
        return (
            node["name"].rpartition("-")[0],
            where(node),
            (node["instance_type"] or "-") + (" spot" if node["spot"] else ""),
            hardware(shapes[node["name"]]),
            re.sub("0{1,2}$", "", f"${node['price']:.4f}") if node["instance_type"] else "-",
            f"{node['busy_blocks']}/{node['total_blocks'] or '?'}",
            status(node),
        )

    rows: list[Sequence[str]] = []
    for (fleet, *rest), group in groupby(nodes, cells):
        names = [node["name"] for node in group]
        if len(names) <= 4 or not all(name.rpartition("-")[2].isdecimal() for name in names):
            rows += [(name, *rest) for name in names]
        else:
            rows.append((f"{fleet}-[{format_ranges(int(name.rpartition('-')[2]) for name in names)}]", *rest))
    return rows


def job_rows(jobs: Mapping[str, Any]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = []
    for name, job in jobs.items():
        places = [
            [p["node"], *(format_ranges(p[key]) or "-" for key in ("blocks", "gpus", "cpus"))]
            for p in job["placements"]
        ]
        first, *others = places or [["-"] * 4]
        rows += [(name, job["status"], *first, job["reason"]), *(("", "", *place, "") for place in others)]
    return rows


def volume_rows(volumes: Mapping[str, Any]) -> list[Sequence[str]]:
    return [
        (
            name,
            where(volume),
            f"{volume['size_gb']}GB" if volume["size_gb"] else "-",
            volume["volume_id"] or "-",
            ", ".join(attachment["node"] for attachment in volume["attachments"]) or "-",
        )
        for name, volume in volumes.items()
    ]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], most: int | None = MOST_ROWS) -> list[str]:
    shown = [[printable(cell) for cell in row] for row in rows[:most]]
    if not shown:
        return []
    used = [column for column in range(len(header)) if any(row[column] for row in shown)]
    widths = {column: max(len(row[column]) for row in (header, *shown)) for column in used}
    lines = [
        "  ".join(row[column].ljust(widths[column]) for column in used).rstrip() for row in (header, *shown)
    ]
    return lines + (
        [f"... and {len(rows) - len(shown)} more rows in the stack's outputs"]
        if len(rows) > len(shown)
        else []
    )


def printable(text: str) -> str:
    """Text from users and hosts must carry no control character, and no colour directive of Pulumi's."""
    return "".join(letter if letter.isprintable() else " " for letter in text).replace("<{%", "<{ %")
