"""Puts the indices of a host's GPUs into words."""

from collections.abc import Iterable

from gpufleet.model.hardware import Gpu
from gpufleet.shim.gpu_indices import is_plain, label
from gpufleet.text import format_ranges


def format_gpus(indices: Iterable[int], gpus: Iterable[Gpu]) -> str:
    """Returns the indices as in `0-1,2.0,amd0`, where 2.0 is GPU 2's first slice. `gpus` are the host's."""
    indices, vendors = sorted(indices), {gpu.index: gpu.vendor for gpu in gpus}
    others = [label(index, vendors.get(index, "gpu")) for index in indices if not is_plain(index)]
    return ",".join(filter(None, [format_ranges(filter(is_plain, indices)), *others]))
