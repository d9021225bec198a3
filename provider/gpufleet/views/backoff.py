"""Decides when the watcher may try each cause again, so that one that lasts delays no other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpufleet.views.causes import Cause

FIRST_PAUSE, LONGEST_PAUSE = 30, 600


@dataclass(frozen=True)
class Backoff:
    """How long a cause was last put off, and until when."""

    pause: float = 0.0  # 0 until it has been tried
    until: float = 0.0


Backoffs = Mapping[Cause, Backoff]


def backoffs_of(causes: Iterable[Cause], before: Backoffs, now: float) -> Backoffs:
    """Returns each cause's backoff. A new one is due at once, but a new fault has just been tried.

    Fleets that get nothing take turns to buy for a job, so the next goes on with the last one's backoff.
    """
    present = list(causes)
    last_turns = (before[cause] for cause in before.keys() - present if cause.kind == "buy")
    first = {"fault": _longer(Backoff(), now), "buy": min(last_turns, key=lambda b: b.pause, default=None)}
    return {cause: before.get(cause) or first.get(cause.kind) or Backoff() for cause in present}


def after_try(backoffs: Backoffs, now: float) -> Backoffs:
    """Returns the backoffs after an `up`, which tries every cause."""
    return {cause: _longer(backoff, now) for cause, backoff in backoffs.items()}


def due_causes(causes: Iterable[Cause], backoffs: Backoffs, now: float) -> list[Cause]:
    """Returns the causes to try now.

    One that awaits a container goes by its fleet's `buy`, since jobs with bad images take turns at that.
    """
    return [cause for cause in causes if now >= backoffs[cause].until and not cause.awaits_container]


def _longer(backoff: Backoff, now: float) -> Backoff:
    pause = min(2 * backoff.pause, LONGEST_PAUSE) or FIRST_PAUSE
    return Backoff(pause, now + pause)
