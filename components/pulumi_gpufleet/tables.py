"""Turns a stack's outputs into plain tables, for both a preview's summary and the commands."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.members import base_name, is_member
from gpufleet.model.nodes import Node
from gpufleet.text import count_of, dollars, format_ranges, group_names
from gpufleet.views.outputs import all_nodes, job_counts

Outputs = Mapping[str, Any]  # the stack's outputs, or a part of them
Row = Sequence[str]

JOB_HEADER = ("JOB", "STATUS", "NODE", "BLOCKS", "GPUS", "CPUS", "REASON")
VOLUME_HEADER = ("VOLUME", "WHERE", "SIZE", "ID", "ATTACHED TO")
# The statuses of jobs, the worst first.
STATUS_ORDER = (
    "unschedulable",
    "failed",
    "skipped",
    "ended",
    "stopped",
    "retrying",
    "pending",
    "running",
    "assigned",
    "done",
)
TROUBLED = ("unschedulable", "failed", "skipped", "stopped")
_BAR_WIDTH = 20
_BAR_MARKS = {"#": ("done",), "x": TROUBLED, ">": ("running", "retrying", "assigned"), ".": ("pending",)}
_MAX_NODE_NAMES = 3


def is_unhealthy(node: Outputs) -> bool:
    return node["health"] not in ("healthy", "unknown")


def needs_attention(node: Outputs) -> bool:
    """Returns whether a node is unhealthy, or something else keeps new jobs off all or part of it."""
    return is_unhealthy(node) or bool(node["drain"] or node["failed_gpus"] or node["outside_gpus"])


def node_cells(entry: Outputs, node: Node, format_price: Callable[[float], str]) -> dict[str, str]:
    """Returns a node's row, by heading, given its entry in the outputs. Cells that don't apply are empty."""
    instance_type, alias = (
        entry["instance_type"],
        node.route and node.route.target and node.route.target.alias,
    )
    health = "" if entry["health"] == "unknown" else entry["health"]
    if entry["failed_gpus"] and entry["reachable"]:
        health = f"{count_of(len(entry['failed_gpus']), 'GPU')} failed"
    is_undivided = entry["free"] and node.shape and not node.shape.gpus  # flexible, with no GPUs to count
    limits = [word for key, word in (("drain", "drained"), ("outside_gpus", "GPU held")) if entry[key]]
    return {
        "NODE": entry["name"],
        "WHERE": format_location(entry) if instance_type else alias or entry["hostname"] or "",
        "TYPE": f"{instance_type}{' spot' if entry['spot'] else ''}" if instance_type else "",
        "HARDWARE": format_hardware(node.shape),
        "PRICE": format_price(entry["price"]) if instance_type else "",
        "STATUS": ", ".join([entry["status"], *limits]),
        "HEALTH": health,
        "BLOCKS": "" if is_undivided else f"{entry['busy_blocks']}/{entry['total_blocks'] or '?'}",
    }


def format_gpus_of(placement: Outputs) -> str:
    return placement.get("gpu_labels") or format_ranges(placement["gpus"])


def _placement_cells(placement: Outputs) -> Row:
    cells = format_ranges(placement["blocks"]), format_gpus_of(placement), format_ranges(placement["cpus"])
    return [placement["node"], *(cell or "-" for cell in cells)]


def job_rows(
    jobs: Outputs,
    placement_cells: Callable[[Outputs], Row] = _placement_cells,
    unplaced: Callable[[Outputs], Row] = lambda job: ("-",) * 4,
    job_cells: Callable[[Outputs], Row] = lambda job: (),
) -> list[Row]:
    """Returns a row for each placement, with the job's name, status, `job_cells` and reason in its first.

    A job with no placement has the cells of `unplaced`, and one of `fold_matrices` has its nodes. The
    defaults go with JOB_HEADER.
    """
    rows: list[Row] = []
    for name, job in jobs.items():
        first, *others = [placement_cells(placement) for placement in job["placements"]] or [unplaced(job)]
        if "nodes" in job:
            first = (job["nodes"] or "-", *first[1:])
        own = (*job_cells(job), job["reason"])
        rows.append((name, job["status"], *first, *own))
        rows += [("", "", *cells, *[""] * len(own)) for cells in others]
    return rows


def by_matrix(jobs: Outputs) -> dict[str, dict[str, Any]]:
    """Returns the jobs under the names that declare them: a matrix's members together, and others alone."""
    groups: dict[str, dict[str, Any]] = {}
    for name, job in jobs.items():
        groups.setdefault(base_name(name), {})[name] = job
    return groups


def fold_matrices(jobs: Outputs, describe: Callable[[Outputs], str]) -> Outputs:
    """Returns the jobs with one entry for each matrix, whose reason is `describe` of its members."""
    return {
        name: _matrix_entry(group, describe(group)) if is_member(next(iter(group))) else group[name]
        for name, group in by_matrix(jobs).items()
    }


def _matrix_entry(members: Outputs, reason: str) -> Outputs:
    statuses = {job["status"] for job in members.values()}
    # It has failed only once no member is left to run.
    order = ("unschedulable", "running", "retrying", "assigned", "pending", *STATUS_ORDER)
    nodes = group_names(placement["node"] for job in members.values() for placement in job["placements"])
    return {
        "status": next(status for status in order if status in statuses),
        "reason": reason,
        "placements": [],
        "members": members,
        "nodes": ", ".join([*nodes[:_MAX_NODE_NAMES], *["..."] * (len(nodes) > _MAX_NODE_NAMES)]),
    }


def format_counts(jobs: Iterable[Outputs]) -> str:
    """Returns the jobs' statuses as in `12 done, 1 failed, 27 pending`."""
    counts = Counter(job["status"] for job in jobs)
    order = (status for statuses in _BAR_MARKS.values() for status in statuses)
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status])


def format_progress(jobs: Outputs) -> str:
    """Returns a bar and the counts, as in `[######x>>...........] 12 done, 1 failed, ...`."""
    counts = Counter(job["status"] for job in jobs.values())
    parts = {mark: sum(counts[status] for status in statuses) for mark, statuses in _BAR_MARKS.items()}
    # Even one failure in a thousand gets a cell.
    cells = {mark: max(1, round(count * _BAR_WIDTH / len(jobs))) for mark, count in parts.items() if count}
    cells[max(cells, key=cells.__getitem__)] += _BAR_WIDTH - sum(cells.values())
    return f"[{''.join(mark * width for mark, width in cells.items())}] {format_counts(jobs.values())}"


def format_run_time(seconds: float) -> str:
    """Returns a duration in its two largest units, as in `45s`, `3m05s` or `2d04h`."""
    whole = max(0, int(seconds))
    for large, size, small, step in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if whole >= size:
            return f"{whole // size}{large}{whole % size // step:02}{small}"
    return f"{whole}s"


def volume_rows(volumes: Outputs) -> list[Row]:
    """Returns the rows that go with VOLUME_HEADER."""
    return [
        (
            name,
            format_location(volume),
            f"{volume['size_gb']}GB" if volume["size_gb"] else "-",
            volume["volume_id"] or "-",
            ", ".join(attachment["node"] for attachment in volume["attachments"]) or "-",
        )
        for name, volume in volumes.items()
    ]


def format_totals(outputs: Outputs) -> str:
    """Returns the line that counts nodes, cost, blocks and jobs."""
    nodes = all_nodes(outputs)
    busy, blocks = (sum(node[key] or 0 for node in nodes) for key in ("busy_blocks", "total_blocks"))
    jobs = ", ".join(f"{count:,} {status}" for status, count in job_counts(outputs["jobs"]).items())
    return (
        f"Nodes: {len(nodes):,}, {dollars(outputs['hourly_cost'])}. "
        f"Busy blocks: {busy:,} of {blocks:,}. Jobs: {jobs or 'none'}."
    )


def format_hardware(shape: Shape | None) -> str:
    """Returns the shape as in `8xH100 96cpu 768GB`. GPUs of one name but two sizes are told apart."""
    if shape is None:
        return "not known yet"
    kinds = Counter((_kind_of(gpu), round(gpu.memory_mib / 1024)) for gpu in shape.gpus)
    sizes = Counter(name for name, _ in kinds)
    gpus = [f"{count}x{name}" + f":{gb}GB" * (sizes[name] > 1) for (name, gb), count in kinds.items()]
    return " ".join([*gpus, f"{shape.cpus}cpu", f"{shape.memory_mib / 1024:.0f}GB"])


def _kind_of(gpu: Gpu) -> str:
    return gpu.name if gpu.slice_of is None else f"{gpu.name}-MIG:{gpu.memory_mib / 1024:.0f}GB"


def format_memory(mib: int, total_mib: int | None = None) -> str:
    """Returns an amount of memory, as in `1.5GB`, or with its total, as in `71/80GB`."""
    used, total = mib / 1024, f"/{total_mib / 1024:.0f}" if total_mib else ""
    return f"{used:.{0 if used >= 9.95 else 1}f}{total}GB"


def format_location(item: Outputs) -> str:
    """Returns the backend of something in a cloud, and its zone or else its region."""
    return f"{item['backend']} {item['zone'] or item['region']}"


def format_table(header: Row, rows: Sequence[Row]) -> list[str]:
    """Returns the table's lines, or none if it has no rows. Columns with no text are left out."""
    if not rows:
        return []
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return align([[printable(row[column]) for column in used] for row in (header, *rows)])


def align(rows: Sequence[Row]) -> list[str]:
    """Returns a line for each row, with every column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """Returns the text with no control character, and no colour directive of Pulumi's.

    Text from users and hosts could carry either.
    """
    return "".join(letter if letter.isprintable() else " " for letter in text).replace("<{%", "<{ %")
