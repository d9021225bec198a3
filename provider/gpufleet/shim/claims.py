"""Machine-wide ownership of GPUs.

A claim is a name in the abstract socket namespace. Every user sees it, only one can hold it, and the kernel
frees it with its holder. Nothing listens on it.

A GPU that the kernel does not show is known only by its tool's word, and virtual hosts may all give the same
UUID. A stack that lists such hosts says that they differ, so there a claim keeps out only other stacks.

A MIG slice has a claim of its own, and is also kept by one on its whole GPU, as the first release makes them.
"""

from __future__ import annotations

import os
import re
import socket
from typing import Iterable, NamedTuple

from . import gpu_indices, kernel
from .errors import Refusal
from .folder import Json, digest


class Claim(NamedTuple):
    gpu: int
    socket: str  # as /proc names it, which tells it from a later claim on the same GPU


def _is_on_bus(gpu: Json) -> bool:
    maker = kernel.read(f"/sys/bus/pci/devices/{gpu['bus']}/vendor")
    return maker == "0x10de" if gpu["vendor"] == "nvidia" else bool(maker)


def _name(gpu: Json) -> str | None:
    identity = gpu["uuid"] or (_is_on_bus(gpu) and gpu["bus"])
    return f"gpufleet-gpu-{digest(identity)}" if identity else None


def _whole_gpus(gpus: list[Json]) -> list[Json]:
    """Returns the GPU that each slice is cut from, under the slice's index."""
    return [{**gpu, "uuid": gpu["card_uuid"], "card_uuid": None} for gpu in gpus if gpu.get("card_uuid")]


def claimed(gpus: list[Json], owners: Iterable[str]) -> set[Claim]:
    """Returns the claims that keep a GPU from these stacks, or from any one of them."""
    table = kernel.read("/proc/net/unix") if gpus else ""
    claims = re.findall(r" ([0-9]+) @(gpufleet-gpu-\w+)-?(\w*)", table)
    digests = set(map(digest, owners))
    if not claims:
        return set()
    # A stack's own shares tell what its jobs hold, but not that a whole GPU has these slices.
    names = [(_name(gpu), gpu["index"], digests) for gpu in gpus]
    names += [(_name(gpu), gpu["index"], set()) for gpu in _whole_gpus(gpus)]
    return {
        Claim(index, f"socket:[{inode}]")
        for inode, name, owner in claims
        for gpu_name, index, spared in names
        if name == gpu_name and spared != {owner}
    }


def take(gpus: list[Json], owner: str) -> list[socket.socket]:
    """Claims the GPUs, or raises Refusal. The claims last until the returned sockets are closed."""
    held = []
    for name, gpu in {_name(gpu): gpu for gpu in gpus}.items():
        if name:
            held.append(socket.socket(socket.AF_UNIX))
            if not _claim(held[-1], gpu, owner):
                release(held)
                label = gpu_indices.label(gpu["index"], gpu["vendor"])
                raise Refusal(f"GPU {label} is held through another shim on this machine")
    return held


def _claim(handle: socket.socket, gpu: Json, owner: str) -> bool:
    suffix = "" if _is_on_bus(gpu) else f"-{digest(owner)}-{os.urandom(8).hex()}"
    try:
        handle.bind(f"\0{_name(gpu)}{suffix}")
    except OSError:
        return False
    # Bound first, so that of two rivals at least one sees the other.
    return not claimed([gpu] if suffix else _whole_gpus([gpu]), [owner])


def release(held: list[socket.socket]) -> None:
    for claim in held:
        claim.close()
