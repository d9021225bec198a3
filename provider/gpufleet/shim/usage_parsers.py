"""The vendor tools' output as readings, by a GPU's UUID or index. What they can't read is unknown."""

from __future__ import annotations

import re
from typing import Dict, Union

from .tool_output import csv_rows, entries_of, json_in, number_in, value_at
from .usage_history import Reading

NVIDIA_FIELDS = ("index", "uuid", "utilization.gpu", "memory.used")
GAUDI_FIELDS = ("index", "uuid", "utilization.aip", "memory.used")

Readings = Dict[Union[int, str], Reading]


def _percent(value: object) -> int | None:
    number = number_in(re.sub(r" ?%$", "", str(value)))
    return number if number is not None and number <= 100 else None


def table(text: str) -> Readings:
    """Returns the readings in nvidia-smi's or hl-smi's answer to a query for the fields above."""
    readings: Readings = {}
    for row in csv_rows(text, NVIDIA_FIELDS, len(NVIDIA_FIELDS)):
        index = number_in(row["index"])
        if index is not None:
            reading = Reading(_percent(row["utilization.gpu"]), number_in(row["memory.used"]))
            readings[index] = reading
            # Virtual GPUs may all give the same one.
            readings[row["uuid"]] = Reading() if row["uuid"] in readings else reading
    return readings


def amd(text: str) -> Readings:
    """Returns the readings in `amd-smi metric --json`, where a value may come with its unit or bare."""

    def bare(value: object) -> object:
        return value.get("value") if isinstance(value, dict) else value

    readings: Readings = {}
    for entry in entries_of(json_in(text), "gpu_data"):
        index = number_in(value_at(entry, "gpu"))
        if index is not None:
            # A card's first partition gets the activity of the whole card, which its idle ones pull down.
            second = entries_of(value_at(entry, "usage", "gfx_busy_inst"), "xcp_1")
            is_partition = any(_percent(bare(engine)) is not None for engine in second)
            percent = None if is_partition else _percent(bare(value_at(entry, "usage", "gfx_activity")))
            readings[index] = Reading(percent, number_in(bare(value_at(entry, "mem_usage", "used_vram"))))
    return readings


def tpu_info(text: str) -> Readings:
    """Returns one reading for all of a host's chips: their mean duty cycle, and the sum of their memory."""
    number = r"([0-9]{1,6}\.[0-9]+)"
    rows = re.findall(rf"{number} GiB / [0-9.]+ GiB[^0-9\n]*(?:{number}%)?", text)
    cycles = [float(cycle) for _, cycle in rows if cycle]  # a chip of two cores has it on the first's row
    percent = _percent(round(sum(cycles) / len(cycles))) if cycles else None
    return {0: Reading(percent, round(sum(float(gib) for gib, _ in rows) * 1024))} if rows else {}
