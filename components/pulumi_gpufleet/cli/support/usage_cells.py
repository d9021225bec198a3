"""Turns the readings of some GPUs into a table's cells. `?` always stands for a reading that is unknown."""

import os
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from pulumi_gpufleet.tables import Outputs, Row, format_memory

HEADER = ("UTIL", "MEMORY", "TREND")
UNKNOWN = "?"
BLOCKS, PLAIN = "▁▂▃▄▅▆▇█", "_.:-=+*#"  # the first of each is for no use at all


def trend_marks() -> str:
    """Returns the characters to draw trends with, which are plain where blocks may not show."""
    locale = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_CTYPE", "LANG"))), "")
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf") and locale not in ("C", "POSIX")
    return BLOCKS if is_unicode and os.environ.get("TERM") not in ("dumb", "linux") else PLAIN


def usage_cells(gpus: Sequence[Outputs], marks: str) -> Row:
    """Returns the cells under HEADER, which are empty for no GPUs.

    A figure covers the GPUs whose reading is known, and ends in `?` if that is not all of them.
    """
    if not gpus:
        return "", "", ""
    return _utilization(gpus), _memory(gpus), _trend(gpus, marks)


def _utilization(gpus: Sequence[Outputs]) -> str:
    percents = [gpu["percent"] for gpu in gpus]
    mean = _mean(percents)
    figure = "" if mean is None else "<1%" if 0 < mean < 1 else f"{mean:.0f}%"
    return figure + UNKNOWN * (None in percents)


def _memory(gpus: Sequence[Outputs]) -> str:
    known = [gpu for gpu in gpus if gpu["memory_mib"] is not None]
    if not known:
        return UNKNOWN
    used, sizes = sum(gpu["memory_mib"] for gpu in known), [gpu["total_memory_mib"] for gpu in known]
    return format_memory(used, sum(sizes) if all(sizes) else None) + UNKNOWN * (len(known) < len(gpus))


def _trend(gpus: Sequence[Outputs], marks: str) -> str:
    """Returns a mark for each step. The trends end at the same time, so a younger one joins later."""
    steps = [_mean(step) for step in zip_longest(*(reversed(gpu["trend"]) for gpu in gpus))]
    if all(step is None for step in steps):
        return UNKNOWN
    top = len(marks) - 1
    return "".join(
        UNKNOWN if step is None else marks[min(top, -int(-step * top // 100))] for step in reversed(steps)
    )


def _mean(readings: Iterable[float | None]) -> float | None:
    known = [reading for reading in readings if reading is not None]
    return sum(known) / len(known) if known else None
