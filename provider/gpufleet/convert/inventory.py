"""An inventory: hosts that a plan is to suppose that we had."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import ValidationError

from gpufleet.errors import GpufleetError
from gpufleet.model.desired import DesiredState
from gpufleet.model.hardware import Arch, Gpu, HostFacts, Shape, Vendor
from gpufleet.model.nodes import Node
from gpufleet.scheduler.blocks import block_count
from gpufleet.spec import parsers, resources
from gpufleet.spec.base import Section
from gpufleet.spec.diagnostics import Diagnostic, SpecError, diagnostics_of, format_value
from gpufleet.spec.parsers import choice, form, whole_form

DEFAULT_FLEET = "inventory"
MOST_CPUS = 8192
MOST_GPUS = 512
MOST_FAULTS = 50
EXAMPLE = '{"name": "a", "cpus": 96, "memory_mib": 786432, "gpus": [{"name": "H100", "memory_mib": 81920}]}'

_VENDORS: tuple[tuple[str, Vendor], ...] = (
    (r"mi[0-9]|radeon|instinct|amd", "amd"),
    (r"gaudi|hl-[0-9]", "intel"),
    (r"[np][13][05]0[a-z]?$(?<!p100)|wormhole|blackhole", "tenstorrent"),
    (r"tpu|v[2-9](litepod|[ep])?(-[0-9]+)?$", "google"),
)
_host_name = parsers.matching(r"\S{1,253}", "is not a host's name. Write one word.")
_gpu_name = parsers.matching(r".{1,100}", "is not a GPU's name. Write one such as H100.")


class _Entry(Section):
    @classmethod
    def expand(cls, value: Any) -> Any:
        raise ValueError(f"is not an object. A host is written like {EXAMPLE}.")


class _GpuEntry(_Entry):
    name: Annotated[str, form(_gpu_name)]
    memory_mib: Annotated[int, whole_form(1)]
    vendor: resources.Vendor | None = None


class _HostEntry(_Entry):
    name: Annotated[str, form(_host_name)]
    cpus: Annotated[int, whole_form(1, MOST_CPUS)]
    memory_mib: Annotated[int, whole_form(1)]
    gpus: tuple[_GpuEntry, ...] = ()
    arch: Annotated[Arch, choice("x86", "arm")] = "x86"
    blocks: parsers.Blocks | None = None
    fleet: parsers.Name = DEFAULT_FLEET
    placement: Annotated[Literal["any", "cluster"], choice("any", "cluster")] | None = None

    @classmethod
    def tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        gpus = given.get("gpus")
        if gpus is not None and not (isinstance(gpus, list) and len(gpus) <= MOST_GPUS):
            raise ValueError(f"needs `gpus` to be a list of up to {MOST_GPUS} objects, as in {EXAMPLE}.")
        return given


@dataclass(frozen=True)
class Inventory:
    label: str = ""  # starts each fault
    entries: tuple[_HostEntry, ...] = ()

    @property
    def fleets(self) -> set[str]:
        return {entry.fleet for entry in self.entries}


def parse_inventory(document: Any, label: str) -> Inventory:
    if not isinstance(document, list):
        raise SpecError([f"{label}the file holds {format_value(document)}, not a list. Write [{EXAMPLE}]."])
    if len(document) > parsers.MOST_NODES:
        raise SpecError([f"{label}it lists {len(document):,} hosts. List at most {parsers.MOST_NODES:,}."])
    entries: list[_HostEntry] = []
    faults: list[str] = []
    for index, item in enumerate(document):
        try:
            entries.append(_HostEntry.model_validate(item))
        except ValidationError as failure:
            name = item.get("name") if isinstance(item, dict) else None
            faults += [f"{label}{_entry(index, name)}: {note}" for note in diagnostics_of(failure)]
        if len(faults) > MOST_FAULTS:
            break
    _refuse(faults)
    return Inventory(label, tuple(entries))


def inventory_nodes(inventory: Inventory, wants: DesiredState) -> list[Node]:
    """An entry in one of the stack's own fleets takes that fleet's `blocks` and `placement` as defaults."""
    own = {fleet.name: fleet for fleet in wants.host_fleets}
    clusters = {fleet.name for fleet in wants.host_fleets if fleet.cluster}
    clusters |= {entry.fleet for entry in inventory.entries if entry.placement == "cluster"}
    bought = {fleet.name for fleet in wants.cloud_fleets}
    numbered = bought | (own.keys() - inventory.fleets)
    first: dict[str, int] = {}
    facts: dict[tuple[Any, ...], HostFacts] = {}  # hosts of one kind share a record
    nodes, faults = [], []
    for index, entry in enumerate(inventory.entries):
        kind = entry.cpus, entry.memory_mib, entry.arch, entry.gpus
        node = Node(
            entry.name,
            entry.fleet,
            "idle",
            blocks=entry.blocks or (own[entry.fleet].hosts[0].blocks if entry.fleet in own else 1),
            cluster=entry.fleet in clusters,
            facts=facts.get(kind)
            or facts.setdefault(kind, HostFacts(_shape(entry), container_runtime="docker")),
            reachable=True,
        )
        notes = list(_notes(entry, node, bought, numbered))
        if (twin := first.setdefault(entry.name, index)) != index:
            notes.append(Diagnostic("name", f"entry {twin + 1} has it too. Give each host its own."))
        faults += [f"{inventory.label}{_entry(index, entry.name)}: {note}" for note in notes]
        nodes.append(node)
    _refuse(faults)
    return nodes


def without_inventory_fleets(wants: DesiredState, inventory: Inventory) -> DesiredState:
    """Entries that name one of the stack's own fleets stand for all of its hosts."""
    named = inventory.fleets
    return replace(wants, host_fleets=tuple(fleet for fleet in wants.host_fleets if fleet.name not in named))


def vendor_of(name: str) -> Vendor:
    return next((vendor for pattern, vendor in _VENDORS if re.match(pattern, name.lower())), "nvidia")


def _shape(entry: _HostEntry) -> Shape:
    gpus = tuple(
        Gpu(gpu.vendor or vendor_of(gpu.name), gpu.name.removeprefix("tpu-"), gpu.memory_mib, index)
        for index, gpu in enumerate(entry.gpus)
    )
    return Shape(entry.cpus, entry.memory_mib, gpus, entry.arch)


def _notes(entry: _HostEntry, node: Node, bought: set[str], numbered: set[str]) -> Iterator[Diagnostic]:
    assert node.shape
    try:
        block_count(node.shape, node.blocks)
    except GpufleetError as error:
        yield Diagnostic("blocks", f"{error}.")
    if not entry.name.isprintable():
        yield Diagnostic("name", "holds a control character. Remove it.")
    if entry.fleet in bought:
        yield Diagnostic("fleet", f"{entry.fleet} is a cloud fleet, whose nodes are bought. Name another.")
    elif (parts := entry.name.rpartition("-"))[0] in numbered and parts[2].isdigit():
        yield Diagnostic("name", f"fleet {parts[0]} gives such names to its own nodes. Choose another.")
    if entry.placement == "any" and node.cluster:
        yield Diagnostic("placement", f"is any, but fleet {entry.fleet} is a cluster. Remove it.")


def _entry(index: int, name: Any) -> str:
    return f"entry {index + 1}" + (f" ({format_value(name)})" if isinstance(name, str) else "")


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        raise SpecError([*faults[:MOST_FAULTS], *(["and more."] if len(faults) > MOST_FAULTS else [])])
