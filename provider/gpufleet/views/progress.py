"""Says how far jobs have got, from their entries in `current_status`."""

from collections.abc import Mapping
from typing import Any

from gpufleet.model.runs import Run

JobStatus = Mapping[str, Any]

# An unschedulable job counts, since no wait would help it.
_ENDED = ("done", "failed", "stopped", "skipped", "unschedulable")


def has_ended(job: JobStatus) -> bool:
    """Returns whether a job has its outcome. One that a deploy will start again has not."""
    return job["status"] in _ENDED and (job["status"] == "unschedulable" or not job.get("needs_deploy"))


def is_on_its_way(run: Run) -> bool:
    """Returns whether any of a run's ranks runs or is queued."""
    return any(allocation.active for allocation in run.ranks)


def exit_status(jobs: Mapping[str, JobStatus]) -> int:
    """Returns 0 if all of these jobs are done, and else 1."""
    return int(any(job["status"] != "done" for job in jobs.values()))


def own_exit_status(job: JobStatus) -> int:
    """Returns the exit code of a job that has failed on one node, and else what `exit_status` would."""
    codes = [placement["exit_code"] for placement in job["placements"]]
    if job["status"] == "failed" and len(codes) == 1 and 0 < (codes[0] or 0) < 256:
        return int(codes[0])
    return int(job["status"] != "done")


def failed_rank(job: JobStatus) -> int:
    """Returns the first rank that failed, or else 0."""
    return next((rank for rank, each in enumerate(job["placements"]) if each["state"] == "failed"), 0)
