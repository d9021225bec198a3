"""Each job's runs, as the hosts saw them. Nothing here comes from gpufleet's own records."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(eq=False)
class Run:
    job: str
    command: str
    id: str
    size: int
    tasks: list = field(default_factory=list)
    outcome: str | None = None  # "done" or "failed" if it ended by itself, or else "interrupted"
    start_known: bool = False  # a deploy that ran to its end could see that it had started
    end_known: bool = False  # and likewise that it had ended
    may_rerun: bool = False  # it ended by itself, and yet another start is no fault
    given_up: bool = False  # the user removed it or its host, and it could not be stopped

    def __str__(self):
        return f"`{self.command}` of job {self.job}"

    @property
    def ended_by_itself(self):
        return self.outcome in ("done", "failed")

    @property
    def is_whole(self):
        """Whether all of its ranks have started, and none has ended."""
        return len(self.active_tasks) == self.size

    @property
    def active_tasks(self):
        return [task for task in self.tasks if task.active]

    @property
    def hosts(self):
        return [task.shim for task in self.tasks]


class Runs:
    def __init__(self):
        self.by_job = defaultdict(list)  # oldest first

    def __iter__(self):
        return (run for runs in self.by_job.values() for run in runs)

    def last(self, job):
        return next(reversed(self.by_job[job]), None)

    def of(self, task):
        return next(run for run in self.by_job[task.job] if task in run.tasks)

    def joined_by(self, task):
        """Returns the run of which a new task is a further rank, or None if it begins one."""
        run = self.last(task.job)
        same = run and (run.id, run.command) == (task.variable("DSTACK_RUN_ID"), _command(task))
        return run if same and _rank(task) not in map(_rank, run.tasks) else None

    def new(self, task):
        """Returns the run that a task would begin."""
        size = int(task.variable("DSTACK_NODES_NUM"))
        return Run(task.job, _command(task), task.variable("DSTACK_RUN_ID"), size, [task])

    def note_end(self, task):
        run = self.of(task)
        if task.stopped_by == "deploy" or not task.exists:
            run.outcome = run.outcome or "interrupted"
        elif run.ended_by_itself:
            return
        elif task.state != "done":
            # What is left to read may not tell a failure of several ranks from an interruption.
            unclear = run.outcome == "interrupted" or len(run.tasks) < run.size or task.state == "lost"
            run.outcome, run.may_rerun = "failed", run.size > 1 and unclear
        elif not run.active_tasks:
            run.outcome = "done"


def _command(task):
    return task.definition.program.commands[0]


def _rank(task):
    return task.variable("DSTACK_NODE_RANK")
