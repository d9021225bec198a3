"""How a job is held to its own accelerators: variables, and a container's devices."""

from __future__ import annotations

import glob
import os
import re
from typing import Iterable

from . import kernel
from .folder import Json

_NOTHING_VISIBLE = {
    "amd": {"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
    "intel": {"HABANA_VISIBLE_DEVICES": "none", "HABANA_VISIBLE_MODULES": ""},
    "tenstorrent": {"TT_VISIBLE_DEVICES": ""},
    "google": {"TPU_VISIBLE_CHIPS": ""},
}


def _joined(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _nvidia_ids(gpus: list[Json]) -> list[str]:
    return [gpu["uuid"] or str(gpu["index"]) for gpu in gpus]


def visibility(definition: Json) -> dict[str, str]:
    """Returns the variables that show a job only its own GPUs."""
    gpus, program = definition["gpus"], definition["program"]
    if not gpus:
        # CUDA images set NVIDIA_VISIBLE_DEVICES=all, which a default NVIDIA runtime would obey.
        hidden = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}
        return {**hidden, **_NOTHING_VISIBLE.get(definition["host_vendor"], {})}
    on_host, from_zero = _joined(gpu["index"] for gpu in gpus), _joined(range(len(gpus)))
    # A container has only its own devices, and counts them from 0. A privileged one has them all.
    renumbered = bool(program["image"]) and not program["privileged"]
    vendor = gpus[0]["vendor"]
    if vendor == "nvidia":
        ids = _joined(_nvidia_ids(gpus))
        return {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as nvidia-smi counts; CUDA's own order is fastest first
            "CUDA_VISIBLE_DEVICES": from_zero if renumbered else ids if program["image"] else on_host,
            "NVIDIA_VISIBLE_DEVICES": ids,
        }
    if vendor == "amd":
        # HIP counts within what ROCr lets through.
        rocr = from_zero if renumbered else _joined(map(_rocr_index, gpus))
        return {"ROCR_VISIBLE_DEVICES": rocr, "HIP_VISIBLE_DEVICES": from_zero}
    if vendor == "intel":
        modules = _joined(gpu["module"] for gpu in gpus)
        return {"HABANA_VISIBLE_DEVICES": on_host, "HABANA_VISIBLE_MODULES": modules}
    if vendor == "tenstorrent":
        return {"TT_VISIBLE_DEVICES": from_zero if renumbered else on_host}
    return {"PJRT_DEVICE": "TPU"}


def _rocr_index(gpu: Json) -> int:
    """Returns a GPU's index for ROCr, which counts in the kernel driver's order and not in amd-smi's."""
    addresses = []
    nodes = glob.glob("/sys/class/kfd/kfd/topology/nodes/*")
    for node in sorted(nodes, key=lambda path: int(os.path.basename(path))):
        found = {
            key: int(value) for key, value in re.findall(r"(\w+) (\d+)", kernel.read(f"{node}/properties"))
        }
        if found.get("simd_count"):
            at = found.get("location_id", 0)
            addresses.append(f"{found.get('domain', 0):04x}:{at >> 8:02x}:{at >> 3 & 31:02x}.{at & 7}")
    return addresses.index(gpu["bus"]) if gpu["bus"] in addresses else int(gpu["index"])


def container_options(gpus: list[Json], runtime: str) -> list[str]:
    options = _accelerator_options(gpus, runtime) if gpus else []
    if os.path.isdir("/dev/infiniband"):  # EFA appears there too
        options += ["--device=/dev/infiniband", "--ulimit=memlock=-1:-1"]
    return options


def _nvidia_nodes(gpus: list[Json]) -> list[str]:
    """Returns the device nodes of these GPUs.

    NVIDIA's hook grants them behind systemd's back, so a `daemon-reload` revokes those not also named.
    """
    details = "\n".join(kernel.read(f"/proc/driver/nvidia/gpus/{gpu['bus']}/information") for gpu in gpus)
    suffixes = ["ctl", "-uvm", "-uvm-tools", *re.findall(r"Device Minor:\s*([0-9]+)", details)]
    return [f"/dev/nvidia{suffix}" for suffix in suffixes if os.path.exists(f"/dev/nvidia{suffix}")]


def _accelerator_options(gpus: list[Json], runtime: str) -> list[str]:
    vendor = gpus[0]["vendor"]
    if vendor == "nvidia" and runtime == "docker":
        request = f'--gpus="device={_joined(_nvidia_ids(gpus))}"'  # Docker reads the value as CSV
        return [request, *(f"--device={node}" for node in _nvidia_nodes(gpus))]
    if vendor == "nvidia":
        return [f"--device=nvidia.com/gpu={name}" for name in _nvidia_ids(gpus)]
    if vendor == "amd":
        nodes = ["/dev/kfd", *(os.path.realpath(f"/dev/dri/by-path/pci-{gpu['bus']}-render") for gpu in gpus)]
        groups = sorted({os.stat(node).st_gid for node in nodes if os.path.exists(node)})
        return [*(f"--device={node}" for node in nodes), *(f"--group-add={group}" for group in groups)]
    if vendor == "intel":
        return ["--runtime=habana", "--ipc=host", "--cap-add=SYS_NICE"]
    if vendor == "tenstorrent":
        pages = ["--volume=/dev/hugepages-1G:/dev/hugepages-1G"] if os.path.isdir("/dev/hugepages-1G") else []
        return [*(f"--device=/dev/tenstorrent/{gpu['index']}" for gpu in gpus), *pages]
    return ["--privileged", "--ulimit=memlock=-1:-1"]
