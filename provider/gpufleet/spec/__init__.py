"""What users write: its pydantic models, and the readers that report every error in it.

`load` has the entry points. `yaml_file` reads a file, `reader` validates each entry against its model, and
`cross_checks` applies the rules that span entries. The result is the `StackSpec` of `stack`. The models
are in `backends`, `fleets`, `jobs`, `volumes` and the files that they import, and rest on `base` and
`parsers`.
"""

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
    """Imports an export on first use. The provider starts often, and needs only Login and UNKNOWN."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("gpufleet.spec.load"), name)
