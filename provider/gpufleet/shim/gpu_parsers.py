"""The vendor tools' output as GPU records. These functions skip what they can't read, and never raise."""

from __future__ import annotations

import re
from typing import Any

from .folder import Json
from .tool_output import csv_rows, entries_of, json_in, number_in, value_at

NVIDIA_FIELDS = (
    *("name", "memory.total", "uuid", "driver_version"),
    *("index", "pci.bus_id", "ecc.errors.uncorrected.volatile.total", "compute_cap", "mig.mode.current"),
)
GAUDI_FIELDS = ("name", "memory.total", "index", "uuid", "bus_id", "module_id")

_GAUDI_NAMES = {"HL-205": "Gaudi", "HL-225": "Gaudi2", "HL-325": "Gaudi3", "HL-338": "Gaudi3"}
_TENSTORRENT_CHIP_GIB = {
    **dict.fromkeys(("e75", "e150"), 8),
    **dict.fromkeys(("n150", "n300", "tt-galaxy-wh"), 12),
    **dict.fromkeys(("p100", "p100a"), 28),
    **dict.fromkeys(("p150", "p300", "tt-galaxy-bh"), 32),
}
_TENSTORRENT_ALIASES = {"ubb_wormhole": "tt-galaxy-wh", "ubb_blackhole": "tt-galaxy-bh"}
# By PCI device id, with those of virtual functions.
_AMD_DEVICES = {
    "MI100": ("738c", "738e"),
    "MI210": ("740f",),
    "MI250X": ("7408",),
    "MI250": ("740c",),
    "MI300A": ("74a0",),
    "MI300X": ("74a1", "74a9", "74b5", "74bd"),
    "MI308X": ("74a2", "74a8", "74b6", "74bc"),
    "MI325X": ("74a5", "74b9"),
    "MI350X": ("75a0", "75b0"),
    "MI355X": ("75a3", "75b3"),
}
# By memory in GiB, for a tool that gives no id that we know. No Radeon has as much.
_AMD_SIZES = {192: "MI300X", 256: "MI325X"}
_NVIDIA_FAULTS = ("[GPU is lost]", "[GPU requires reset]")
# The catalog's name, what its number counts for each chip, and a chip's memory in GiB.
_TPUS = {
    "v2": ("v2", 2, 16),
    "v3": ("v3", 2, 32),
    "v4": ("v4", 2, 32),
    "v5e": ("v5litepod", 1, 16),
    "v5p": ("v5p", 2, 95),
    "v6e": ("v6e", 1, 32),
}


def _gpu(vendor: str, name: str, memory_mib: int, index: int, **more: Any) -> Json:
    unknown = dict.fromkeys(("uuid", "bus", "numa_node", "island", "compute_capability"))
    return {"vendor": vendor, "name": name, "memory_mib": memory_mib, "index": index, **unknown, **more}


def _first_number(*values: object) -> int:
    return next(number for number in map(number_in, values) if number is not None)


def pci_address(value: object) -> str | None:
    """Returns a PCI address in the form that /sys uses, or None."""
    match = re.fullmatch(r"[0-9a-f]*([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", str(value).lower())
    return match[1] if match else None


def _word(text: object) -> str:
    return re.sub(r"[^A-Za-z0-9]", "", str(text))


def _distinct(gpus: list[Json]) -> list[Json]:
    return sorted({gpu["index"]: gpu for gpu in gpus if gpu["name"]}.values(), key=lambda gpu: gpu["index"])


def nvidia_name(product: str) -> str:
    """Returns the catalog's name for a product that nvidia-smi names."""
    product = re.sub(r"\b(NVIDIA|Tesla|GeForce|Quadro|GRID|Generation)\b|\bBlackwell\b.*", "", product)
    model = re.search(r"\b(G?[A-Z][0-9]{1,4}[A-Z]?)(?![A-Za-z0-9])", product)
    if model:
        return model[1] + ("NVL" if re.search(r"\bNVL\b", product) else "")
    return _word(re.sub(r"\b[0-9]+GB\b", "", product)) or "NVIDIA"


def nvidia(text: str, system_memory_mib: int) -> list[Json]:
    gpus: list[Json] = []
    rows = csv_rows(text, NVIDIA_FIELDS, 2)
    is_numbered = len({number_in(row.get("index")) for row in rows} - {None}) == len(rows)
    for row in rows:
        memory = number_in(row["memory.total"])
        if memory is None and not row["memory.total"].startswith("["):
            continue
        if row["name"].startswith("[") or row["memory.total"] in _NVIDIA_FAULTS:
            continue
        unified = row["memory.total"] == "[N/A]"
        capability = re.fullmatch(r"([0-9]{1,2})\.([0-9])", row.get("compute_cap", ""))
        # A wrapper that leaves out a field moves the later ones up, and 9.0 is no count of errors.
        errors = row.get("ecc.errors.uncorrected.volatile.total", "")
        gpus.append(
            _gpu(
                "nvidia",
                nvidia_name(row["name"]),
                system_memory_mib if unified else memory or 0,
                _first_number(row["index"]) if is_numbered else len(gpus),
                uuid=row["uuid"] if re.fullmatch(r"(?![0-9]+$)[A-Za-z0-9-]+", row.get("uuid", "")) else None,
                bus=pci_address(row.get("pci.bus_id")),
                compute_capability=[int(capability[1]), int(capability[2])] if capability else None,
                ecc_errors=number_in(errors) if errors.isdigit() else None,
                fault="needs a reset" if set(_NVIDIA_FAULTS).intersection(row.values()) else "",
                slices=[] if row.get("mig.mode.current") == "Enabled" else None,
            )
        )
    return _distinct(gpus)


def nvidia_slices(text: str) -> dict[str, list[Json]]:
    """Returns the MIG slices in `nvidia-smi -L`, by their GPU's UUID.

    A profile such as 1c.3g.20gb is one of three parts that share 20 GB, and counts as having a third of it.
    """
    profile = r"(?:([1-9])c\.)?([1-9])g\.([0-9]{1,4})gb"
    slices: dict[str, list[Json]] = {}
    for gpu, lines in re.findall(r"^GPU .*\(UUID: ([\w-]+)\)\n((?:[ \t]+MIG .*\n?)*)", text, re.MULTILINE):
        found = re.findall(rf"MIG {profile}\S*\s+Device\s+([0-9]{{1,2}}): \(UUID: (MIG-[\w/-]+)\)", lines)
        slices[gpu] = [
            {
                "uuid": uuid,
                "device": int(device),
                "memory_mib": (int(gb) << 10) * int(own or parts) // int(parts),
            }
            for own, parts, gb, device, uuid in found
        ]
    return slices


def nvidia_topology(text: str) -> dict[int, Json]:
    """Returns each GPU's NUMA node and island from `nvidia-smi topo -m`.

    An island is named after its lowest index.
    """
    links: dict[int, set[int]] = {}
    numa_nodes = {}
    for line in re.sub(r"\x1b\[[0-9;]*m", "", text).splitlines():
        row = re.match(r"GPU([0-9]{1,3})\s+(.*\bX\b.*)", line)
        if row:
            cells = row[2].split()
            links[int(row[1])] = {peer for peer, cell in enumerate(cells) if re.fullmatch(r"NV[0-9]+", cell)}
            affinities = [cell for cell in cells if re.fullmatch(r"[0-9,-]+|N/A", cell)]  # CPUs, then NUMA
            numa_nodes[int(row[1])] = number_in(affinities[1]) if len(affinities) > 1 else None
    islands = {index: {index} for index in links}
    for index, peers in links.items():
        joined = islands[index].union(*(islands[peer] for peer in peers if peer in islands))
        islands.update(dict.fromkeys(joined, joined))
    return {
        index: {"numa_node": numa_nodes[index], "island": min(island) if len(island) > 1 else None}
        for index, island in islands.items()
    }


def _amd_name(asic: Json, memory_mib: int) -> str:
    """Returns a GPU's name. A libdrm that is older than the GPU gives only "AMD Radeon Graphics" or an id."""
    product = asic["market_name"]
    # The PCI database puts the chip's family first, as in "Aldebaran/MI200 [Instinct MI210]".
    if model := re.search(r"MI[0-9]+[A-Z]?", product.rpartition("[")[2], re.IGNORECASE):
        return model[0].upper()
    device, target = (str(asic.get(key)).lower() for key in ("device_id", "target_graphics_version"))
    known = (name for name, ids in _AMD_DEVICES.items() if device.replace("0x", "") in ids)
    name = _word(re.sub(r"\b(AMD|Radeon|Instinct|Graphics|TM|0x\w+|N/A)\b", "", product))
    name = next(known, name) or _AMD_SIZES.get(round(memory_mib / 1024), "")
    return name or (target if re.fullmatch(r"gfx[0-9a-f]+", target) else "Radeon")


def amd(text: str) -> list[Json]:
    gpus: list[Json] = []
    for entry in entries_of(json_in(text), "gpu_data"):
        product, size = value_at(entry, "asic", "market_name"), value_at(entry, "vram", "size")
        memory = number_in(value_at(size, "value") or size)
        if not isinstance(product, str) or memory is None:
            continue
        name = _amd_name(entry["asic"], memory)
        serial = re.fullmatch(r"0x(0*[1-9a-f][0-9a-f]*)", str(value_at(entry, "asic", "asic_serial")).lower())
        index, bus = (
            _first_number(value_at(entry, "gpu"), len(gpus)),
            pci_address(value_at(entry, "bus", "bdf")),
        )
        # The partitions of one card share its serial, and differ in the address's function.
        uuid = f"AMD-{serial[1]}-{bus[-1] if bus else 0}" if serial else None
        gpus.append(_gpu("amd", name, memory, index, uuid=uuid, bus=bus))
    return _distinct(gpus)


def gaudi(text: str) -> list[Json]:
    gpus = []
    for row in csv_rows(text, GAUDI_FIELDS, 3):
        memory, index = number_in(row["memory.total"]), number_in(row["index"])
        if memory is not None and index is not None:
            name = _GAUDI_NAMES.get(row["name"][:6]) or _word(row["name"])
            uuid = row["uuid"] if re.fullmatch(r"[A-Za-z0-9-]+", row.get("uuid", "")) else None
            module = _first_number(row.get("module_id"), index)
            bus = pci_address(row.get("bus_id"))
            gpus.append(_gpu("intel", name, memory, index, uuid=uuid, bus=bus, module=module))
    return _distinct(gpus)


def _tenstorrent_name(board_type: str) -> str:
    """Returns a board's name, without a last letter that tells only its cooling or its ports."""
    kind = board_type.split()[0].lower()
    kind = re.sub(r"^(n150|n300|p150|p300)[a-z]$", r"\1", _TENSTORRENT_ALIASES.get(kind, kind))
    return kind if kind in _TENSTORRENT_CHIP_GIB else _word(kind)


def tenstorrent(text: str) -> list[Json]:
    """Returns the accelerators in tt-smi's list of chips.

    A chip with no PCI link of its own is reached through its board's other chip, and counts with it.
    """
    gpus: list[Json] = []
    remote_chips = []
    for entry in entries_of(json_in(text), "device_info"):
        kind, board, bus = (
            value_at(entry, "board_info", key) for key in ("board_type", "board_id", "bus_id")
        )
        if not isinstance(kind, str) or not kind.split():
            continue
        name = _tenstorrent_name(kind)
        memory = _TENSTORRENT_CHIP_GIB.get(name, 0) << 10
        if kind.endswith(" R") or bus == "N/A":
            remote_chips.append((board, memory))
            continue
        chip = sum(gpu["board"] == board for gpu in gpus)
        uuid = f"TT-{_word(board)}-{chip}" if board and board != "N/A" else None
        gpus.append(
            _gpu("tenstorrent", name, memory, len(gpus), uuid=uuid, bus=pci_address(bus), board=board)
        )
    for board, memory in remote_chips:
        for gpu in [gpu for gpu in gpus if gpu["board"] == board][:1]:
            gpu["memory_mib"] += memory
    return _distinct(gpus)


def tpu(generations: list[str], bus: str | None = None) -> list[Json]:
    """Returns all of a host's chips as one accelerator, as in the catalog."""
    if not generations or generations[0] not in _TPUS:
        return []
    name, per_chip, gib = _TPUS[generations[0]]
    chips = len(generations)
    return [_gpu("google", f"{name}-{chips * per_chip}", chips * gib << 10, 0, bus=bus)]


def tpu_info(text: str) -> list[Json]:
    return tpu(re.findall(r"/dev/\S+\W+TPU (v[0-9][a-z]?) chip", text))
