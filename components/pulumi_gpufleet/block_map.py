"""Draws who holds what on a node, as in `[AAB.x!##] A train, B eval, ...`."""

import string
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node
from gpufleet.model.queues import Block
from gpufleet.planning.jobs.snapshot import hosts_of
from gpufleet.scheduler.topology import host_layout
from gpufleet.text import format_names
from pulumi_gpufleet.tables import Outputs, format_memory, printable

MAX_WIDTH = 32
MAX_LEGEND_ENTRIES = 8
MAX_CPU_JOBS = 4
FREE, FOREIGN, OUTSIDE, FAILED = ".", "#", "!", "x"
_MEANINGS = {FOREIGN: "held by others", OUTSIDE: "outside processes", FAILED: "failed"}

Paint = Callable[[str, str, bool], str]  # colours a text, given its job and whether it is a cell


@dataclass
class Holder:
    """A job on a node, or all the members of a matrix that are there."""

    jobs: list[str] = field(default_factory=list)
    blocks: set[int] = field(default_factory=set)
    gpus: set[int] = field(default_factory=set)
    cpu_blocks: set[int] = field(default_factory=set)  # those of its shares that have no GPU

    @property
    def name(self) -> str:
        first, count = self.jobs[0], len(self.jobs)
        return printable(first if count == 1 else f"{base_name(first)} ({count})")


def holders_by_node(jobs: Outputs) -> dict[str, list[Holder]]:
    """Returns who holds a share of each node, in the order of their blocks."""
    found: dict[str, dict[str, Holder]] = defaultdict(lambda: defaultdict(Holder))
    for name, job in jobs.items():
        for placement in job["placements"]:
            # A rank can outlive its job, or end before it. Only `status` knows each one's state.
            if placement.get("state", job["status"]) in ("assigned", "running", "retrying"):
                holder = found[placement["node"]][base_name(name)]
                holder.jobs.append(name)
                holder.blocks.update(placement["blocks"])
                holder.gpus.update(placement["gpus"])
                holder.cpu_blocks.update(() if placement["gpus"] else placement["blocks"])
    return {
        node: sorted(holders.values(), key=lambda holder: (sorted(holder.blocks), holder.name))
        for node, holders in found.items()
    }


def has_marks(entry: Outputs) -> bool:
    """Returns whether some of a node's GPUs are kept from its stack."""
    return bool(_marked_gpus(entry))


def format_map(
    entry: Outputs, node: Node, holders: Sequence[Holder], paint: Paint = lambda text, job, is_cell: text
) -> str:
    """Returns a node's map and its legend. Letters tell jobs apart without colour."""
    if not (entry["total_blocks"] and node.shape):
        return ""
    (host,) = hosts_of([replace(node, bare=False)], {}, (), {})
    free, blocks = entry["free"], host_layout(host).blocks
    mapped = [holder for holder in holders if holder.gpus or not free]
    gpus, cpu_blocks, legend = _marked_gpus(entry), dict[int, str](), []
    for letter, holder in zip(cycle(string.ascii_uppercase), mapped, strict=False):
        cell = paint(letter, holder.name, True)
        gpus |= dict.fromkeys(holder.gpus, cell)
        cpu_blocks |= dict.fromkeys(() if free else holder.cpu_blocks, cell)
        legend.append(paint(f"{letter} {holder.name}", holder.name, False))
    # A job of the first release holds a cut GPU whole.
    gpus |= {gpu.index: gpus[gpu.slice_of] for gpu in node.shape.gpus if gpu.slice_of in gpus}
    if len(legend) > MAX_LEGEND_ENTRIES:
        legend[MAX_LEGEND_ENTRIES:] = [f"{len(legend) - MAX_LEGEND_ENTRIES} more"]
    if free:
        groups = [[gpus.get(gpu, FREE) for block in blocks for gpu in block.gpus]]
    else:
        groups = _equal_cells(entry, blocks, gpus, cpu_blocks)
    shown = {cell for cells in groups for cell in cells}
    legend += [f"{mark} {meaning}" for mark, meaning in _MEANINGS.items() if mark in shown]
    parts = [", ".join(legend)]
    if free:
        if cpu_jobs := [holder.name for holder in holders if not holder.gpus]:
            parts.append(f"{'no GPU: ' * bool(shown)}{format_names(cpu_jobs, MAX_CPU_JOBS)}")
        parts.append(f"free {free['cpus']}cpu {format_memory(free['memory_mib'])}")
    drawing = f"[{_drawn(groups)}] " if shown else ""
    return (drawing + "; ".join(filter(None, parts))).rstrip()


def _marked_gpus(entry: Outputs) -> dict[int, str]:
    keys = {FOREIGN: "foreign_gpus", OUTSIDE: "outside_gpus", FAILED: "failed_gpus"}
    return {gpu: mark for mark, key in keys.items() for gpu in entry[key]}


def _equal_cells(
    entry: Outputs, blocks: Sequence[Block], gpus: Mapping[int, str], cpu_blocks: Mapping[int, str]
) -> list[list[str]]:
    """Returns a cell for each block. Where only a part of one is unusable, each has a cell for each GPU."""
    unusable = (OUTSIDE, FAILED)
    marks = [[gpus[gpu] for gpu in block.gpus if gpu in gpus] for block in blocks]
    cells = [
        next((mark for mark in own if mark not in unusable), cpu_blocks.get(number))
        or (own[0] if own and len(own) == len(blocks[number].gpus) else FREE)
        for number, own in enumerate(marks)
    ]
    # Of others' jobs with no GPUs, we know how many blocks they hold, but not which.
    unexplained = entry["busy_blocks"] - sum(cell != FREE for cell in cells)
    for number in [number for number, cell in enumerate(cells) if cell == FREE][: max(0, unexplained)]:
        cells[number] = FOREIGN
    if any(mark in unusable and mark != cell for own, cell in zip(marks, cells, strict=True) for mark in own):
        return [[gpus.get(gpu, cell) for gpu in b.gpus] for b, cell in zip(blocks, cells, strict=True)]
    return [cells]


def _drawn(groups: Collection[Sequence[str]]) -> str:
    """Returns the cells with a bar between groups. Past MAX_WIDTH, one stands for several."""
    step = -(-sum(map(len, groups)) // MAX_WIDTH)
    return "|".join(
        "".join(
            next((cell for cell in cells[start : start + step] if cell != FREE), FREE)
            for start in range(0, len(cells), step)
        )
        for cells in groups
    )
