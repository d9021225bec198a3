"""The steps of a story: what a user, a cloud and the hosts can do to one stack.

A step picks its job or host by a number, among those that it can act on. With none it does nothing.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from gpufleet.clouds.errors import AccessDenied
from gpufleet.hosts.errors import Unreachable
from gpufleet.model.gpu_use import OutsideProcess
from gpufleet.model.tasks import HealthCheck
from tests.model.convergence import check_converged
from tests.model.declared import GPUS, IDLE_DURATION, OWN_HOSTS
from tests.model.oracle import Oracle
from tests.rigs.paper_stack import PaperStack

_READING = {
    *(
        "observe",
        "hold",
        "missing_to_start",
        "missing_uploads",
        "identity",
        "regions",
        "availability",
        "reservations",
        "spot_prices",
        "limits",
        "host_keys",
        "machines",
        "impaired",
        "finish_boot",
    ),
    *("groups", "aux_resources", "disks", "find_disk"),
}


class World:
    """`story` has what has happened, in words. `seed` orders independent deletes."""

    def __init__(self, folder, declared, seed=0):
        self.stack = PaperStack(folder, declared.mode, random=Random(seed))
        self.hosts, self.cloud = self.stack.hosts, self.stack.cloud
        self.own_hosts = [self.stack.add_own_host(GPUS) for _ in range(OWN_HOSTS)]
        self.oracle = Oracle(self.stack, self.own_hosts, self.name_of)
        self.declared, self._earlier = declared, []
        self.story = [f"With a {declared.mode}:", *(f"  {k}: {v}" for k, v in declared.facts().items())]
        self._cloud_is_down = False
        self._changes = []  # the last operation's calls that change something
        self._prepared = set()  # the hosts that it configured or vacated
        self._text = ""  # and all that it said
        self._forgotten, self._given_up = set(), set()  # holders on own hosts
        self._unrecorded = set()  # the hosts that only a killed deploy has configured or vacated

    def take(self, step, *arguments):
        """Takes the step of that name, and checks the invariants."""
        getattr(self, step)(*arguments)
        self.hosts.catch_up()
        self.oracle.power.check_bills()
        self.oracle.logs.check()
        assert not self.oracle.violations, "\n".join(
            [*map(str, self.oracle.violations), "", *self.story, "", "The last operation said:", self._text]
        )

    def name_of(self, shim):
        if shim in self.own_hosts:
            return f"own-{self.own_hosts.index(shim)}"
        machine = self.cloud.machine_of(shim)
        return f"{machine.name} ({machine.ref.id})"

    # The user's edits

    def edit(self, key, value):
        self._declare(replace(self.declared, **{key: value}))

    def switch_gpu(self):
        self.edit("gpu", "H100" if self.declared.gpu == "L4" else "L4")

    def add_or_remove_host(self, number):
        self.edit("hosts", self.declared.hosts ^ {number % OWN_HOSTS})

    def change_env(self):
        if self.declared.hosts:
            self.edit("env", self.declared.env + 1)

    def add_job(self, job):
        if name := next((name for name in "abcdef" if name not in self.declared.jobs), None):
            self.edit("jobs", {**self.declared.jobs, name: job})

    def edit_job(self, number, gpus):
        """Changes a job's commands, or its GPUs if a number of them is given."""
        if name := _pick(sorted(self.declared.jobs), number):
            job = self.declared.jobs[name]
            job = replace(job, gpus=gpus) if gpus else replace(job, version=job.version + 1)
            self.edit("jobs", {**self.declared.jobs, name: job})

    def edit_after(self, number, predecessor):
        if name := _pick(sorted(self.declared.jobs), number):
            self.edit(
                "jobs", {**self.declared.jobs, name: replace(self.declared.jobs[name], after=predecessor)}
            )

    def remove_job(self, number):
        name = _pick(sorted(self.declared.jobs), number)
        self.edit("jobs", {other: job for other, job in self.declared.jobs.items() if other != name})

    def revert(self):
        """Undoes the last edit that has not been undone."""
        if self._earlier:
            self._write("Revert", self._earlier.pop())

    def _declare(self, declared):
        if declared.is_valid() and declared != self.declared:
            self._earlier.append(self.declared)
            self._write("Edit", declared)

    def _write(self, verb, declared):
        old, new = self.declared.facts(), declared.facts()
        changed = [f"{key} is {new.get(key, 'removed')}" for key in old | new if old.get(key) != new.get(key)]
        self.story.append(f"{verb}: {'; '.join(changed)}")
        self.declared = declared

    # What happens by itself, or by other hands

    def end_job(self, number, status):
        """Ends all ranks of a run with status 0, or its last with another."""
        self.hosts.catch_up()
        whole = [run for run in self.oracle.runs if run.is_whole]
        if run := _pick([r for r in whole if all(task.state == "running" for task in r.tasks)], number):
            self.story.append(f"{run} exits with {status}")
            started = len(self.hosts.history)
            for task in run.tasks[-1:] if status else list(run.tasks):
                task.exit(status)
            self.story[-1] += "".join(f", and {task.job} starts" for task in self.hosts.history[started:])

    def empty_a_host(self, number):
        """Ends what runs on a host, and all that its queue then starts."""
        self.hosts.catch_up()
        shim = self._pick_host([shim for shim in self._nodes() if shim.active_tasks()], number, "runs dry")
        while shim and self._end_lone_jobs_on(shim):
            pass

    def move_the_queues(self):
        """Ends the jobs that each queue waits behind."""
        for shim in self._nodes():
            if shim.queued() and self._end_lone_jobs_on(shim):
                self.story.append(f"the jobs on {self.name_of(shim)} exit with 0")

    def _end_lone_jobs_on(self, shim):
        tasks = [t for t in shim.active_tasks() if t.state == "running" and self.oracle.runs.of(t).size == 1]
        for task in tasks:
            task.exit()
        return bool(tasks)

    def pass_a_night(self):
        """Ends every run, and lets every idle node become overdue."""
        for _ in self.declared.jobs:
            self.end_job(0, 0)
        self.pass_time(8 * 60)

    def pass_time(self, minutes):
        self.story.append(f"{minutes} minutes pass")
        on = [shim for shim in self.oracle.machines() if shim.powered]
        self.stack.pass_time(60 * minutes)
        self.story[-1] += "".join(f", and {self.name_of(s)} goes off" for s in on if not s.powered)

    def sell_out_or_restock(self):
        self.cloud.sold_out ^= {"L4", "H100"}
        self.story.append("The cloud sells out" if self.cloud.sold_out else "The cloud has machines again")

    def sell_out_starts(self):
        """Leaves no capacity to start a machine, or brings it back."""
        self.cloud.starts_sold_out ^= True
        self.story.append(
            "Starts are sold out" if self.cloud.starts_sold_out else "Starts have capacity again"
        )

    def deny_or_allow_starts(self):
        self.cloud.starts_denied ^= True
        self.story.append(f"The policy {'denies' if self.cloud.starts_denied else 'allows'} starts")

    def break_or_mend_the_archive(self):
        self.stack.bucket.is_read_only ^= True
        self.story.append(f"The archive is {'read-only' if self.stack.bucket.is_read_only else 'writable'}")

    def log_in_or_out(self, number):
        if shim := _pick([shim for shim in self.oracle.machines() if shim.answers()], number):
            shim.has_login ^= True
            self.story.append(f"Somebody logs {'in to' if shim.has_login else 'out of'} {self.name_of(shim)}")

    def fail_or_mend_a_gpu(self, number, gpu):
        """Acts on own hosts only, since what becomes of an unhealthy machine has stories of its own."""
        if shim := _pick(self.oracle.listed(self.declared), number):
            failure = HealthCheck("failure", f"GPU {gpu} has ECC errors", failed_gpus=(gpu,))
            shim.health = HealthCheck() if shim.health.failed_gpus else failure
            self.story.append(f"The failed GPUs of {self.name_of(shim)} are {list(shim.health.failed_gpus)}")

    def start_or_end_an_outside_process(self, number, gpu):
        if shim := _pick([shim for shim in self._nodes() if shim.powered], number):
            shim.outside_processes = () if shim.outside_processes else (OutsideProcess(gpu, 99, 9000, "bob"),)
            happens = "starts on GPU {gpu} of" if shim.outside_processes else "ends on"
            self.story.append(f"An outside process {happens.format(gpu=gpu)} {self.name_of(shim)}")

    def drain_or_undo(self, number):
        if shim := _pick([shim for shim in self._nodes() if shim.answers() and shim.holders], number):
            self.story.append(f"{self.name_of(shim)} is {'opened again' if shim.drain else 'drained'}")
            shim.set_drain(None if shim.drain else "bob")

    def preempt(self, number):
        if shim := self._pick_host(self.oracle.machines(), number, "is preempted"):
            self.oracle.note_preemption(shim)
            self.cloud.preempt(shim)

    def stop_machine(self, number):
        running = [shim for shim in self.oracle.machines() if shim.powered and shim.has_booted()]
        if shim := self._pick_host(running, number, "is stopped in the console"):
            self.cloud.stop_machine(shim)
            self.oracle.power.stopped_by_hand.add(shim)

    def reboot(self, number):
        if shim := self._pick_host([shim for shim in self._nodes() if shim.powered], number, "reboots"):
            shim.reboot()

    def silence(self, number):
        if shim := self._pick_host(
            [shim for shim in self._nodes() if not shim.silent], number, "goes silent"
        ):
            shim.silent = True

    def restore(self, number):
        if shim := self._pick_host(self._out_of_reach(), number, "is back"):
            shim.silent = False
            if shim in self.oracle.power.stopped_by_hand:
                self.oracle.power.stopped_by_hand.remove(shim)
                self.cloud.start_machine(shim)
                self.oracle.started_by_hand.add(shim)

    def _nodes(self):
        return [*self.oracle.machines(), *self.oracle.listed(self.declared)]

    def _out_of_reach(self):
        stopped = self.oracle.power.stopped_by_hand
        return [shim for shim in [*self.oracle.machines(), *self.own_hosts] if shim.silent or shim in stopped]

    def _has_fault(self):
        cloud = self.cloud
        cannot_start = (cloud.starts_sold_out or cloud.starts_denied) and self.oracle.power.off()
        is_found_too_late = self._unrecorded & self.oracle.power.off()  # so the next deploy starts it
        is_broken = cloud.sold_out or self.stack.bucket.is_read_only
        return is_broken or cannot_start or is_found_too_late or self._out_of_reach()

    def _pick_host(self, shims, number, happens):
        if shim := _pick(shims, number):
            self.story.append(f"{self.name_of(shim)} {happens}")
        return shim

    # The user's commands

    def up(self, *meanwhile):
        """Deploys. Each of `meanwhile` is a moment, its number, and then "kill", "deny" or a step."""
        self._deploy("up", (), meanwhile)

    def up_while_sold_out(self):
        before, self.cloud.sold_out = self.cloud.sold_out, {"L4", "H100"}
        self._deploy("up, with the cloud sold out", (), ())
        self.cloud.sold_out = before

    def up_in_an_outage(self):
        self._cloud_is_down = True
        self._deploy("up, with the cloud refusing every call", (), ())
        self._cloud_is_down = False

    def up_with_replace(self, number):
        if kind := _pick(sorted(set(self.stack.kinds) - {"Claim"}), number):
            self._deploy(f"up --replace on each {kind}", ("--replace", f"**:{kind}::**"), ())

    def preview(self):
        with self._operation("preview", ()):
            outcome = self._run(self.stack.preview)
        if self._changes:
            self.oracle.report("a preview changes something", ", ".join(self._changes))
        if outcome.status and any(shim.answers() for shim in self._nodes()):
            self.oracle.report("a preview fails for a fault that is not the user's", "see below")

    def destroy_in_vain(self):
        # After a destroy that deleted a disk, `up` refuses until the destroy has been completed.
        if self.oracle.machines() and not self.cloud.volumes:
            self.cloud.always["terminate"] = AccessDenied("terminating is denied")
            self._destroy("destroy, with the terminate denied")
            del self.cloud.always["terminate"]

    def converge(self):
        """Ends all faults. Two deploys must then reach the declared state, and a third change nothing."""
        self.story.append("The faults stop")
        self.cloud.sold_out.clear()
        self.cloud.starts_sold_out = self.cloud.starts_denied = self.stack.bucket.is_read_only = False
        for shim in self.oracle.machines():
            shim.has_login = False
        for shim in [*self.oracle.machines(), *self.own_hosts]:
            shim.health, shim.outside_processes, shim.drain = HealthCheck(), (), None
        while self._out_of_reach():
            self.restore(0)
        while not self.oracle.violations:
            expired = self._expired()
            for _ in range(3):
                outcome = self._deploy("up", (), ())
                if self.oracle.violations:
                    return
            # A duration that ran out meanwhile gives the next deploy work, so the three begin again.
            if self._expired() <= expired:
                check_converged(self.oracle, self.declared, self.stack, self.name_of)
                if outcome.steps or self._changes:
                    self.oracle.report(
                        "the third deploy changes something", f"{outcome.steps} {self._changes}"
                    )
                return

    def destroy(self):
        self._destroy("destroy")
        left = [
            *(machine.ref.id for machine in self.cloud.live()),
            *self.cloud.volumes,
            *self.cloud.placement,
            *(f"the shim on {self.name_of(shim)}" for shim in self._nodes() if shim.holders - self._given_up),
            *(record.name for record in self.stack.records),
        ]
        if left:
            self.oracle.report("a destroy leaves something", ", ".join(left))

    def _expired(self):
        """Returns the machines that are past `idle_duration`, and the tasks that reached `max_duration`."""
        self.hosts.catch_up()
        idle = {shim for shim in self.oracle.machines() if shim.idle_seconds() >= IDLE_DURATION}
        return idle | {task for task in self.hosts.history if task.stopped_by == "max_duration"}

    def _deploy(self, words, flags, meanwhile):
        with self._operation(words, meanwhile) as disturbances:
            self.oracle.begin(self.declared)
            outcome = self._run(self.stack.up, *flags)
            self.oracle.end(
                not disturbances & {"kill", "deny"},
                a_host_fell_silent="silence" in disturbances,
                a_host_closed=bool(disturbances & {"drain_or_undo", "start_or_end_an_outside_process"}),
            )
        if not (disturbances or outcome.status):
            self.oracle.check_no_job_waits_in_vain()
        self._note_given_up()
        if outcome.status and not (
            disturbances - {"end_job", "move_the_queues", "pass_time"} or self._has_fault()
        ):
            self.oracle.report("a deploy fails with no fault", "see below")
        if "kill" in disturbances:
            self._unrecorded |= self._prepared
        elif "deny" not in disturbances:
            self._unrecorded.clear()
        return outcome

    def _note_given_up(self):
        """Notes what a removed ShimDeploy left on silent hosts. To a new one, that is another stack's."""
        listed = self.oracle.listed(self.declared)
        self._forgotten.update(
            *(shim.holders for shim in self.own_hosts if shim.silent and shim not in listed)
        )
        if self.declared.mode == "Scheduler" and "Claim lab" not in (r.name for r in self.stack.records):
            self._given_up |= self._forgotten

    def _destroy(self, words):
        with self._operation(words, ()):
            self.oracle.begin(self.declared, destroying=True)
            self._run(self.stack.destroy)
            self.oracle.end(ran_to_its_end=False)

    def _run(self, command, *flags):
        heading, started, bought = len(self.story) - 1, len(self.hosts.history), len(self.cloud.shims)
        machines, active = self.oracle.machines(), [task for task in self.hosts.history if task.active]
        were_on = {shim for shim in machines if shim.powered}
        queued = {entry.id for _, _, entry in self.oracle.queued()}
        try:
            outcome = command(*flags, fails=None)
        except AssertionError as error:
            raise AssertionError(
                "\n".join(["a traceback is shown: see below", "", *self.story, "", str(error)])
            ) from None
        self.oracle.power.note_exit()
        left = [shim for shim in self.oracle.machines() if shim in machines]
        effects = [
            *(f"buys {self.name_of(shim)}" for shim in list(self.cloud.shims.values())[bought:]),
            *(f"wakes {self.name_of(shim)}" for shim in left if shim.powered and shim not in were_on),
            *(f"leaves {self.name_of(shim)} off" for shim in left if self.oracle.power.is_off(shim)),
            *(f"stops {task.job}" for task in active if task.stopped_by == "deploy"),
            *(f"starts {task.job} on {self.name_of(task.shim)}" for task in self.hosts.history[started:]),
            *(
                f"queues {e.job} on {self.name_of(s)}"
                for s, _, e in self.oracle.queued()
                if e.id not in queued
            ),
            *(f"terminates {self.name_of(shim)}" for shim in machines if shim not in self.oracle.machines()),
            *["fails"] * outcome.status,
        ]
        self.story[heading] += f" -> {', '.join(effects)}" * bool(effects)
        self._text = outcome.text
        return outcome

    @contextmanager
    def _operation(self, words, meanwhile):
        """Has things happen at their moments of an operation, and gives the set of those that did."""
        counts, happened, self._changes, self._prepared = Counter(), set(), [], set()

        def reach(moment, call=""):
            """Returns what happens at this moment."""
            counts[moment] += 1
            due = [rest for when, number, *rest in meanwhile if (when, number) == (moment, counts[moment])]
            for action, *arguments in due if "kill" not in happened else ():
                told = len(self.story)
                if action in ("kill", "deny"):
                    self.story.append("the engine is killed" if action == "kill" else "the cloud denies it")
                else:
                    getattr(self, action)(*arguments)
                    self.oracle.note_silence()
                if len(self.story) > told:
                    self.story[-1] = (
                        f"  {moment} {counts[moment]}{f' ({call})' * bool(call)}: {self.story[-1]}"
                    )
                    happened.add(action)
            return [action for action, *_ in due]

        def before_call(call):
            if call not in _READING:
                reach("before change", call)
                self._changes.append(call)

        def before_cloud_call(call):
            self.hosts.catch_up()
            if call == "start":
                self.oracle.power.note_start()
            if self._cloud_is_down:
                happened.add("deny")
                raise AccessDenied("the login has expired")
            before_call(call)
            denied = call not in _READING and "deny" in reach("before cloud change", call)
            # A thread cannot be killed, so whatever the run still tries is refused.
            if denied or "kill" in happened:
                raise AccessDenied(f"{call} is denied")

        def before_host_call(shim, call):
            if call == "stop":
                reach("before stop", call)
            before_call(call)
            if "kill" in happened:
                raise Unreachable(f"{shim} does not answer.")

        def after_call(call):
            if call not in _READING:
                reach("after change", call)

        def after_host_call(shim, call):
            if call in ("configure", "vacate"):
                self._prepared.add(shim)
            if words.startswith("up") and shim.answers():
                self.oracle.power.note_answer(shim)
                reach("after answer", call)
            after_call(call)

        def is_killed():
            reach("at the engine's step")
            return "kill" in happened

        self.story.append(words)
        self.hosts.catch_up()
        self.stack.config |= self.declared.config(self.own_hosts, self.cloud.region)
        self.stack.is_killed = is_killed
        self.cloud.before_call, self.cloud.after_call = before_cloud_call, after_call
        self.hosts.before_call, self.hosts.after_call = before_host_call, after_host_call
        yield happened
        self.hosts.catch_up()


def _pick(items, number):
    return items[number % len(items)] if items else None
