"""Reads an inventory: a list of hosts for `gpufleet plan` to treat as the stack's."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import ValidationError

from gpufleet.errors import GpufleetError
from gpufleet.model.desired import DesiredState
from gpufleet.model.hardware import Arch, Gpu, HostFacts, Shape, Vendor
from gpufleet.model.nodes import Node
from gpufleet.scheduler.blocks import block_count
from gpufleet.shim import gpu_indices
from gpufleet.spec import parsers, resources
from gpufleet.spec.base import Section
from gpufleet.spec.diagnostics import Diagnostic, SpecError, diagnostics_of, format_value
from gpufleet.spec.parsers import choice, form, integer_form

DEFAULT_FLEET = "inventory"
MAX_CPUS = 8192
MAX_GPUS = 512
MAX_ERRORS = 50
EXAMPLE = '{"name": "a", "cpus": 96, "memory_mib": 786432, "gpus": [{"name": "H100", "memory_mib": 81920}]}'

_VENDORS: tuple[tuple[str, Vendor], ...] = (
    (r"mi[0-9]|radeon|instinct|amd", "amd"),
    (r"gaudi|hl-[0-9]", "intel"),
    (r"[np][13][05]0[a-z]?$(?<!p100)|wormhole|blackhole", "tenstorrent"),
    (r"tpu|v[2-9](litepod|[ep])?(-[0-9]+)?$", "google"),
)
_host_name = parsers.pattern_parser(r"\S{1,253}", "is not a host's name. Write one word.")
_gpu_name = parsers.pattern_parser(r".{1,100}", "is not a GPU's name. Write one such as H100.")


class _Entry(Section):
    @classmethod
    def expand(cls, value: Any) -> Any:
        raise ValueError(f"is not an object. A host is written like {EXAMPLE}.")


class _GpuEntry(_Entry):
    name: Annotated[str, form(_gpu_name)]
    memory_mib: Annotated[int, integer_form(1)]
    vendor: resources.Vendor | None = None
    slice_of: Annotated[int, integer_form(0, gpu_indices.PER_VENDOR - 1)] | None = None


class _HostEntry(_Entry):
    name: Annotated[str, form(_host_name)]
    cpus: Annotated[int, integer_form(1, MAX_CPUS)]
    memory_mib: Annotated[int, integer_form(1)]
    gpus: tuple[_GpuEntry, ...] = ()
    arch: Annotated[Arch, choice("x86", "arm")] = "x86"
    blocks: parsers.Blocks | None = None
    fleet: parsers.Name = DEFAULT_FLEET
    placement: Annotated[Literal["any", "cluster"], choice("any", "cluster")] | None = None

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        gpus = given.get("gpus")
        if gpus is not None and not (isinstance(gpus, list) and len(gpus) <= MAX_GPUS):
            raise ValueError(f"needs `gpus` to be a list of up to {MAX_GPUS} objects, as in {EXAMPLE}.")
        return given


@dataclass(frozen=True)
class Inventory:
    """The checked entries of an inventory file."""

    label: str = ""  # starts each error
    entries: tuple[_HostEntry, ...] = ()

    @property
    def fleets(self) -> set[str]:
        return {entry.fleet for entry in self.entries}


def parse_inventory(document: Any, label: str) -> Inventory:
    """Returns the inventory in a JSON document, or raises SpecError. Each error starts with `label`."""
    if not isinstance(document, list):
        raise SpecError([f"{label}the file holds {format_value(document)}, not a list. Write [{EXAMPLE}]."])
    if len(document) > parsers.MAX_NODES:
        raise SpecError([f"{label}it lists {len(document):,} hosts. List at most {parsers.MAX_NODES:,}."])
    entries: list[_HostEntry] = []
    errors: list[str] = []
    for index, item in enumerate(document):
        try:
            entries.append(_HostEntry.model_validate(item))
        except ValidationError as failure:
            name = item.get("name") if isinstance(item, dict) else None
            errors += [
                f"{label}{_entry_label(index, name)}: {diagnostic}" for diagnostic in diagnostics_of(failure)
            ]
        if len(errors) > MAX_ERRORS:
            break
    _raise_errors(errors)
    return Inventory(label, tuple(entries))


def inventory_nodes(inventory: Inventory, desired: DesiredState) -> list[Node]:
    """Returns an idle node for each entry, or raises SpecError where entries conflict with the stack.

    An entry in one of the stack's own fleets takes that fleet's `blocks` and `placement` as defaults.
    """
    own = {fleet.name: fleet for fleet in desired.host_fleets}
    clusters = {fleet.name for fleet in desired.host_fleets if fleet.cluster}
    clusters |= {entry.fleet for entry in inventory.entries if entry.placement == "cluster"}
    cloud_fleets = {fleet.name for fleet in desired.cloud_fleets}
    numbered_fleets = cloud_fleets | (own.keys() - inventory.fleets)
    first: dict[str, int] = {}
    facts: dict[tuple[Any, ...], HostFacts] = {}  # hosts of one kind share a record
    nodes, errors = [], []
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
        diagnostics = list(_entry_diagnostics(entry, node, cloud_fleets, numbered_fleets))
        if (earlier := first.setdefault(entry.name, index)) != index:
            diagnostics.append(Diagnostic("name", f"entry {earlier + 1} has it too. Give each host its own."))
        errors += [
            f"{inventory.label}{_entry_label(index, entry.name)}: {diagnostic}" for diagnostic in diagnostics
        ]
        nodes.append(node)
    _raise_errors(errors)
    return nodes


def without_inventory_fleets(desired: DesiredState, inventory: Inventory) -> DesiredState:
    """Returns the desired state without the host fleets that entries name.

    Those entries stand for all of such a fleet's hosts.
    """
    named = inventory.fleets
    return replace(
        desired, host_fleets=tuple(fleet for fleet in desired.host_fleets if fleet.name not in named)
    )


def vendor_of(name: str) -> Vendor:
    """Returns the vendor that a GPU's name suggests."""
    return next((vendor for pattern, vendor in _VENDORS if re.match(pattern, name.lower())), "nvidia")


def _shape(entry: _HostEntry) -> Shape:
    gpus = tuple(
        Gpu(
            gpu.vendor or vendor_of(gpu.name),
            gpu.name.removeprefix("tpu-"),
            gpu.memory_mib,
            index,
            slice_of=gpu.slice_of,
        )
        for index, gpu in zip(_indices(entry.gpus), entry.gpus, strict=True)
    )
    return Shape(entry.cpus, entry.memory_mib, gpus, entry.arch)


def _indices(gpus: Sequence[_GpuEntry]) -> Iterator[int]:
    """Yields each GPU's index. The whole ones take, in turn, those of which no entry is a slice."""
    sliced, slices = {gpu.slice_of for gpu in gpus}, Counter[int]()
    whole = (index for index in count() if index not in sliced)
    for gpu in gpus:
        if gpu.slice_of is None:
            yield next(whole)
        else:
            yield gpu_indices.of_slice(gpu.slice_of, slices[gpu.slice_of])
            slices[gpu.slice_of] += 1


def _entry_diagnostics(
    entry: _HostEntry, node: Node, cloud_fleets: set[str], numbered_fleets: set[str]
) -> Iterator[Diagnostic]:
    assert node.shape
    try:
        block_count(node.shape, node.blocks)
    except GpufleetError as error:
        yield Diagnostic("blocks", f"{error}.")
    if not entry.name.isprintable():
        yield Diagnostic("name", "holds a control character. Remove it.")
    if entry.fleet in cloud_fleets:
        yield Diagnostic("fleet", f"{entry.fleet} is a cloud fleet, whose nodes are bought. Name another.")
    elif (parts := entry.name.rpartition("-"))[0] in numbered_fleets and parts[2].isdigit():
        yield Diagnostic("name", f"fleet {parts[0]} gives such names to its own nodes. Choose another.")
    if entry.placement == "any" and node.cluster:
        yield Diagnostic("placement", f"is any, but fleet {entry.fleet} is a cluster. Remove it.")


def _entry_label(index: int, name: Any) -> str:
    return f"entry {index + 1}" + (f" ({format_value(name)})" if isinstance(name, str) else "")


def _raise_errors(errors: Sequence[str]) -> None:
    if errors:
        raise SpecError([*errors[:MAX_ERRORS], *(["and more."] if len(errors) > MAX_ERRORS else [])])
