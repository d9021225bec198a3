"""How a host's GPUs are numbered. The planner names them by the same rules, so there is no I/O here.

The GPUs of the host's first vendor count from 0, and those of each further vendor from the next hundred. A
MIG slice's index is made from its GPU's, so cutting one GPU renumbers no other.
"""

from __future__ import annotations

PER_VENDOR = 100
_FIRST_SLICE = 1000
_PER_GPU = 100


def of_slice(gpu: int, number: int) -> int:
    return _FIRST_SLICE + gpu * _PER_GPU + number


def is_plain(index: int) -> bool:
    """Returns whether the index is one that the tool of the host's first vendor gives."""
    return index < PER_VENDOR


def label(index: int, vendor: str = "gpu") -> str:
    """Returns `2` for a GPU, `2.0` for its first slice, or `amd0` for a GPU of a further vendor."""
    if index >= _FIRST_SLICE:
        gpu, number = divmod(index - _FIRST_SLICE, _PER_GPU)
        return f"{label(gpu, vendor)}.{number}"
    return str(index) if is_plain(index) else f"{vendor}{index % PER_VENDOR}"
