"""Has the dispatcher look at the GPUs again just before it gives any to a queued task.

The vendor's tool may be slow, so it never runs under the folder's lock. A pass that finds a start stops short
of it, the reading is taken, and the next pass follows at once.
"""

from __future__ import annotations

import time
from typing import Iterable

from . import fitness, health
from .folder import Folder, Json

# Between readings while outside processes hold a GPU. The first is short, as one may be about to end.
FIRST_PAUSE_SECONDS = 1
PAUSE_SECONDS = 5


class GpuCheck:
    """The dispatcher's last reading of which GPUs may get a task."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.is_awaited = False  # a start waits for a reading
        self._is_fresh = False  # the reading was taken for this pass
        self._held: set[int] = set()  # by tasks, when it was asked for; a reading can't judge those
        self._outside: set[int] = set()
        self._due_at = 0.0

    def read_if_due(self) -> bool:
        """Takes a reading for the pass that follows, if one is needed. Returns whether it checked health."""
        was_awaited, self.is_awaited, self._is_fresh = self.is_awaited, False, False
        if not (was_awaited or (self._outside and time.monotonic() >= self._due_at)):
            return False
        # Set first, so that a reading which can't be saved holds up no start: unknown blocks nothing.
        before, self._outside, self._is_fresh = self._outside, set(), was_awaited
        # A start gets a full check of its own, so waiting for outside processes takes only one call.
        closed = (fitness.closed_gpus if was_awaited else fitness.taken_gpus)(self._folder) or set()
        if not health.has_failed(self._folder):  # failures are read from the last check, whoever made that
            self._outside = closed - health.failed_gpus(self._folder)
        self._due_at = time.monotonic() + (PAUSE_SECONDS if self._outside <= before else FIRST_PAUSE_SECONDS)
        return was_awaited

    def unusable(self) -> set[int]:
        """Returns the GPUs that have failed, or that outside processes held at the last reading."""
        return self._outside | health.failed_gpus(self._folder)

    def clears(self, share: Json, running: Iterable[Json]) -> bool:
        """Returns whether a task may start on the share now, and if not asks for a reading.

        `running` are the definitions of the active tasks.
        """
        if not share["gpus"] or (self._is_fresh and self._held.isdisjoint(share["gpus"])):
            return True
        self.is_awaited = True
        self._held = {gpu for definition in running for gpu in definition["share"]["gpus"]}
        return False
