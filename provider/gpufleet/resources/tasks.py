"""Sends a node all of its tasks in one call, and removes those that are no longer needed."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from gpufleet.hosts import uploads
from gpufleet.hosts.errors import Unreachable
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.tasks import Task, TaskReport
from gpufleet.planning.jobs.progress import Removals
from gpufleet.resources.support.base import Props, Provider, Resource, log, noting, result_or_faults
from gpufleet.resources.support.shim_access import NodeHandle, connect_shim, remove_tasks
from gpufleet.text import format_names

Payload = tuple[Task, ...]  # the node's tasks that should be active


@dataclass(frozen=True)
class TasksArgs:
    address: NodeHandle
    owner: str
    ids: tuple[str, ...] = ()  # of the node's tasks that stay, ended ones too
    reachable: bool = True
    files: dict[str, str] = field(default_factory=dict)  # a digest of each job's uploads
    removals: Removals = Removals()


@dataclass(frozen=True)
class TasksResult:
    delivered: tuple[str, ...] = ()  # the ids of the payload's tasks that the shim has as they are there
    reports: tuple[TaskReport, ...] = ()  # of those that were sent last
    refused: dict[str, str] = field(default_factory=dict)  # the shim's reasons, by task id


class TasksProvider(Provider[TasksArgs]):
    """A task that the shim already has is not started again, but updated for its next attempt."""

    args_type = TasksArgs

    def decide(self, old: Props[TasksArgs] | None, new: Props[TasksArgs]) -> dict[str, str]:
        declared, args = self.session.declared, new.args
        declared.nodes_with_tasks.add((args.owner, args.address.place))
        declared.tasks.update((args.owner, task_id) for task_id in args.ids)
        return {}

    def has_work(self, old: Props[TasksArgs], new: Props[TasksArgs]) -> bool:
        args = new.args
        if old.args.address != args.address or old.keys != new.keys:
            return True
        return args.reachable and (args.removals.due or bool(_undelivered(old, new)))

    def apply(self, old: Props[TasksArgs] | None, new: Props[TasksArgs]) -> str:
        args, tasks = new.args, _undelivered(old, new)
        answers: dict[str, TaskReport | str] = {}
        faults: list[str] = []
        with noting(faults):
            try:
                if args.reachable and (tasks or args.removals.ids):
                    with connect_shim(self.session, args.address, new.keys) as shim:
                        answers = _start(shim, tasks)
                        _remove(shim, args, answers)
            except Unreachable as error:
                jobs = format_names(task.job for task in tasks if task.id not in answers)
                log(f"warning: the next `up` brings {jobs or 'its tasks'} up to date: {error}")
        reports = {task_id: answer for task_id, answer in answers.items() if isinstance(answer, TaskReport)}
        refused = {task_id: answer for task_id, answer in answers.items() if isinstance(answer, str)}
        unsent = {task.id for task in tasks} - reports.keys()
        delivered = tuple(task.id for task in new.need("payload", Payload) if task.id not in unsent)
        faults += [f"{args.address.node}: {reason}" for reason in refused.values()]
        return result_or_faults(TasksResult(delivered, tuple(reports.values()), refused), faults)

    def remove(self, old: Props[TasksArgs]) -> None:
        remove_tasks(self.session, old.args.address, old.keys, old.args.owner)


def _undelivered(old: Props[TasksArgs] | None, new: Props[TasksArgs]) -> list[Task]:
    """Returns the tasks that the shim lacks, or has with another program or other files."""
    tasks = new.need("payload", Payload)
    if old is None:
        return list(tasks)
    delivered = set(old.need("result", TasksResult).delivered)
    before = {task.id: task for task in old.need("payload", Payload) if task.id in delivered}
    files, old_files = new.args.files, old.args.files
    return [t for t in tasks if before.get(t.id) != t or files.get(t.job) != old_files.get(t.job)]


def _start(shim: ShimClient, tasks: list[Task]) -> dict[str, TaskReport | str]:
    with ExitStack() as stack:
        listed = {task.program.uploads for task in tasks if task.program.uploads}
        archives = {each: stack.enter_context(uploads.pack(each)) for each in listed}
        return shim.start_all([(task, archives.get(task.program.uploads)) for task in tasks]) if tasks else {}


def _remove(shim: ShimClient, args: TasksArgs, answers: dict[str, TaskReport | str]) -> None:
    successors = args.removals.after_start
    superseded = [old for old, new in successors.items() if isinstance(answers.get(new), TaskReport)]
    if ids := [*args.removals.ids, *superseded]:
        shim.remove(args.owner, ids)


class Tasks(Resource, module="gpufleet", name="Tasks"):
    provider_type = TasksProvider
