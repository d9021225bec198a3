"""Supervises one task, in a process of its own: runs it, keeps its log and outcome, and applies its limits.

SIGUSR1 asks it to stop the job, SIGHUP to read the task again, and SIGTERM means that the host is going down.
SIGUSR2 says that rank 0 has ended, and the job with it.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from typing import TYPE_CHECKING, Callable, NamedTuple

from . import claim_notes, claims, commands, logs, pod, processes, rules, startup
from .alarm import Alarm
from .driver import Driver
from .errors import JobError, Refusal
from .folder import Json, locked
from .tasks import Task, retries, why_lost

if TYPE_CHECKING:
    from .dev_environments import Inactivity
    from .peer_listener import Listener

LONGEST_PAUSE = 60
BACKGROUND_SECONDS = 10
_CLAIM_SECONDS = 5
_STARTUP_SECONDS = 0.5
_SET_CHILD_SUBREAPER = 36


class Outcome(NamedTuple):
    state: str
    reason: str = ""
    exit_code: int | None = None
    stopped_by: str | None = None


STOPPED_ON_REQUEST = Outcome("stopped", "stopped on request", stopped_by="deploy")


class Interrupted(Exception):
    """A request to stop that came before the job ran."""


def driver_of(task: Task, definition: Json) -> Driver:
    if definition["program"].get("dev_environment"):
        from .dev_environments import with_waiting

        definition = with_waiting(definition)
    if pod.is_this_host():
        from .pod_driver import PodDriver

        return PodDriver(task, definition)
    if definition["program"]["image"]:
        from .container_driver import ContainerDriver

        return ContainerDriver(task, definition)
    from .process_driver import ProcessDriver

    return ProcessDriver(task, definition)


def kill_orphans(task: Task, definition: Json) -> None:
    """Ends whatever an earlier supervisor left running."""
    if task.status()["starts"]:
        driver_of(task, definition).clear()


def supervise(task: Task) -> None:
    """Runs a task to its end, unless another supervisor has it."""

    def took_over() -> bool:
        with locked(task.path, wait=False) as held:
            if held and task.is_active():
                Supervisor(task).run()
            return held or not task.needs_supervisor()

    processes.wait_until(took_over, 5)


class Supervisor:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.definition: Json = task.definition() or {}
        self.alarm = Alarm(signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGTERM, signal.SIGCHLD)
        self.running_since: float | None = None
        self.inactivity: Inactivity | None = None  # of a dev environment's current attempt
        self.listener: Listener | None = None  # of a rank with peers
        commands.adopt_environment(self.definition["environment"])
        processes.prctl(_SET_CHILD_SUBREAPER, 1)  # so that the job's daemons stay our descendants

    def run(self, held: list[socket.socket] | None = None) -> None:
        """Runs the task to its end. `held` are the claims on its GPUs, if the caller has taken them."""
        earlier = self.task.status().get("supervisor")
        if earlier:
            kill_orphans(self.task, self.definition)
        outcome = Outcome("lost", why_lost(earlier)) if earlier else None
        if outcome and (self._reason_to_end() or not retries(self.definition, "lost")):
            return self._finish(outcome)
        try:
            held = held or self._claim_gpus(is_first=not earlier)
        except Refusal as refusal:
            return self._finish(Outcome("failed", str(refusal)), refused=str(refusal))
        held = [*held, *claim_notes.post(held, self.definition)]
        status = self.task.status()
        self.task.update(
            supervisor=processes.own_identity(),
            state="starting",
            reason="",
            retrying=bool(earlier),
            first_held_at=status.get("first_held_at") or status["started_at"] or time.time(),
        )
        if self.definition.get("peers"):
            from .peer_listener import Listener

            with Listener(self.task, self.definition) as self.listener:
                outcome = self._run_with_retries()
                self.listener.tell_end(outcome.state)
        else:
            outcome = self._run_with_retries()
        claims.release(held)
        if signal.SIGTERM in self.alarm.received and outcome.state == "lost" and self._may_retry(outcome):
            return None  # left active, for the next supervisor to start again
        return self._finish(outcome)

    def _claim_gpus(self, is_first: bool) -> list[socket.socket]:
        """Claims the task's GPUs, or raises Refusal.

        It waits for them if the task restarts always, or if its dispatcher was killed while it started it.
        """
        program = self.definition["program"]
        waits = self.definition.get("from_queue") if is_first else rules.restarts_always(program)
        while not self._reason_to_end():
            try:
                return claims.take(self.definition["gpus"], self.definition["owner"])
            except Refusal as refusal:
                if not waits:
                    raise
                self._record(supervisor=processes.own_identity(), state="starting", reason=str(refusal))
                self.alarm.sleep(_CLAIM_SECONDS)
        return []

    def _run_with_retries(self) -> Outcome:
        window_opened, pause = None, 1
        while True:
            self.running_since = None
            outcome = self._await_startup() or self._reason_to_end() or self._attempt()
            now = time.monotonic()
            window_opened = rules.retry_window_start(window_opened, now - (self.running_since or now), now)
            if window_opened == now:
                pause = 1
            if not self._may_retry(outcome) or outcome.state == "lost":
                return outcome
            reason = f"will retry: {outcome.reason or 'exited with status 0'}"
            self._record(state="starting", exit_code=outcome.exit_code, reason=reason, retrying=True)
            while self._may_retry(outcome) and not self._reason_to_end():
                retry = self.definition["program"]["retry"]
                closes = window_opened + retry["duration"] if retry else now + pause
                left = min(now + pause, max(now, closes)) - time.monotonic()
                if left <= 0:
                    break
                self.alarm.sleep(left)
            if not self._may_retry(outcome):
                return outcome
            if not rules.should_start_again(self.definition["program"], outcome.state, window_opened, now):
                return outcome._replace(reason=f"{outcome.reason}, and its retry duration is over")
            pause = min(pause * 2, LONGEST_PAUSE)

    def _await_startup(self) -> Outcome | None:
        """Waits for the end of a cloud node's start-up. Returns the outcome if the job can't run then."""
        folder = self.task.folder
        if startup.is_running(folder):
            self._record(reason="waiting for its node's start-up")
            while startup.is_running(folder) and not self._reason_to_end():
                self.alarm.sleep(_STARTUP_SECONDS)
        failure = startup.failure(folder)
        return Outcome("lost", f"its node is unhealthy: {failure}") if failure else None

    def _may_retry(self, outcome: Outcome) -> bool:
        self._reload()
        return retries(self.definition, outcome.state)

    def _reload(self) -> None:
        if signal.SIGHUP in self.alarm.received:
            self.alarm.received.discard(signal.SIGHUP)
            self.definition = self.task.definition() or self.definition

    def _reason_to_end(self) -> Outcome | None:
        """Returns why the job must end now, or None if it need not."""
        # Path.exists raises when a network home is briefly unreadable, and that would end the job.
        if signal.SIGUSR1 in self.alarm.received or os.path.exists(self.task.stop_request):
            return STOPPED_ON_REQUEST
        if signal.SIGTERM in self.alarm.received:
            return Outcome("lost", "the host shut down, or its supervisor was told to end")
        if signal.SIGUSR2 in self.alarm.received:
            return Outcome("done", "stopped, since rank 0 has ended")
        return None

    def _attempt(self) -> Outcome:
        self.definition = self.task.definition() or self.definition
        driver = driver_of(self.task, self.definition)
        status, program = self.task.status(), self.definition["program"]
        if program.get("dev_environment"):
            from .dev_environments import Inactivity

            self.inactivity = Inactivity(self.task)
        # A secret that is rotated later is still in the log.
        secrets = sorted({*status.get("secrets", []), *program.get("secrets", [])})
        self._record(starts=status["starts"] + 1, exit_code=None, binds=program["binds"], secrets=secrets)
        try:
            child = driver.start(self._wait_for_step)
            self.running_since = time.monotonic()
            for_editors = {"folder": driver.folder} if self.inactivity else {}
            self._record(
                state="running", reason="", started_at=time.time(), ports=driver.ports, **for_editors
            )
            return self._watch(driver, child)
        except Interrupted:
            return self._reason_to_end() or STOPPED_ON_REQUEST
        except (JobError, Refusal, OSError, ValueError) as error:
            return self._lost_to_shutdown() or Outcome("failed", commands.one_line(str(error)))
        finally:
            driver.clear()
            _reap(None)

    def _wait_for_step(
        self, child: subprocess.Popen[bytes], doing: str, watch: Callable[[str], None] | None = None
    ) -> str:
        """Waits for a long step, such as a pull, that a stop must cut short. Returns its last output.

        `watch` is shown that output every second, and may end a step that is stuck.
        """
        self._record(reason=doing)
        assert child.stdout
        last = b""
        while not self._reason_to_end():
            if watch:
                watch(last.decode(errors="replace"))
            if self.alarm.sleep(1 if watch else 60, child.stdout.fileno()):
                data = os.read(child.stdout.fileno(), 1 << 16)
                if not data:
                    child.wait()
                    return last.decode(errors="replace")
                last = (last + data)[-2000:]
        processes.kill_family(self.task.unique_name, os.getpid())
        raise Interrupted

    def _watch(self, driver: Driver, child: subprocess.Popen[bytes]) -> Outcome:
        """Copies the job's output until it ends or must be stopped, and returns its outcome."""
        assert child.stdout
        output = [child.stdout.fileno()]
        cause = None
        while not cause and self._goes_on(_reap(child)):
            self._reload()
            reached, left = self._check_limits()
            cause = self._reason_to_end() or reached
            if not cause:
                self._copy_output(output, min(left, 60))
            if child.poll() is not None:
                child = driver.reattach() or child
                assert child.stdout
                output += [child.stdout.fileno()] if child.returncode is None else []
        self._wind_down(driver, child, output, was_stopped=bool(cause))
        exit_code, detail = driver.result(child.wait())
        if cause:
            return cause._replace(exit_code=exit_code)
        # Asked even of status 0: a job that saves its work on SIGTERM has not finished it.
        if lost := self._lost_to_shutdown():
            return lost._replace(exit_code=exit_code)
        if exit_code == 0:
            return Outcome("done", "", 0)
        return Outcome("failed", f"exited with status {exit_code}{detail}", exit_code)

    def _goes_on(self, exit_status: int | None) -> bool:
        """Returns whether the job still runs, given its commands' status if they have ended."""
        return exit_status is None or bool(
            exit_status == 0 and self.listener and self.listener.keeps_worker_up()
        )

    def _check_limits(self) -> tuple[Outcome | None, float]:
        """Returns the outcome if the job has reached a limit of time, and how soon to check again."""
        program = self.definition["program"]
        limit = program["max_duration"]
        left = 60 if limit is None else limit - (time.monotonic() - (self.running_since or 0))
        if left <= 0:
            return Outcome("stopped", f"reached its max_duration of {limit} s", stopped_by="max_duration"), 0
        if self.inactivity is None:
            return None, left
        limit = (program.get("dev_environment") or {}).get("inactivity_duration")
        seconds = self.inactivity.next_check(limit)
        if seconds is None:
            reason = f"it had no SSH connection for its inactivity_duration of {limit} s"
            return Outcome("stopped", reason, stopped_by="inactivity_duration"), 0
        return None, min(left, seconds)

    def _lost_to_shutdown(self) -> Outcome | None:
        """Returns the outcome of an attempt that has just ended, if the host is going down."""
        if signal.SIGTERM not in self.alarm.received and not processes.host_is_going_down():
            return None
        self.alarm.received.add(signal.SIGTERM)
        return Outcome("lost", "the host shut down")

    def _wind_down(
        self, driver: Driver, child: subprocess.Popen[bytes], output: list[int], was_stopped: bool
    ) -> None:
        """Gives what still runs its time to end, and then ends it."""
        began = time.monotonic()
        is_running = driver.is_running(child)  # asked sparingly, since it reads all of /proc
        if is_running:
            driver.terminate(child)
        while is_running and driver.is_running(child):
            self._reload()
            limits = [
                self.definition["program"]["stop_duration"],
                None if was_stopped else BACKGROUND_SECONDS,
            ]
            waited = time.monotonic() - began
            if any(limit is not None and waited >= limit for limit in limits):
                driver.kill()
                break
            next_check = time.monotonic() + min(0.02 + waited / 10, 0.5)
            while time.monotonic() < next_check:
                self._copy_output(output, next_check - time.monotonic())
        deadline = time.monotonic() + 5  # a process outside the job may have been handed the pipe
        while output and time.monotonic() < deadline:
            self._copy_output(output, 1)

    def _copy_output(self, output: list[int], seconds: float) -> None:
        for pipe in self.alarm.sleep(seconds, *output):
            data = os.read(pipe, 1 << 16)
            if data:
                logs.append(self.task.log, self.inactivity.without_sign(data) if self.inactivity else data)
            else:
                output.remove(pipe)

    def _record(self, **changes: object) -> bool:
        """Updates the status, and returns whether it could. A full disk must not end the job."""
        try:
            self.task.update(**changes)
        except OSError:
            return False
        return True

    def _finish(self, outcome: Outcome, **more: object) -> None:
        final = {**outcome._asdict(), "ended_at": time.time(), "ports": [], **more}
        processes.wait_until(lambda: self._record(**final) or not self.task.path.exists(), None)
        logs.note(self.task.folder.log, f"{self.task.path.name}: {outcome.state} {outcome.reason}")
        if os.path.exists(self.task.folder.node_settings):
            from .outbox import wake

            wake(self.task.folder)


def _reap(child: subprocess.Popen[bytes] | None) -> int | None:
    """Collects the orphans that we inherit, and returns the child's own status if it has ended."""
    try:
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child and ended.si_pid == child.pid:
                break
            os.waitpid(ended.si_pid, 0)
    except ChildProcessError:
        pass
    return child.returncode if child else None
