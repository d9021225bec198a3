"""The records that say what hardware a machine or host has."""

from dataclasses import dataclass
from typing import Literal

Arch = Literal["x86", "arm"]
Vendor = Literal["nvidia", "amd", "google", "intel", "tenstorrent"]


@dataclass(frozen=True)
class Gpu:
    """One accelerator. Those of vendor `google` are TPUs."""

    vendor: Vendor
    name: str  # the short name that catalogs use: H100, MI300X, Gaudi2, n300, v5litepod-8
    memory_mib: int
    index: int = 0  # as the vendor's tool counts; a MIG slice has one that no whole GPU has
    uuid: str | None = None
    numa_node: int | None = None
    island: int | None = None  # equal for GPUs that NVLink joins
    compute_capability: tuple[int, int] | None = None
    slice_of: int | None = None  # of a MIG slice: the index of the GPU that it is cut from


@dataclass(frozen=True)
class Shape:
    """The size of a machine or host, which requirements are compared with."""

    cpus: int
    memory_mib: int
    gpus: tuple[Gpu, ...] = ()
    arch: Arch = "x86"
    disk_gb: int | None = None  # None where unknown, or in a catalog row whose disk we size


@dataclass(frozen=True)
class Cpu:
    """One logical CPU of a host."""

    id: int
    numa_node: int | None = None
    core: int | None = None  # equal for the threads of one core


@dataclass(frozen=True)
class HostFacts:
    """What the shim finds on a host. Nothing in it changes from one minute to the next."""

    shape: Shape
    cpus: tuple[Cpu, ...] = ()  # those that the shim may use
    addresses: tuple[str, ...] = ()  # without loopback; the default route's comes first
    container_runtime: Literal["docker", "podman"] | None = None
    container_disk_gb: int | None = None  # of the disk that has the runtime's store, where that is known
