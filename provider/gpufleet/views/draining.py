"""What `gpufleet drain` says: what is still on the node, and what to do next."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from gpufleet.model.members import base_name
from gpufleet.model.nodes import DrainAnswer, Node
from gpufleet.model.tasks import Drain, HostReport, TaskReport
from gpufleet.planning.capacity.draining import other_uses
from gpufleet.planning.jobs.others import sender_of, whose
from gpufleet.text import count_of, dollars, format_names, format_time


def why_not_drainable(node: Node) -> str:
    """Returns why the node's shim can't be asked, as far as the state tells, or else nothing."""
    if node.bare:
        return f"fleet {node.fleet} has `shim: false`, so it runs no jobs and has no shim to keep a drain."
    if node.is_off:
        return "it has switched itself off. The next `pulumi up` reads its runs, and releases or reuses it."
    if node.stopped:
        return (
            "it was stopped at the last `pulumi up`, and a drain is kept on the host. It gets no jobs while "
            "it is stopped. Start it, run `pulumi up`, and try again."
        )
    return ""


def after_drain(label: str, node: Node, answer: DrainAnswer, owners: Collection[str]) -> Iterator[str]:
    """Yields the lines for a node that is now drained. `owners` are those of this stack's jobs."""
    report, drain = answer.report, answer.report.drain
    if answer.had_drain and drain:
        yield f"{label} has been drained since {format_time(drain.at)}, by {drain.by}."
    else:
        yield f"Drained {label}. No new job starts there."
    if answer.notice_error:
        yield f"Stacks that log in there as other users will not know of it: {answer.notice_error}."
    yield from _contents(report, owners)
    active = [task for task in report.tasks if task.active]
    if endless := [task for task in active if "restart" in task.labels]:
        yield (
            f"These never end by themselves: {_names(endless, owners)}. `gpufleet run JOB` moves one if "
            "another node has room, and `gpufleet stop JOB` ends it."
        )
    if any(task.state == "queued" for task in report.tasks):
        yield "Each stack's next `pulumi up`, or its watcher, deals its queued jobs to other nodes."
    if node.machine:
        uses = [*["a running job"] * bool(active), *other_uses(report)]
        when = f"once it is empty, and it still has {format_names(uses)}" if uses else "now that it is empty"
        yield (
            f"A `pulumi up`, or the watcher, archives its runs and releases it {when}. "
            f"Until then it costs {dollars(node.price)}."
        )
    yield f"To let it take jobs again: gpufleet drain {label} --undo"


def after_undo(label: str, answer: DrainAnswer, owners: Collection[str]) -> Iterator[str]:
    """Yields the lines for a node whose shim now has no drain of its own."""
    if answer.report.drain:
        yield (
            f"Undid this login's drain of {label}."
            if answer.had_drain
            else f"This login has not drained {label}."
        )
    elif not answer.had_drain:
        yield f"{label} is not drained."
    else:
        yield f"{label} takes jobs again."
        yield from _contents(answer.report, owners)
        yield "The next `pulumi up`, or the watcher, gives it jobs that wait elsewhere."


def why_still_drained(label: str, drain: Drain, notice_days: int) -> str:
    """Returns the ways in which another user's drain can end."""
    return (
        f"{label} is still drained by {drain.by}, another user of its machine, who can undo that. If they "
        f"have left, root can delete {drain.notice}, and .shim.drain.json in their shim's folder "
        f"(~/.gpufleet). It also lapses once their shim has been down for {notice_days} days."
    )


def _contents(report: HostReport, owners: Collection[str]) -> Iterator[str]:
    running = _names((task for task in report.tasks if task.active), owners)
    queued = _names((task for task in report.tasks if task.state == "queued"), owners)
    yield f"Running: {running or 'nothing'}"
    if report.foreign_gpus:
        yield f"Other users' jobs hold {count_of(len(report.foreign_gpus), 'GPU')}."
    yield f"Queued: {queued or 'nothing'}"


def _names(tasks: Iterable[TaskReport], owners: Collection[str]) -> str:
    """Returns the tasks' jobs, with a matrix's members counted."""
    counts = Counter(
        (base_name(task.job), "" if task.owner in owners else f" ({whose(*sender_of(task.labels))})")
        for task in tasks
    )
    return format_names(
        (f"{count_of(count, 'member')} of {job}" if count > 1 else job) + of_whom
        for (job, of_whom), count in counts.items()
    )
