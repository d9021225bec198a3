"""Says what the GPUs are doing, and who else is on a host. Only `status` shows it, since it is live."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gpufleet.model.gpu_use import GpuUsage
from gpufleet.model.tasks import HostReport
from gpufleet.planning.jobs.others import foreign_jobs, sender_of

UNUSED_SECONDS = 600  # loading data or saving a checkpoint rarely takes longer


class Readings:
    """One host's latest readings, as entries for `status --json`. A host with no report has none."""

    def __init__(self, report: HostReport | None) -> None:
        self._usage = {(task.owner, task.id): task.gpus for task in report.usage} if report else {}
        self._sizes = {gpu.index: gpu.memory_mib for gpu in report.facts.shape.gpus} if report else {}

    def of_task(self, owner: str, task_id: str, gpus: Iterable[int]) -> list[dict[str, Any]]:
        """Returns an entry for each of a running task's GPUs, whether or not it has been sampled."""
        sampled = {usage.gpu: usage for usage in self._usage.get((owner, task_id), ())}
        return [self._entry(sampled.get(gpu, GpuUsage(gpu))) for gpu in gpus]

    def _entry(self, usage: GpuUsage) -> dict[str, Any]:
        return {
            "gpu": usage.gpu,
            "percent": usage.percent,
            "memory_mib": usage.memory_mib,
            "total_memory_mib": self._sizes.get(usage.gpu) or None,
            "trend": list(usage.trend),
            "unused_seconds": usage.unused_seconds,
            "unused": usage.unused_seconds >= UNUSED_SECONDS,
        }


def others_on(report: HostReport, owners: Collection[str]) -> list[dict[str, Any]]:
    """Returns the jobs that other stacks run or have queued on a host, and those of other users' shims."""
    readings, entries = Readings(report), []
    for task in report.tasks:
        if task.owner not in owners and (task.active or task.state == "queued"):
            gpus = task.share.gpus if task.active else ()
            usage = readings.of_task(task.owner, task.id, gpus) if task.state == "running" else []
            entries.append(_other(task.job, *sender_of(task.labels), task.owner, task.state, gpus, usage))
    return entries + [
        _other(job.job, job.stack, job.user, "", "running", job.gpus, readings.of_task("", "", job.gpus))
        for job in foreign_jobs(report)
    ]


def _other(
    job: str, stack: str, user: str, owner: str, state: str, gpus: Iterable[int], usage: list[dict[str, Any]]
) -> dict[str, Any]:
    names = {"job": job, "stack": stack, "user": user, "owner": owner}
    return {key: name or None for key, name in names.items()} | {
        "state": state,
        "gpus": list(gpus),
        "usage": usage,
    }


def usage_of(job: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the readings of all the GPUs of a job in `current_status`."""
    return [gpu for placement in job["placements"] for gpu in placement.get("usage", ())]


def leaves_gpus_unused(job: Mapping[str, Any]) -> bool:
    return any(gpu["unused"] for gpu in usage_of(job))
