"""Spells the regions in an entry of `backends` or `volumes` as their cloud does.

The regions of a fleet, a job or a rule of `prices` are only ever compared, and that in any letter case.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gpufleet.model.backends import region_name
from gpufleet.spec.backends import cloud_name
from gpufleet.spec.unknown import is_unknown


def with_regions_spelled(section: str, name: str, written: Any) -> Any:
    """Returns an entry that is yet to be validated. Whatever is wrong with it stays so."""
    if not isinstance(written, Mapping):
        return written
    entry = dict(written)
    if section == "backends":
        if "regions" in entry:
            entry["regions"] = _spelled(name, entry["regions"])
        if isinstance(entry.get("image"), Mapping):
            entry["image"] = {_spelled(name, region): image for region, image in entry["image"].items()}
    elif section == "volumes" and "region" in entry:
        with suppress(ValueError):
            entry["region"] = _spelled(cloud_name(entry.get("backend")), entry["region"])
    return entry


def _spelled(backend: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_spelled(backend, item) for item in value]
    return region_name(backend, value) if isinstance(value, str) and not is_unknown(value) else value
