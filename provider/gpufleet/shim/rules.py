"""The rules that the shim and the planner share. They do no I/O, and read no clock."""

from __future__ import annotations

from itertools import count
from typing import Any, Collection, Dict

from .gpu_indices import label

Json = Dict[str, Any]  # not folder.py's, whose imports the planner may not have

STEADY_SECONDS = 600  # an attempt this long shows that the job works
WATCHER_SECONDS = 120  # for a watcher to release an idle node, which saves starting it again to be read
FIRST_MASTER_PORT = 29500  # the default of torchrun


def conflict(one: Json, other: Json) -> str | None:
    """Returns something that both shares hold, such as "GPU 1", or None if they can run side by side."""
    comparable = [(key, word) for key, word in (("gpus", "GPU"), ("cpus", "CPU")) if one[key] and other[key]]
    # Block numbers change their meaning when `blocks` is edited, so they count only for want of devices.
    for key, word in comparable or [("blocks", "block")]:
        shared = set(one[key]).intersection(other[key])
        if shared:
            return f"{word} {label(min(shared)) if key == 'gpus' else min(shared)}"
    if is_unusable(one) or is_unusable(other):
        return None
    return "the whole host" if one["whole_host"] or other["whole_host"] else None


def is_unusable(share: Json) -> bool:
    """Returns whether a share is no task's, and only stands for GPUs that may get no new job."""
    return bool(share.get("unusable"))  # the first release's shares lack the key


def retry_event(state: str) -> str | None:
    """Returns the `retry` event of an attempt that ended in this state, or None if it is never retried."""
    return {"failed": "error", "lost": "interruption"}.get(state)


def retry_window_start(opened: float | None, ran_for: float, now: float) -> float:
    """Returns when the window of failures began, given a failure now of an attempt of `ran_for` seconds."""
    return now if opened is None or ran_for >= STEADY_SECONDS else opened


def should_retry(retry: Json | None, state: str, opened: float, now: float) -> bool:
    """Returns whether an attempt that ended now in this state gets another, in a window begun at `opened`."""
    return retry is not None and retry_event(state) in retry["events"] and now - opened <= retry["duration"]


def restarts_always(program: Json) -> bool:
    return bool(program.get("restart_always"))  # the first release's tasks lack the key


def should_start_again(program: Json, state: str, opened: float, now: float) -> bool:
    """Returns whether an attempt that ended in this state gets another, by `restart_always` or `retry`."""
    if restarts_always(program):
        return state in ("done", "failed", "lost")
    return should_retry(program["retry"], state, opened, now)


def gpu_count_variables(own: int, total: int) -> dict[str, str]:
    """Returns the variables that tell a task how many GPUs it has, and how many all of its job's ranks do."""
    return {"DSTACK_GPUS_PER_NODE": str(own), "DSTACK_GPUS_NUM": str(total)}


def with_slots(line: str, gpus: int) -> str:
    """Returns an address's line of an MPI hostfile with a slot for each GPU, in place of any that it has."""
    return f"{line.split()[0]} slots={gpus}\n" if line and gpus else line


def usual_master_port(share: Json) -> int:
    return FIRST_MASTER_PORT + int(min(share["blocks"], default=0))


def free_master_port(share: Json, taken: Collection[int | None]) -> int:
    """Returns a share's MASTER_PORT: its usual one, or the next if a share of another layout has that."""
    return next(port for port in count(usual_master_port(share)) if port not in taken)


def power_off_time(
    permission: Json, idle_since: float, booted_at: float, is_watched: bool, held_until: float
) -> float:
    """Returns when an idle node switches off. One that was started again first waits to be read.

    `held_until` is when the last deploy let go of it, before which a watcher could start no other.
    """
    due: float = idle_since + permission["idle_seconds"]
    due = max(due, held_until) + WATCHER_SECONDS if is_watched else due
    return max(due, booted_at + permission["boot_seconds"]) if idle_since < booted_at else due


def may_power_off(permission: Json, is_archived: bool) -> bool:
    """Returns whether switching off loses nothing: its runs are in a bucket, or can be read after a start."""
    return is_archived or (permission["can_wake"] and permission["method"] != "terminate")
