"""Reads gpuhunt's CSV format.

gpuhunt's own reader builds an object and parses JSON for each of tens of thousands of rows, and skips bad
ones. Here each distinct machine is parsed once, and a bad row is an error.
"""

import csv
import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, cast, get_args

from gpufleet.errors import GpufleetError
from gpufleet.model.backends import capabilities
from gpufleet.model.capabilities import Capabilities
from gpufleet.model.hardware import Arch, Gpu, Shape, Vendor
from gpufleet.model.offers import Offer

MAX_BYTES = 256 * 2**20
MAX_GPUS = 1024

_REQUIRED = (
    "instance_name", "location", "price", "spot", "cpu", "memory", "gpu_count", "gpu_name", "gpu_memory",
)  # fmt: skip
_OPTIONAL = ("gpu_vendor", "cpu_arch", "disk_size", "flags", "provider_data")  # older catalogs lack them

_CALENDAR_MODE = "gcp-dws-calendar-mode"  # the flag of a row that is sold only in a reservation
_MAX_TPU_CORES = 8  # a larger slice is several hosts

_Place = tuple[str, tuple[str, ...]]  # a region, and the zone if the row is for one


class _Kind(NamedTuple):
    """What a row says of its machine, wherever that is sold."""

    instance_type: str
    shape: Shape
    flags: tuple[str, ...]
    provider_data: str


def read_offers(path: Path, backend: str, regions: Collection[str] | None = None) -> list[Offer]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise GpufleetError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a catalog.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, skipinitialspace=True, strict=True)
            try:
                return _offers(rows, backend, regions)
            except UnicodeDecodeError as error:
                raise GpufleetError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
            except (ValueError, csv.Error) as error:
                raise GpufleetError(f"{path}, line {max(rows.line_num, 1)}: {error}.") from error
    except OSError as error:
        raise GpufleetError(f"Cannot read the catalog {path}: {error.strerror}.") from error


def _offers(rows: Iterator[list[str]], backend: str, regions: Collection[str] | None) -> list[Offer]:
    header = _header(rows)
    columns = [name for name in _REQUIRED + _OPTIONAL if name in header]
    machine_columns = [name for name in columns if name not in ("location", "price", "spot")]
    machine_cells = itemgetter(*map(header.index, machine_columns))
    sale_cells = itemgetter(*map(header.index, ("location", "price", "spot")))
    cloud = capabilities(backend)

    kinds: dict[tuple[str, ...], _Kind | None] = {}
    places: dict[str, _Place | None] = {}
    sales: dict[tuple[int, str, float, bool], tuple[_Kind, tuple[str, ...]]] = {}
    width = len(header)
    for row in rows:
        if (len(row) != width or not row[0]) and _is_blank(row, width):
            continue
        location, price, spot = sale_cells(row)
        if not (place := places.get(location)) and location not in places:
            place = places[location] = _place(location, cloud, regions)
        if not place:
            continue
        region, zones = place
        cells = machine_cells(row)
        if not (kind := kinds.get(cells)) and cells not in kinds:
            by_column = dict(zip(machine_columns, map(str.strip, cells), strict=True))
            kind = kinds[cells] = _kind(by_column, cloud)
        if kind:
            key = (id(kind), region, _number("price", price), _spot(spot))
            earlier = sales.get(key)
            sales[key] = kind, (zones if earlier is None else _union(earlier[1], zones))
    on_demand = {(kind, region): price for kind, region, price, spot in sales if not spot}
    return [
        Offer(
            backend, region, name, shape, price, spot, zones or None, None, _CALENDAR_MODE in flags,
            on_demand_price=on_demand.get((kind, region)) if spot else None, flags=flags, provider_data=data,
        )
        for (kind, region, price, spot), ((name, shape, flags, data), zones) in sales.items()
    ]  # fmt: skip


def _is_blank(row: list[str], width: int) -> bool:
    if not "".join(row).strip():
        return True
    if len(row) < width or "".join(row[width:]).strip():
        raise ValueError(f"the row has {len(row)} cells, but the header has {width}")
    return False


def _header(rows: Iterator[list[str]]) -> list[str]:
    first = next((row for row in rows if "".join(row).strip()), [])
    header = [cell.strip().lower() for cell in first]
    if missing := [name for name in _REQUIRED if name not in header]:
        raise ValueError(
            f"the header lacks {', '.join(missing)}. A catalog starts with gpuhunt's column names, "
            f"separated by commas; this one starts with {','.join(first)[:60]!r}"
        )
    if repeated := [name for name in _REQUIRED + _OPTIONAL if header.count(name) > 1]:
        raise ValueError(f"the header has {repeated[0]} twice")
    return header


def _place(location: str, cloud: Capabilities, regions: Collection[str] | None) -> _Place | None:
    """Returns the row's place as its cloud spells it, or None if nothing is to be bought there."""
    location = _name("location", location.strip())
    location = location.upper() if cloud.region_case == "upper" else location.lower()
    place: _Place = location, () if cloud.zones else ("",)
    if cloud.catalog_zones and location.count("-") > 1:
        place = location.rpartition("-")[0], (location,)
    is_wanted = regions is None or place[0] in regions
    return place if is_wanted and re.fullmatch(cloud.catalog_locations, location) else None


@lru_cache(maxsize=4096)
def _union(zones: tuple[str, ...], more: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the zones of both, where no zones stands for the whole region."""
    return tuple(sorted({*zones, *more})) if zones and more else ()


def _kind(row: dict[str, str], cloud: Capabilities) -> _Kind | None:
    """Returns the row's hardware, or None for a machine that gpufleet cannot run."""
    flags = set(row.get("flags", "").split())
    if not flags <= cloud.catalog_flags:  # a flag hides a row from clients that don't know it
        return None
    memory_gib = _number("memory", row["memory"]) / cloud.catalog_gb_per_gib
    disk_gib = _number("disk_size", row.get("disk_size") or "0") / cloud.catalog_gb_per_gib
    shape = Shape(
        cpus=_whole("cpu", row["cpu"]),
        memory_mib=round(memory_gib * 1024),
        gpus=_gpus(row),
        arch=cast(Arch, _choice("cpu_arch", row.get("cpu_arch") or "x86", get_args(Arch))),
        disk_gb=int(round(disk_gib, 3)) if row.get("disk_size") else None,
    )
    if shape.gpus and shape.gpus[0].vendor == "google":
        cores = shape.gpus[0].name.rpartition("-")[2]
        if cores.isdecimal() and int(cores) > _MAX_TPU_CORES:
            return None
    data = row.get("provider_data", "")
    name = _name("instance_name", row["instance_name"])
    return _Kind(name, shape, tuple(sorted(flags)), "" if data == "{}" else data)


def _gpus(row: dict[str, str]) -> tuple[Gpu, ...]:
    count = _whole("gpu_count", row["gpu_count"])
    if not count:
        return ()
    if count > MAX_GPUS:
        raise ValueError(f"gpu_count is {count}, and the limit is {MAX_GPUS}")
    name = _name("gpu_name", row["gpu_name"])
    implied = "google" if name.startswith("tpu-") else "nvidia"
    vendor = cast(Vendor, _choice("gpu_vendor", row.get("gpu_vendor") or implied, get_args(Vendor)))
    memory_mib = round(_number("gpu_memory", row["gpu_memory"]) * 1024)
    return tuple(Gpu(vendor, name.removeprefix("tpu-"), memory_mib, index) for index in range(count))


def _name(column: str, text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError(f"{column} is {text[:40]!r}; write a name")
    return text


def _number(column: str, text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError(f"{column} is {text[:40]!r}; write a plain number, such as 2 or 1.5")


def _whole(column: str, text: str) -> int:
    if not (value := _number(column, text)).is_integer():
        raise ValueError(f"{column} is {text!r}; write a whole number")
    return int(value)


def _spot(text: str) -> bool:
    return text == "True" or (text != "False" and _choice("spot", text, ("true", "false")) == "true")


def _choice(column: str, text: str, choices: tuple[str, ...]) -> str:
    if (value := text.strip().lower()) not in choices:
        raise ValueError(f"{column} is {text[:40]!r}; write one of {', '.join(choices)}")
    return value
