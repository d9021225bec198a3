"""Sends one task, which is one rank of one run of a job, to its node's shim."""

from contextlib import nullcontext
from dataclasses import dataclass

from gpufleet.hosts import uploads
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.model.tasks import Task, TaskReport
from gpufleet.resources.support.base import Props, Provider, Resource, log, pack
from gpufleet.resources.support.shim_access import NodeHandle, clean_up, connect_shim


@dataclass(frozen=True)
class JobArgs:
    address: NodeHandle
    owner: str
    task_id: str
    files: str = ""  # a digest of the uploads


class JobProvider(Provider[JobArgs]):
    """Sends the Task that is its payload. A task that has ended or is outdated has none, and is not sent."""

    args_type = JobArgs
    delete_first = True

    def needs_replacing(self, old: Props[JobArgs], new: Props[JobArgs]) -> bool:
        return old.args.task_id != new.args.task_id

    def has_work(self, old: Props[JobArgs], new: Props[JobArgs]) -> bool:
        if old.args.address != new.args.address or old.keys != new.keys:
            return True
        task = new.get("payload", Task)
        delivered = (
            old.raw.get("result") and old.args.files == new.args.files and old.get("payload", Task) == task
        )
        return task is not None and not delivered

    def apply(self, old: Props[JobArgs] | None, new: Props[JobArgs]) -> str | None:
        """Sends the task. One that the shim has is not started again, but updated for its next start."""
        task = new.get("payload", Task)
        if task is None:
            return None
        try:
            with (
                uploads.pack(task.program.uploads) if task.program.uploads else nullcontext() as files,
                connect_shim(self.session, new.args.address, new.keys) as shim,
            ):
                return pack(shim.start(task, files))
        except Unreachable as error:
            log(f"warning: job {task.job} was not sent, and waits for the next `up`: {error}")
            return None

    def remove(self, old: Props[JobArgs]) -> None:
        args = old.args
        clean_up(
            self.session,
            args.address,
            old.keys,
            f"job {args.task_id}",
            lambda shim: shim.remove(args.owner, [args.task_id]),
        )

    def refresh(self, old: Props[JobArgs]) -> dict[str, str]:
        args, known = old.args, old.get("result", TaskReport)
        try:
            with connect_shim(self.session, args.address, old.keys) as shim:
                tasks = shim.observe().tasks
        except HostError:
            return {}  # its Shim says so
        task = next((task for task in tasks if (task.owner, task.id) == (args.owner, args.task_id)), None)
        return {"result": pack(task)} if task and known and not task.active else {}


class Job(Resource, module="gpufleet", name="Job"):
    provider_type = JobProvider
