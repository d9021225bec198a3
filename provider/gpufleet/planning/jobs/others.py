"""Says whose the jobs are that share a host with ours."""

from collections.abc import Collection, Mapping

from gpufleet.model.members import base_name
from gpufleet.model.tasks import ForeignJob, HostReport, TaskReport

MAX_NAME_LENGTH = 64


def sender_labels(stack: str, user: str) -> dict[str, str]:
    """Returns the labels that tell other stacks who sent a task. They are no part of what it runs."""
    return {key: name for key, name in (("stack", stack), ("user", user)) if name}


def sender_of(labels: Mapping[str, str]) -> tuple[str, str]:
    """Returns the stack and the user that sent a task. The first release tells neither."""
    return labels.get("stack", "")[:MAX_NAME_LENGTH], labels.get("user", "")[:MAX_NAME_LENGTH]


def foreign_jobs(report: HostReport) -> list[ForeignJob]:
    """Returns the jobs behind all of `foreign_gpus`. Those that don't say who they are count as one."""
    unnamed = set(report.foreign_gpus).difference(*(job.gpus for job in report.foreign_jobs))
    return [*report.foreign_jobs, *([ForeignJob(tuple(sorted(unnamed)))] if unnamed else [])]


def whose(stack: str, user: str) -> str:
    """Returns a job's owner, as in `alice's stack vision/dev`."""
    if stack:
        return f"{user}'s stack {stack}" if user else f"stack {stack}"
    return f"{user}'s" if user else "another stack's"


def name_of_task(task: TaskReport) -> str:
    """Returns what to call another stack's task, as in `train (alice's stack vision/dev)`."""
    return f"{task.job} ({whose(*sender_of(task.labels))})"


def ready_jobs_of_others(report: HostReport, owners: Collection[str]) -> tuple[str, ...]:
    """Returns the names of other stacks' queued jobs that are ready to start. A matrix is named once."""
    ready = (t for t in report.tasks if t.state == "queued" and not t.blocked and t.owner not in owners)
    senders = dict.fromkeys((base_name(task.job), sender_of(task.labels)) for task in ready)
    return tuple(f"{job} ({whose(*sender)})" for job, sender in senders)


def name_of_foreign_job(job: ForeignJob) -> str:
    """Returns what to call a job of another user's shim."""
    return f"{job.job} ({whose(job.stack, job.user)})" if job.job else "another user's job"
