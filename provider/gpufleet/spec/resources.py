"""The models of `resources`: what a fleet or a job asks of a machine."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from gpufleet.spec import parsers
from gpufleet.spec.base import Section, key
from gpufleet.spec.diagnostics import Diagnostic, warning
from gpufleet.spec.parsers import MANY, OR_ONE, CountRange, Range, Size, SizeRange, choice, form
from gpufleet.spec.unknown import is_unknown

_VENDORS = ("nvidia", "amd", "google", "intel", "tenstorrent")
_VENDOR_ALIASES = {"tpu": "google", "tt": "tenstorrent"}
_ARCHES = ("x86", "arm")
_MAX_GPUS_ON_A_HOST = 32
TPU_PREFIX = "tpu-"
DEFAULT_CPUS = Range(2)
DEFAULT_MEMORY = Range(8 * 1024)
DEFAULT_DISK = Range(100 * 1024)


def _parts(value: Any, example: str) -> list[str]:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"is not allowed here. Write something like {example}.")
    parts = [part.strip() for part in parsers.text(value).split(":")]
    if not all(parts):
        raise ValueError(f"has an empty part. Write something like {example}.")
    return parts


def _by_kind(parts: list[tuple[str, Any]], example: str) -> dict[str, Any]:
    """Returns a short form's parts as a map. Raises if two are of one kind."""
    kinds = [kind for kind, _ in parts]
    for kind in kinds:
        if kinds.count(kind) > 1:
            raise ValueError(f"gives the {kind} twice. Write something like {example}.")
    return dict(parts)


def _capability(value: Any) -> tuple[int, int]:
    parts = value if isinstance(value, list | tuple) else [value]
    found = re.fullmatch(r"([0-9]{1,2})(?:\.([0-9]))?", ".".join(map(parsers.text, parts)).strip())
    if not found:
        raise ValueError("is not a compute capability. Write one such as 7.5.")
    return int(found[1]), int(found[2] or 0)


def _disk(value: Any) -> Range:
    if isinstance(value, Mapping) and "size" in value:
        parsers.check_keys(value, "size")
        value = value["size"]
        if is_unknown(value):
            return DEFAULT_DISK
    return parsers.size_range(value)


def _split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


_gpu_name = parsers.pattern_parser(
    r"[A-Za-z0-9][\w.+-]*", "is not a GPU's name. Write it with no spaces, such as H100 or RTX4090."
)
_DISK_SCHEMA = {
    "anyOf": [
        parsers.RANGE_SCHEMA,
        {"type": "object", "properties": {"size": parsers.RANGE_SCHEMA}, "additionalProperties": False},
    ]
}
GpuNames = Annotated[tuple[Annotated[str, form(_gpu_name, parsers.NUMERIC)], ...], OR_ONE, MANY]
Vendor = Annotated[
    Literal["nvidia", "amd", "google", "intel", "tenstorrent"], choice(*_VENDORS, aliases=_VENDOR_ALIASES)
]
Capability = Annotated[tuple[int, int], form(_capability, {"type": ["string", "number", "array"]})]


class CpuSpec(Section):
    """The value of `resources.cpu`."""

    short_forms = ("string", "number")
    other_keys = ("min", "max")

    arch: Annotated[Literal["x86", "arm"], choice(*_ARCHES)] | None = key("`x86` or `arm`.", written="any")
    count: CountRange = key("A range of CPUs. `{min, max}` may stand in its place.", DEFAULT_CPUS, "2..")

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        example = "8, 4.. or arm:8"
        parts = _parts(value, example)
        return _by_kind([("arch" if part[0].isalpha() else "count", part) for part in parts], example)

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "count" not in given and (bounds := {k: given.pop(k) for k in cls.other_keys if k in given}):
            given["count"] = bounds
        return given


class GpuSpec(Section):
    """The value of `resources.gpu`."""

    short_forms = ("string", "number")

    vendor: Vendor | None = key(
        "`nvidia`, `amd`, `google` (`tpu`), `intel` or `tenstorrent` (`tt`).", written="any"
    )
    name: GpuNames | None = key("One name or a list, in any letter case.", written="any")
    count: CountRange = key("A range of GPUs.", Range(1), "1..")
    memory: SizeRange | None = key("A range of memory for each GPU.", written="any")
    total_memory: SizeRange | None = key("A range of memory for all the GPUs together.", written="any")
    compute_capability: Capability | None = key("The lowest CUDA compute capability: `7.5`.", written="any")

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        example = "H100:8, A10G,L4 or nvidia:A100:80GB:2..4"
        return _by_kind([(_gpu_part_kind(part), part) for part in _parts(value, example)], example)

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {**given, "name": _split_names(given.get("name"))}


def _gpu_part_kind(part: str) -> str:
    if part.lower() in _VENDORS or part.lower() in _VENDOR_ALIASES:
        return "vendor"
    if part[0].isalpha():
        return "name"
    return "memory" if any(char.isalpha() for char in part) else "count"


class ResourcesSpec(Section):
    """The value of `resources`."""

    cpu: CpuSpec | None = key(
        "A range, with an optional architecture: `8..`, `arm`, `x86:4..`.", written="2.."
    )
    memory: SizeRange | None = key(
        "A size range. `16GB` is exactly 16; `16GB..` is at least.", written="8GB.."
    )
    gpu: GpuSpec | None = key(
        "Vendor, names, memory and count, in any order and joined by colons: `H100:8`, `24GB..`, "
        "`A10G,L4`, `nvidia:A100:80GB:2..4`. Or a map.",
        written="0..",
    )
    disk: Annotated[Range, form(_disk, _DISK_SCHEMA)] | None = key(
        "A size range. The default only sizes new machines, and keeps no job off a host.", written="100GB.."
    )
    shm_size: Size | None = key("The size of a container's `/dev/shm`.")

    def gpu_warnings(self) -> Iterator[Diagnostic]:
        if not self.gpu:
            return
        for name in self.gpu.name or ():
            if name.lower().startswith(TPU_PREFIX):
                yield warning(
                    "resources.gpu", f"{name} is read as {name[len(TPU_PREFIX) :]}. Drop the prefix."
                )
        if (count := self.gpu.count.min or 0) > _MAX_GPUS_ON_A_HOST:
            yield warning("resources.gpu", f"asks for {count} GPUs on one host. For memory, write {count}GB.")
