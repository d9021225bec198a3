"""Values that are not known yet: another resource's output in a preview, or an encrypted value."""

from collections.abc import Mapping
from typing import Any

UNKNOWN = "<gpufleet-unknown>"


def is_unknown(text: object) -> bool:
    """Returns whether this is text with a part that is not known yet."""
    return isinstance(text, str) and UNKNOWN in text


def holds_unknown(value: Any) -> bool:
    """Returns whether the value, or anything in it, is not known yet."""
    if isinstance(value, Mapping):
        return any(map(holds_unknown, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_unknown, value))
    return is_unknown(value)
