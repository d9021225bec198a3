"""Tells whether a share that was picked a while ago still has room. The planner goes by the same rule."""

from __future__ import annotations

from typing import Sequence

from . import flexible, shares
from .rules import Json


def is_enough(layout: Json, share: Json, held: Sequence[Json]) -> bool:
    """Returns whether as much is free as the share takes. Shares can add up to too much with no overlap."""
    if layout["flexible"]:
        free = flexible.room(layout, held)
        return all(flexible.amount_of(share, key) <= getattr(free, key) for key in flexible.DEFAULTS)
    return len(shares.busy_blocks(layout, held)) + len(share["blocks"]) <= len(layout["blocks"])
