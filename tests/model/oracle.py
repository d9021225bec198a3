"""What must hold at each start, stop and purchase, judged from the books of the hosts and the cloud.

A job is finished when its last run that really started has its present fingerprint, and ended by itself or by
`max_duration`. A finished job may start again only if:

- no deploy that ran to its end could have read the end, and then its node was preempted, or had to go while
  it couldn't be read, and the archive lacks the run; or the user's `destroy` or removal of a silent host
  erased it. A node that is off can be read, since a deploy can start it;
- the user removed the job, and deployed that;
- it has several nodes, and either it has `retry` or a rank was lost or never started.

A queue may start what was declared when it was sent, until a deploy that runs to its end reaches its host.
"""

from collections import Counter
from dataclasses import dataclass

from tests.model.declared import GPUS
from tests.model.logs import LogRules
from tests.model.power import PowerRules
from tests.model.runs import Runs


@dataclass(frozen=True)
class Violation:
    rule: str
    detail: str

    def __str__(self):
        return f"{self.rule}: {self.detail}"


class Oracle:
    """It notes violations and raises none, since gpufleet would take an exception for the host's own."""

    def __init__(self, stack, own_hosts, name_of):
        self.runs, self.violations = Runs(), []
        self._hosts, self._cloud = stack.hosts, stack.cloud
        self._own_hosts, self._name_of = own_hosts, name_of
        self._bucket = stack.bucket
        self.power = PowerRules(stack, self.machines, name_of, self.report)
        self.logs = LogRules(stack, name_of, self.report)
        self._declared = None  # what the operation under way deploys
        self._destroying = False
        self.started_by_hand = set()  # the machines that were stopped in the console, and started again
        self._hosts.on_start, self._hosts.on_end = self._on_start, self._on_end
        self._hosts.on_queue = self._on_queue
        self._queued_as = {}  # each queue entry's job as it was declared then, by id
        self._written_off = set()  # the ids of the entries that the user's edits left no way to take back
        self._cloud.on_purchase, self._cloud.on_terminate = self._on_purchase, self._on_terminate

    def report(self, rule, detail):
        self.violations.append(Violation(rule, detail))

    def machines(self):
        """Returns the shims of the machines that have not ended."""
        return [self._cloud.shims[machine.ref.id] for machine in self._cloud.live()]

    def listed(self, declared):
        return [self._own_hosts[number] for number in sorted(declared.hosts)]

    def queued(self):
        """Returns the shim, the array and the entry of all that waits on a host which still exists."""
        shims = [*self.machines(), *self._own_hosts]
        return [(shim, array, entry) for shim in shims for _, array, entry in shim.queued()]

    def begin(self, declared, destroying=False):
        """Notes how things stand before an operation."""
        self._declared, self._destroying = declared, destroying
        self._before, self._bought = self.machines(), []
        self._leaving = self._machines_that_may_go()
        self._unreadable, self._refusals = set(), len(self._hosts.refusals)
        self._ended_before = {run for run in self.runs if run.ended_by_itself}
        self._on_hosts = {task for run in self.runs for task in run.tasks if task.exists}
        self.note_silence()
        self._waiting = self._jobs_that_may_start()
        self.power.begin()
        for shim in self._hosts.shims.values() if self._bucket.is_read_only else ():
            if destroying or (self._lab_is_gone() and shim in self._own_hosts):
                self.logs.note_loss(shim)

    def note_silence(self):
        """Notes the hosts that the operation under way can't count on."""
        stopped = self.power.stopped_by_hand | (self.power.off() if self._destroying else set())
        self._unreadable |= {shim for shim in self._hosts.shims.values() if shim.silent or shim in stopped}
        lab_is_gone = self._lab_is_gone()
        for run in self.runs:
            for shim in run.hosts:
                unwanted = self._destroying or self._is_unlisted(shim)
                if (unwanted and shim in self._unreadable) or (lab_is_gone and self._is_unlisted(shim)):
                    run.given_up = True
        for shim, _, entry in self.queued():
            unwanted = self._destroying or self._is_unlisted(shim) or shim in self._leaving
            if (unwanted and shim in self._unreadable) or (lab_is_gone and self._is_unlisted(shim)):
                self._written_off.add(entry.id)

    def _lab_is_gone(self):
        """Returns whether the program has no ShimDeploy, and so no way left to read the lab's hosts."""
        return not self._declared.hosts and not self._declared.buys_for_jobs

    def end(self, ran_to_its_end, a_host_fell_silent=False, a_host_closed=False):
        """Notes what the operation could have learnt, and what the user had it forget."""
        unread = self._unreadable | self.power.off()
        if ran_to_its_end and not a_host_fell_silent:
            members = filter(self._meets_spec, self.machines())
            self.power.promise(self._declared, members, set(self.machines()) - unread)
        for refusal in () if a_host_closed else self._hosts.refusals[self._refusals :]:
            self.report("a task is sent where it can't run", refusal)
        for shim, array, entry in self.queued():
            job = self._declared.jobs.get(entry.job)
            if job is None or self._destroying:
                self._written_off.add(entry.id)
            is_stale = job is None or job.command != array.program.commands[0]
            if is_stale and ran_to_its_end and shim not in unread and not self._is_unlisted(shim):
                self.report("what nobody declared stays queued", f"job {entry.job} on {self._name_of(shim)}")
        for run in self.runs:
            removed = run.job not in self._declared.jobs
            if run.ended_by_itself and (removed or (self._destroying and not run.end_known)):
                run.may_rerun = True
            if run.active_tasks and (removed or self._destroying):
                run.given_up = True
            elif ran_to_its_end:
                read = [
                    task
                    for task in run.tasks
                    if task in self._on_hosts and task.shim not in unread and not self._is_lost(task)
                ]
                run.start_known |= bool(read)
                run.end_known |= run in self._ended_before and read == run.tasks
                run.given_up &= not (run.is_whole and read == run.tasks)

    def check_no_job_waits_in_vain(self):
        """Checks that no job waits on a drained host, or for unusable GPUs, if a sound host fits it."""
        declared = self._declared
        sound = [s for s in self.listed(declared) if s.answers() and not (s.drain or s.unusable_gpus())]
        for shim, _, entry in self.queued() if sound else ():
            job = declared.jobs.get(entry.job)
            if (
                not job
                or job.after
                or not job.may_use("lab")
                or not shim.answers()
                or self._is_unlisted(shim)
            ):
                continue
            is_kept_out = any(
                other.nodes > 1 and other.priority > job.priority for other in declared.jobs.values()
            )
            if (shim.drain or GPUS - len(shim.unusable_gpus()) < job.gpus) and not is_kept_out:
                self.report("a job waits in vain", f"job {entry.job} on {self._name_of(shim)}")

    def note_preemption(self, shim):
        shim.catch_up()
        self.logs.note_loss(shim)
        for run in self.runs:
            if shim in run.hosts and run.ended_by_itself and not (run.end_known or self._is_archived(run)):
                run.may_rerun = True

    def must_stay_finished(self, run, job):
        if not run.ended_by_itself or run.command != job.command or run.may_rerun:
            return False
        if run.outcome == "failed" and run.size > 1 and job.retry:
            return False
        is_erased = any(map(self._goes_unread, run.hosts)) and not self._is_archived(run)
        return run.end_known or not (run.given_up or is_erased)

    def _is_archived(self, run):
        return all(map(self._bucket.has, run.tasks))

    def _on_queue(self, shim, owner):
        for _, array, entry in shim.queued():
            job = self._queued_as[entry.id] = self._declared.jobs.get(entry.job)
            if job is None or job.command != array.program.commands[0]:
                self.report("what nobody declared is queued", f"job {entry.job} on {self._name_of(shim)}")
            self._check_not_queued(entry.job, entry.id, f"is queued on {self._name_of(shim)}")

    def _check_not_queued(self, job, task_id, happens):
        for shim, _, entry in self.queued():
            if entry.job == job and entry.id != task_id and entry.id not in self._written_off:
                self.report(
                    "a job is not taken back", f"job {job} {happens}, and waits on {self._name_of(shim)}"
                )

    def _check_predecessor(self, run, job):
        # A deploy may have seen it done, and its end have been lost since.
        if job.after and not any(each.outcome == "done" for each in self.runs.by_job[job.after]):
            self.report("a job starts before its predecessor is done", f"{run}, after {job.after}")
        elif job.after and not run.tasks[0].was_queued:
            wanted = self._declared.jobs[job.after].command
            if not any(r.outcome == "done" and r.command == wanted for r in self.runs.by_job[job.after]):
                self.report("a job starts after an outdated predecessor", f"{run}, after {job.after}")

    def _on_start(self, task):
        self._on_hosts.add(task)
        self.logs.note_start(task)
        if run := self.runs.joined_by(task):
            run.tasks.append(task)
        else:
            run = self.runs.new(task)
            self._check_new_run(run)
            self.runs.by_job[run.job].append(run)
        self._check_share(task)

    def _check_share(self, task):
        shim, job = task.shim, self._queued_as.get(task.id) or self._declared.jobs.get(task.job)
        where, gpus = f"job {task.job} on {self._name_of(shim)}", task.share.gpus
        if shim.drain or shim.unusable_gpus().intersection(gpus):
            self.report("a job starts on what is closed to it", where)
        if sum(other.share.memory_mib for other in shim.active_tasks()) > shim.shape.memory_mib:
            self.report("a host's memory is given out twice", where)
        is_exact = job and job.nodes == 1 and self._declared.blocks == "flexible" and not task.was_queued
        if job and (len(gpus) < job.gpus or (is_exact and len(gpus) > job.gpus)):
            self.report("a job gets other GPUs than it asks for", f"{where} has {len(gpus)}")
        for other in task.shim.active_tasks():
            if other is not task and set(other.share.cpus) & set(task.share.cpus):
                self.report("a CPU has two owners", f"jobs {task.job} and {other.job}")
            if other is not task and set(other.share.gpus) & set(task.share.gpus):
                self.report("a GPU has two owners", f"jobs {task.job} and {other.job}")
            if other is not task and other.variable("MASTER_PORT") == task.variable("MASTER_PORT"):
                self.report("a MASTER_PORT has two owners", f"jobs {task.job} and {other.job}")

    def _check_new_run(self, run):
        job, last = self._declared.jobs.get(run.job), self.runs.last(run.job)
        first, starts = run.tasks[0], f"{run} starts on {self._name_of(run.hosts[0])}"
        if first.was_queued:
            job, run.given_up = self._queued_as[first.id], first.id in self._written_off
        if run.given_up:
            return
        if job is None or job.command != run.command:
            self.report("what nobody declared starts", starts)
            return
        if last and self.must_stay_finished(last, job):
            self.report("a finished job starts again", f"{starts}, and was {last.outcome}")
        self._check_predecessor(run, job)
        if not first.was_queued:
            self._check_not_queued(run.job, first.id, "starts")
        for earlier in self.runs.by_job[run.job]:
            for task in earlier.active_tasks:
                # What waits on a stopped machine for its `retry` doesn't run, but is still the job's run.
                outdated = not task.shim.powered and self._cause_to_stop(task)
                if not (outdated or self._is_written_off(task)):
                    self.report("a job runs twice", f"{starts}, and is on {self._name_of(task.shim)}")

    def _on_end(self, task):
        if task.stopped_by == "deploy":
            self._check_stop(task)
        self.runs.note_end(task)

    def _on_terminate(self, shim):
        for task in shim.active_tasks():
            self._check_stop(task)
        if self._goes_unread(shim):
            self.note_preemption(shim)
        elif shim in self._unreadable or (self._destroying and not shim.powered):
            self.logs.note_loss(shim)
        elif shim.has_login and not (self._destroying or shim in self._leaving):
            self.report("a node is released under a login", self._name_of(shim))
        if not self._destroying:
            self.power.check_termination(shim)

    def _check_stop(self, task):
        if not self._cause_to_stop(task):
            run = self.runs.of(task)
            self.report("a job is stopped without cause", f"{run} on {self._name_of(task.shim)}")

    def _cause_to_stop(self, task):
        run, declared = self.runs.of(task), self._declared
        job, env = declared.jobs.get(run.job), str(declared.env) if declared.env else None
        return (
            self._destroying
            or job is None
            or job.command != run.command
            or (task.shim in self._own_hosts and task.variable("SETTING") != env)
            or any(shim in self._leaving or self._is_unlisted(shim) for shim in run.hosts)
            or run.outcome is not None
            or len(run.tasks) < run.size
            or run.given_up
            or run is not self.runs.last(run.job)
        )

    def _on_purchase(self, machine):
        declared, live = self._declared, self.machines()
        self._bought.append(self._cloud.shims[machine.ref.id])
        self.power.check_purchase(self._name_of(self._bought[-1]))
        # A silent machine with no job may be replaced in time.
        kept = [s for s in self._before if self._meets_spec(s) and (s.active_tasks() or not s.silent)]
        kept = [shim for shim in kept if not (self.power.is_off(shim) or shim.drain)]
        needed = max(0, declared.target - len(kept))
        if declared.buys_for_jobs:
            jobs = [declared.jobs[name] for name in self._waiting | self._jobs_that_may_start()]
            needed += sum(job.nodes for job in jobs if job.may_use("pool"))
        if sum(shim in live for shim in self._bought) > needed:
            detail = f"{self._name_of(self._bought[-1])}, where the fleet and its jobs need {needed} more"
            self.report("a machine is bought for nothing", detail)

    def _jobs_that_may_start(self):
        def may_start(name, job):
            last = self.runs.last(name)
            if last is None:
                return True
            if self.must_stay_finished(last, job):
                return False
            return all(
                self._cause_to_stop(task)
                and not (task.shim.silent and task.shim.powered and not self._is_written_off(task))
                for task in last.active_tasks
            )

        return {name for name, job in self._declared.jobs.items() if may_start(name, job)}

    def _machines_that_may_go(self):
        """Returns those that the edits let go, whatever runs on them."""
        fitting = [shim for shim in self._before if self._meets_spec(shim)]
        going = set(self._before) - set(fitting)
        names = Counter(self._cloud.machine_of(shim).name for shim in fitting)
        going |= {shim for shim in fitting if names[self._cloud.machine_of(shim).name] > 1}
        counted, most = [s for s in fitting if s not in self.power.stopped_by_hand], self._declared.size[1]
        held = [
            shim for shim in counted if shim.silent or any(map(self._holds_its_node, shim.active_tasks()))
        ]
        if len(counted) > most:
            going |= {shim for shim in counted if len(held) > most or shim.silent or shim not in held}
        return going

    def _holds_its_node(self, task):
        # A Fleet is not told that a Scheduler's job was removed.
        return task.job in self._declared.jobs or not self._declared.buys_for_jobs

    def _meets_spec(self, shim):
        return shim.shape.gpus[0].name == self._declared.gpu

    def _is_unlisted(self, shim):
        return shim in self._own_hosts and shim not in self.listed(self._declared)

    def _goes_unread(self, shim):
        return shim in self._leaving and shim in self._unreadable

    def _is_lost(self, task):
        """Returns whether a task is on a host that the stack has forgotten."""
        return self.runs.of(task).given_up and self._is_unlisted(task.shim)

    def _is_written_off(self, task):
        """Returns whether the user's edits leave no way to stop a task before its job starts elsewhere."""
        out_of_reach = self.runs.of(task).given_up and task.shim in self._unreadable
        return out_of_reach or self._is_lost(task) or self._goes_unread(task.shim)
