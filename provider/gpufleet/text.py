"""Formats figures and lists for messages, and sorts names as people do."""

import re
from collections.abc import Iterable

_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def format_duration(seconds: int) -> str:
    """Returns the duration in the largest unit that divides it, as in `3d` or `90m`."""
    return next(
        (f"{seconds // size}{unit}" for unit, size in _UNITS if seconds and not seconds % size), f"{seconds}s"
    )


def dollars(hourly: float) -> str:
    """Returns an hourly price, as in `$1,234.50/h`."""
    return f"${hourly:,.2f}/h"


def format_ranges(numbers: Iterable[int]) -> str:
    """Returns the numbers with neighbours joined, as in `0-3,6`."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def format_names(names: Iterable[str], most: int = 6) -> str:
    """Returns the first `most` names, and counts the rest."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts node-2 before node-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name
