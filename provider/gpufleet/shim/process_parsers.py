"""The vendor tools' lists of compute processes. What can't be read is skipped, and nothing raises."""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple

from .tool_output import entries_of, json_in, number_in, value_at

NVIDIA_FIELDS = ("gpu_uuid", "pid", "used_memory", "process_name")  # the name last, since it may hold commas
_BYTES = {"B": 1, "KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}


class GpuProcess(NamedTuple):
    device: object  # the tool's word for its GPU: a UUID, an index, or a UUID with the number of a slice
    pid: int
    memory_mib: int
    command: str


def _known(device: object, pid: object, memory: object, command: object) -> list[GpuProcess]:
    """Returns the process, unless its id or its memory is unknown."""
    number, mib = number_in(pid), number_in(memory)
    return [] if number is None or mib is None else [GpuProcess(device, number, mib, str(command or ""))]


def nvidia(text: str) -> Iterator[GpuProcess]:
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split(",", len(NVIDIA_FIELDS) - 1)]
        if len(cells) == len(NVIDIA_FIELDS):
            yield from _known(*cells)


def nvidia_with_slices(text: str) -> Iterator[GpuProcess]:
    """Yields the compute processes in `nvidia-smi -q -x`, which alone tells what slice each one is on.

    An XML parser would refuse the whole of it for one odd character in somebody's command.
    """

    def elements(tag: str, within: str) -> list[str]:
        return re.findall(rf"<{tag}(?: [^>]*)?>(.*?)</{tag}>", within, re.DOTALL)

    def field(tag: str, within: str) -> str:
        return "".join(elements(tag, within)[:1]).strip()

    def instance(within: str) -> tuple[str, str]:
        return field("gpu_instance_id", within), field("compute_instance_id", within)

    for gpu in elements("gpu", text):
        uuid = field("uuid", re.sub(r"<mig_devices>.*</mig_devices>", "", gpu, flags=re.DOTALL))
        slices = {instance(each): number_in(field("index", each)) for each in elements("mig_device", gpu)}
        for each in elements("process_info", gpu):
            if "C" in field("type", each):
                device = (uuid, slices.get(instance(each))) if slices else uuid
                yield from _known(
                    device, *(field(tag, each) for tag in ("pid", "used_memory", "process_name"))
                )


def amd(text: str) -> Iterator[GpuProcess]:
    """Yields the processes in `amd-smi process --json`. An idle GPU has a sentence in place of one."""
    for entry in entries_of(json_in(text), "gpu_data"):
        for info in (value_at(each, "process_info") for each in entries_of(entry, "process_list")):
            memory = value_at(info, "memory_usage", "vram_mem")
            amount, unit = number_in(value_at(memory, "value")), _BYTES.get(str(value_at(memory, "unit")))
            if amount is not None and unit:
                device = number_in(value_at(entry, "gpu"))
                yield from _known(device, value_at(info, "pid"), amount * unit >> 20, value_at(info, "name"))


def gaudi(text: str) -> Iterator[GpuProcess]:
    """Yields the processes in the last table of hl-smi's summary."""
    rows = re.findall(r"^\|\s+(\S+)\s+(\S+)\s+C\s+(\S.*?)\s+([0-9]+)MiB", text, re.MULTILINE)
    for index, pid, command, memory in rows:
        yield from _known(number_in(index), pid, memory, command)
