"""What a task's GPUs have done, in a bounded size. These functions do no I/O, and read no clock.

Times are seconds since the boot, so a clock that is set changes nothing. A history has:

    total, count  the sum and the number of the known utilisations, over all GPUs and attempts
    attempt       what tells the attempt that `gpus` is about from any other
    gpus          by index: the `recent` samples as [time, percent, MiB], and the `peaks`

A peak [percent, since] says that every sample from `since` on was known, and that the highest was `percent`.
Each is lower and later than the one before, so 101 at most answer for any level and any window.
"""

from __future__ import annotations

from typing import Any, Dict, Mapping, NamedTuple

Json = Dict[str, Any]

SAMPLE_SECONDS = 10
GAP_SECONDS = 30  # of a longer time between two samples, nothing is known
TREND_STEPS, STEP_SECONDS = 10, 60
RECENT_SECONDS = TREND_STEPS * STEP_SECONDS

EMPTY: Json = {"total": 0, "count": 0, "attempt": None, "gpus": {}}
_UNSAMPLED: Json = {"recent": [], "peaks": []}


class Reading(NamedTuple):
    percent: int | None = None
    memory_mib: int | None = None


def with_sample(history: Json, attempt: str, readings: Mapping[int, Reading], now: float) -> Json:
    """Returns the history with one more reading of each of the task's GPUs."""
    known = [reading.percent for reading in readings.values() if reading.percent is not None]
    return {
        "total": history["total"] + sum(known),
        "count": history["count"] + len(known),
        "attempt": attempt,
        "gpus": {
            str(gpu): _with_reading(_samples_of(history, attempt, gpu), reading, now)
            for gpu, reading in readings.items()
        },
    }


def _with_reading(samples: Json, reading: Reading, now: float) -> Json:
    peaks = []
    if reading.percent is not None:
        earlier = samples["peaks"] if _is_current(samples, now) else []
        peaks = [peak for peak in earlier if peak[0] > reading.percent]
        peaks.append([reading.percent, earlier[len(peaks)][1] if len(earlier) > len(peaks) else now])
    return {"recent": [*_recent(samples, now), [now, *reading]], "peaks": peaks}


def mean(history: Json) -> float | None:
    """Returns the mean of all known utilisations, or None if there is none."""
    return round(history["total"] / history["count"], 2) if history["count"] else None


def underused_gpu(history: Json, policy: Json) -> int | None:
    """Returns a GPU that has been below the policy's level for its whole window, up to the last sample."""
    for gpu, samples in history["gpus"].items():
        seconds = _seconds_below(samples, policy["min_percent"])
        if seconds is not None and seconds >= policy["window_seconds"]:
            return int(gpu)
    return None


def has_readings(history: Json, attempt: str, gpu: int, now: float) -> bool:
    """Returns whether any recent utilisation of a GPU is known."""
    return any(percent is not None for _, percent, _ in _recent(_samples_of(history, attempt, gpu), now))


def gpu_usage(history: Json, attempt: str, gpu: int, now: float) -> Json:
    """Returns a GPU's entry in the host's report."""
    samples = _samples_of(history, attempt, gpu)
    usage = {"gpu": gpu, "trend": _trend(samples, now)}
    if _is_current(samples, now):
        _, percent, memory_mib = samples["recent"][-1]
        usage.update(percent=percent, memory_mib=memory_mib, unused_seconds=_seconds_below(samples, 1) or 0.0)
    return usage


def _samples_of(history: Json, attempt: str, gpu: int) -> Json:
    samples: Json | None = history["gpus"].get(str(gpu)) if history["attempt"] == attempt else None
    return samples or _UNSAMPLED


def _is_current(samples: Json, now: float) -> bool:
    return bool(samples["recent"]) and 0 <= now - samples["recent"][-1][0] <= GAP_SECONDS


def _recent(samples: Json, now: float) -> list[list[Any]]:
    return [sample for sample in samples["recent"] if 0 <= now - sample[0] < RECENT_SECONDS]


def _seconds_below(samples: Json, level: int) -> float | None:
    """Returns for how long every sample has been known and below the level, or None if the last was not."""
    return next((samples["recent"][-1][0] - since for peak, since in samples["peaks"] if peak < level), None)


def _trend(samples: Json, now: float) -> list[int | None]:
    """Returns the mean utilisation in each step, from that of the oldest recent sample to the present one."""
    steps: dict[int, list[int]] = {}  # by their age
    for at, percent, _ in _recent(samples, now):
        steps.setdefault(int((now - at) // STEP_SECONDS), []).extend([] if percent is None else [percent])
    ages = range(max(steps, default=-1), -1, -1)
    return [round(sum(steps[age]) / len(steps[age])) if steps.get(age) else None for age in ages]
