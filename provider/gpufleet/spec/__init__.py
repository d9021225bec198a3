"""What users write: its models, and the readers that report every fault in it."""

import importlib
from typing import TYPE_CHECKING, Any

from gpufleet.spec.login import Login
from gpufleet.spec.unknown import UNKNOWN, is_unknown

if TYPE_CHECKING:
    from gpufleet.spec.diagnostics import SpecError
    from gpufleet.spec.load import check_file, load_stack_file, parse_stack
    from gpufleet.spec.stack import StackSpec

__all__ = [
    "UNKNOWN", "Login", "SpecError", "StackSpec", "check_file", "is_unknown", "load_stack_file",
    "parse_stack",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """The models load on first use: the provider needs only Login and UNKNOWN, and starts often."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("gpufleet.spec.load"), name)
