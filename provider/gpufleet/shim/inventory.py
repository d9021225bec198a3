"""Finds the host's accelerators through their vendors' tools, and keeps their indices through faults.

A card is a whole GPU. Its `index` is the one in gpu_indices.py, and its `tool_index` is what its vendor's
tool calls it now, or None once it has vanished. Its `slices` are None unless MIG is on.
"""

from __future__ import annotations

import re
import shutil
from itertools import count
from typing import Callable, Iterator, NamedTuple

from . import commands, gpu_indices, gpu_parsers, kernel
from .folder import Folder, Json, load, save
from .gpu_indices import PER_VENDOR

TOOL_SECONDS = 20
LIST_SECONDS = 60  # with no persistence mode, the driver first starts up each GPU in turn
CSV = "--format=csv,noheader,nounits"
_NO_DRIVER = re.compile(r"couldn't communicate|no \w*\s?(devices|chips)|driver.* not (init|load|found)", re.I)
_ONE_GPU_LOST = re.compile(r"Unable to determine the device handle|GPU is lost", re.I)
_TPU_CHIPS = {"0x0027": "v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e"}


class _Vendor(NamedTuple):
    tool: str
    pci_id: str
    queries: list[list[str]]  # the fullest first, since older tools refuse fields that they don't know
    parse: Callable[[str], list[Json]]


_VENDORS = {
    "nvidia": _Vendor(
        "nvidia-smi",
        "0x10de",
        [["--query-gpu=" + ",".join(gpu_parsers.NVIDIA_FIELDS[:fields]), CSV] for fields in (9, 8, 7, 4)],
        lambda text: gpu_parsers.nvidia(text, kernel.memory_mib()),
    ),
    "tenstorrent": _Vendor("tt-smi", "0x1e52", [["-s"]], gpu_parsers.tenstorrent),
    "amd": _Vendor("amd-smi", "0x1002", [["static", "--json", "--asic", "--vram", "--bus"]], gpu_parsers.amd),
    "intel": _Vendor(
        "hl-smi",
        "0x1da3",
        [["--query-aip=" + ",".join(gpu_parsers.GAUDI_FIELDS[:fields]), CSV] for fields in (6, 3)],
        gpu_parsers.gaudi,
    ),
    "google": _Vendor("tpu-info", "", [[]], gpu_parsers.tpu_info),
}


class _Listing(NamedTuple):
    """What one vendor's tool says."""

    cards: list[Json]
    error: str = ""
    lists_the_rest: bool = False  # the error is only about cards that it leaves out


class Inventory(NamedTuple):
    cards: list[Json]  # what the host should have, so that its blocks keep their meaning through a failure
    error: str  # a failure of the whole host. A card's own is its `fault`.
    warning: str = ""  # about GPUs that have never been listed

    @property
    def gpus(self) -> list[Json]:
        """Returns what jobs can be given: the cards, with their slices in place of those that are cut."""
        return [gpu for card in self.cards for gpu in gpus_of(card)]


def gpus_of(card: Json) -> list[Json]:
    """Returns a card's slices, or else itself. One with MIG on and no slices fails its health check."""
    if not card.get("slices"):
        return [card]
    shared = {**card, "slices": None, "slice_of": card["index"], "card_uuid": card["uuid"]}
    return [
        {**shared, **piece, "index": gpu_indices.of_slice(card["index"], piece["number"])}
        for piece in sorted(card["slices"], key=lambda piece: piece["number"])
    ]


def tool_index(gpu: Json) -> int | None:
    index: int | None = gpu.get("tool_index", gpu["index"])  # the first release's records lack it
    return index


def take(folder: Folder) -> Inventory:
    """Returns the host's GPUs, and any error in listing them. GPUs that have vanished stay listed."""
    known, is_of_this_boot = _remembered(folder)
    listings = dict(_listings())
    has_any = any(listing.cards for listing in listings.values())
    starts = {card["vendor"]: card["index"] // PER_VENDOR * PER_VENDOR for card in known if is_of_this_boot}
    cards, warnings = [], []
    for vendor in _VENDORS:
        listing = listings.get(vendor, _Listing([]))
        earlier = [card for card in known if card["vendor"] == vendor]
        # Taking a card out needs a reboot, so after one a smaller number is accepted.
        if has_any and not is_of_this_boot and not listing.error and len(listing.cards) < len(earlier):
            earlier = []
        if not listing.cards and not earlier:
            warnings.append(listing.error)
            continue
        start = starts.setdefault(vendor, next(n for n in count(0, PER_VENDOR) if n not in starts.values()))
        own, error = _compared(listing, earlier)
        own = [{**card, "index": start + card["index"] % PER_VENDOR} for card in own]
        if error and not start:
            return Inventory(known or own, error)
        if listing.lists_the_rest and len(listing.cards) >= len(earlier):
            warnings.append(listing.error)
        cards += [{**card, "fault": f"is not usable: {error}"} for card in own] if error else own
    first = next(filter(None, warnings), "")
    return (
        Inventory(sorted(cards, key=lambda card: card["index"]), "", first) if cards else Inventory([], first)
    )


def last_seen(folder: Folder) -> Inventory:
    return Inventory(_remembered(folder)[0], "")


def of_this_boot(folder: Folder) -> Inventory:
    """Returns the GPUs as last seen, unless that was before a reboot, which may have changed them."""
    known, is_of_this_boot = _remembered(folder)
    return Inventory(known, "") if is_of_this_boot else take(folder)


def remember(folder: Folder, inventory: Inventory) -> None:
    """Saves an inventory that has no error, for later ones to be compared with."""
    record = {"gpus": inventory.cards, "boot": kernel.boot_id()}
    if not inventory.error and record != load(folder.gpus):
        save(folder.gpus, record)


def _remembered(folder: Folder) -> tuple[list[Json], bool]:
    """Returns the cards that we or else the first release saved, and whether that was in this boot."""
    record = load(folder.gpus) or load(folder.path / "gpus.json")
    return (record["gpus"], record["boot"] == kernel.boot_id()) if record else ([], False)


def _compared(listing: _Listing, earlier: list[Json]) -> tuple[list[Json], str]:
    """Returns one vendor's cards, and any error that is not one card's own."""
    found = [{**card, "tool_index": card["index"]} for card in listing.cards]
    error = "" if listing.lists_the_rest else listing.error
    _number_slices(found, earlier)
    if len(found) >= len(earlier):
        _add_topology(found, earlier)
        return found, error
    # The tool may have renumbered the rest, so an index tells nothing.
    matches = [[card for card in found if _is_same(card, old)] for old in earlier]
    if error or not found or sorted(card["index"] for same in matches for card in same) != _indices(found):
        visible = f"{len(found)} of {len(earlier)} GPUs are visible"
        return earlier, f"{visible}: {listing.error}" if listing.error else visible
    return [
        {**same[0], **{key: old[key] for key in ("index", "numa_node", "island")}}
        if same
        else {**old, "tool_index": None, "fault": "is no longer visible"}
        for old, same in zip(earlier, matches)
    ], ""


def _indices(cards: list[Json]) -> list[int]:
    return [card["index"] for card in cards]


def _is_same(card: Json, other: Json) -> bool:
    key = "bus" if card["bus"] and other["bus"] else "uuid"
    return bool(card[key]) and card[key] == other[key]


def _number_slices(cards: list[Json], earlier: list[Json]) -> None:
    """Gives each slice the number that it had, or a free one. The tool's shift when a slice is destroyed."""
    had = {piece["uuid"]: piece["number"] for card in earlier for piece in card.get("slices") or ()}
    for slices in (card.get("slices") or () for card in cards):
        kept = {had.get(piece["uuid"]) for piece in slices}
        free = iter(sorted(set(range(len(slices))) - kept))
        for piece in slices:
            piece["number"] = had[piece["uuid"]] if piece["uuid"] in had else next(free)


def _listings() -> Iterator[tuple[str, _Listing]]:
    chips = [chip for chip in kernel.pci_devices("0x1ae0") if kernel.read(chip / "device") in _TPU_CHIPS]
    if chips:
        is_v2 = kernel.read(chips[0] / "subsystem_device") == "0x004e"
        generation = "v2" if is_v2 else _TPU_CHIPS[kernel.read(chips[0] / "device")]
        yield "google", _Listing(gpu_parsers.tpu([generation] * len(chips), chips[0].name))
        return
    has_others = False
    for name, vendor in _VENDORS.items():
        if shutil.which(vendor.tool):
            listing = _with_slices(_query_tool(vendor, has_others))
            has_others = has_others or bool(listing.cards)
            yield name, listing


def _query_tool(vendor: _Vendor, has_others: bool) -> _Listing:
    """Asks a vendor's tool. `has_others` says that another vendor's has listed GPUs."""
    for query in vendor.queries:
        result = commands.run([vendor.tool, *query], TOOL_SECONDS if has_others else LIST_SECONDS)
        cards, said = vendor.parse(result.text), f"{result.text}\n{result.errors}"
        complaint = next(filter(_ONE_GPU_LOST.search, said.splitlines()), "")
        if cards and complaint:
            return _Listing(cards, f"{vendor.tool}: {commands.one_line(complaint)}", lists_the_rest=True)
        if cards and result.ok:
            return _Listing(cards)
        if result.status == commands.TIMED_OUT:
            break
    # Images for GPU machines also run on machines with none.
    classes = [kernel.read(device / "class") for device in kernel.pci_devices(vendor.pci_id)]
    has_card = any(kind.startswith(("0x03", "0x12")) for kind in classes)
    is_empty = result.ok and result.text.strip() in ("", "[]")
    if not cards and not has_card and (has_others or is_empty or _NO_DRIVER.search(said)):
        return _Listing([])
    return _Listing(cards, f"{vendor.tool} {'lists no GPU' if result.ok else 'failed'}: {result.error_text}")


def _with_slices(listing: _Listing) -> _Listing:
    cut = [card for card in listing.cards if card.get("slices") is not None]
    if not cut:
        return listing
    result = commands.run(["nvidia-smi", "-L"], TOOL_SECONDS)
    slices = gpu_parsers.nvidia_slices(result.text)
    if any(card["uuid"] not in slices for card in cut):
        return _Listing(listing.cards, f"nvidia-smi -L failed: {result.error_text}")
    for card in cut:
        card["slices"] = slices[card["uuid"]]
    return listing


def _add_topology(cards: list[Json], known: list[Json]) -> None:
    same = [(card["uuid"], card["bus"]) for card in cards] == [(card["uuid"], card["bus"]) for card in known]
    if same and not any(card.get("topology_is_due") for card in known):
        for card, earlier in zip(cards, known):
            card.update(numa_node=earlier["numa_node"], island=earlier["island"])
        return
    topology = {}
    if len(cards) > 1 and cards[0]["vendor"] == "nvidia":
        answer = commands.run(["nvidia-smi", "topo", "-m"], TOOL_SECONDS)
        topology = gpu_parsers.nvidia_topology(answer.text)
        if answer.status == commands.TIMED_OUT:
            cards[0]["topology_is_due"] = True
    for card in cards:
        card.update(topology.get(card["index"], {}))
        node = kernel.read(f"/sys/bus/pci/devices/{card['bus']}/numa_node")
        if node.isdigit():
            card["numa_node"] = int(node)
