"""Makes the queue that a host is sent, from the runs that were dealt to it."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import JobPlan
from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node
from gpufleet.model.queues import Queue, QueueEntry, ShareRequest, TaskArray
from gpufleet.model.runs import Run
from gpufleet.model.tasks import Program, Task
from gpufleet.planning.jobs.predecessors import members_in_order, not_done
from gpufleet.planning.jobs.progress import starting_runs
from gpufleet.planning.jobs.snapshot import hosts_of
from gpufleet.planning.jobs.tasks import own_variables, task_of
from gpufleet.scheduler.requests import share_request
from gpufleet.scheduler.topology import host_layout
from gpufleet.shim.rules import gpu_count_variables


def queues_of(
    plan: JobPlan,
    served: Mapping[str, Node],
    jobs: Sequence[Job],
    programs: Mapping[str, Program],
    fleet_envs: Mapping[str, Mapping[str, str]],
    owner: str,
) -> dict[str, Queue]:
    """Returns the queue of each of the served nodes that has one, by uid. `programs` are by base name."""
    by_name, members = {job.name: job for job in jobs}, members_in_order(jobs)
    nodes = {uid: node for uid, node in served.items() if node.reachable is not False}
    queued = {job: run for job, run in plan.queued.items() if plan.withdrawn.get(job) != run}
    runs = (
        {job: run for job, run in plan.runs.items() if job not in plan.restarts}
        | starting_runs(plan)
        | queued
    )

    @cache
    def predecessors(after: tuple[str, ...], uid: str) -> tuple[tuple[str, ...], str]:
        """Returns an array's `after` and `after_digest`. A job with no run stands in by its name."""
        ids = tuple(run.task_id(0) if run else job for job, run in not_done(after, members, runs).items())
        # The host learns by itself only of its own tasks that they are done.
        found = (runs.get(job.name) for name in after for job in members[name])
        every = [
            run and (run.task_id(0), run.ranks[0].place == uid or run.outcome == "done") for run in found
        ]
        return ids, hashlib.sha256(repr(every).encode()).hexdigest()[:16] if after else ""

    def array_of(alike: Sequence[str], node: Node, request: ShareRequest) -> TaskArray:
        job, run = by_name[alike[0]], queued[alike[0]]
        program, fleet_env = programs[base_name(job.name)], fleet_envs[node.fleet]
        overridden = {*program.env, *fleet_env}
        entries = tuple(
            QueueEntry(
                queued[name].task_id(0),
                name,
                own_variables(by_name[name], queued[name], 0, owner, overridden),
            )
            for name in alike
        )
        task = task_of(job, program, run, 0, owner, fleet_env)
        shared = {name: value for name, value in task.program.env.items() if name not in entries[0].env}
        return TaskArray(
            replace(task.program, env=shared),
            request,
            entries,
            task.labels,
            task.hostfile,
            task.files,
            job.priority,
            *predecessors(job.after, node.uid),
        )

    arrays: dict[str, dict[object, list[str]]] = defaultdict(lambda: defaultdict(list))
    for job, run in sorted(queued.items(), key=lambda item: (-by_name[item[0]].priority, item[1].serial)):
        if run.ranks[0].place in nodes:
            arrays[run.ranks[0].place][_likeness(job, run)].append(job)

    def queue_of(node: Node) -> Queue:
        """Leaves out a job that the host can no longer run. The Schedule that serves it deals it again."""
        (host,) = hosts_of([node], {}, (), {})
        asked = [(alike, share_request(by_name[alike[0]], host)) for alike in arrays[node.uid].values()]
        fitting = (array_of(alike, node, ask) for alike, ask in asked if isinstance(ask, ShareRequest))
        return Queue(host_layout(host), tuple(fitting))

    return {uid: queue_of(nodes[uid]) for uid in arrays}


def _likeness(job: str, run: Run) -> object:
    return base_name(job), run.serial, run.files, run.ranks[0].volumes


def changed_entries(old: Queue, new: Queue) -> list[str]:
    """Returns the ids that `new` adds, or defines otherwise. That a queue has got further is no change."""
    if not any(block.gpu_memory_mib for block in old.layout.blocks):
        old, new = _in_blocks_only(old), _in_blocks_only(new)
    before, after = _terms_by_id(old), _terms_by_id(new)
    return [task_id for task_id, definition in after.items() if before.get(task_id) != definition]


def _in_blocks_only(queue: Queue) -> Queue:
    """Returns the queue without the GPUs' sizes and counts, which earlier queues lack and run without."""
    blocks = tuple(replace(block, gpu_memory_mib=0) for block in queue.layout.blocks)
    arrays = tuple(replace(array, request=replace(array.request, least_gpus=0)) for array in queue.arrays)
    return Queue(replace(queue.layout, blocks=blocks), arrays)


def entries_with_new_programs(old: Queue, new: Queue) -> set[str]:
    """Returns the ids that `new` adds or has run something else. Only those matter once they have started."""
    before, after = _programs_by_id(old), _programs_by_id(new)
    return {task_id for task_id, program in after.items() if before.get(task_id) != program}


def _programs_by_id(queue: Queue) -> dict[str, tuple[QueueEntry, Program]]:
    programs = ((array, _without_gpu_counts(array.program)) for array in queue.arrays)
    return {entry.id: (entry, program) for array, program in programs for entry in array.entries}


def _without_gpu_counts(program: Program) -> Program:
    """Returns the program without the variables that a shim sets from its share. Earlier queues have them."""
    counts = gpu_count_variables(0, 0)
    return replace(program, env={name: value for name, value in program.env.items() if name not in counts})


def started_as_they_are(queue: Queue, tasks: Iterable[Task]) -> set[str]:
    """Returns the ids of the tasks that started from this queue, and that are still to run what it says."""
    entries = _programs_by_id(queue)

    def is_same(task: Task) -> bool:
        entry, program = entries[task.id]
        chosen = {"MASTER_PORT": task.program.env["MASTER_PORT"]}
        return _without_gpu_counts(task.program) == replace(program, env=chosen | program.env | entry.env)

    return {task.id for task in tasks if task.id in entries and is_same(task)}


def _terms_by_id(queue: Queue) -> dict[str, object]:
    programs = _programs_by_id(queue)
    return {
        entry.id: (programs[entry.id], array.request, array.priority, array.after_digest, queue.layout)
        for array in queue.arrays
        for entry in array.entries
    }
