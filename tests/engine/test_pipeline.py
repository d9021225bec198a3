"""A pipeline on the real engine and sshd, driven by the commands: prepare, a sweep, and a report.

The tests share one stack, and each goes on from where the one before it left off.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import Unreachable
from pulumi_gpufleet.cli.support.destinations import load_deployed
from pulumi_gpufleet.cli.support.log_output import LogPrinter, follow_logs
from pulumi_gpufleet.cli.support.monitor import Monitor
from pulumi_gpufleet.cli.wait import wait
from tests.cli.conftest import cache_exports, gpufleet  # noqa: F401
from tests.rigs.engine import Project
from tests.rigs.processes import wait_until
from tests.rigs.sshd import SshHost

pytestmark = [pytest.mark.root, pytest.mark.real_engine]

BAD = "sweep/LR=high,SEED=2"
GOOD = ["sweep/LR=high,SEED=1", "sweep/LR=low,SEED=1", "sweep/LR=low,SEED=2"]
BROKEN = 'echo "training $LR"; test $LR$SEED != high2 || exit 7; echo $LR$SEED > score'
MENDED = "echo before; until test -e ~/mended; do sleep 0.05; done; printf after; echo mended > score"


def job(*commands, **keys):
    return {"commands": list(commands), "resources": {"cpu": "1..", "memory": "64MB.."}, **keys}


JOBS = {
    "prepare": job("until test -e ~/go; do sleep 0.05; done"),
    "sweep": job(
        "sh train.sh",
        after=["prepare"],
        matrix={"LR": ["low", "high"], "SEED": "1..2"},
        files=["train.sh"],
        outputs=["score"],
    ),
    "report": job("echo reported", after=["sweep"]),
    "serve": job("sleep 600", after=["report"], matrix={"N": "1..3"}),
    "tidy": job("touch ~/tidied", after=["serve"]),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, cache_exports):  # noqa: F811
    folder = tmp_path_factory.mktemp("pipeline")
    with ExitStack() as held:
        host = held.enter_context(SshHost(folder / "host"))
        fleets = {"lab": {"blocks": 2, "ssh_config": {"hosts": [host.config()]}}}
        project = held.enter_context(Project(folder / "stack", {"fleets": fleets, "jobs": JOBS}))
        (project.root / "train.sh").write_text(BROKEN)
        project.write_config()
        cache_exports(project)
        yield SimpleNamespace(project=project, host=host)


@pytest.fixture
def cli(lab, gpufleet):  # noqa: F811
    return lambda *args: gpufleet(*args, on=lab.project)


def statuses(cli, *names):
    return {
        name: job["status"] for name, job in json.loads(cli("status", *names, "--json").out)["jobs"].items()
    }


def state_of(project):
    with mock.patch.dict(os.environ, project.env):
        return load_deployed(None, project.root)


@contextmanager
def started(project, *args):
    """Runs a command in a process of its own."""
    command = [Path(sys.executable).with_name("gpufleet"), *args]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=project.root, env=project.env, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_run_deploys_a_new_stack_and_ctrl_c_leaves_the_job_running(lab, cli):
    with started(lab.project, "run", GOOD[0]) as run:
        said = next((line for line in run.stderr if line.startswith(f"{GOOD[0]}: ")), "")
        assert said.startswith(f"{GOOD[0]}: pending")
        run.send_signal(signal.SIGINT)
        assert f"Job {GOOD[0]} goes on." in run.stderr.read()
        assert run.wait() == 130
    jobs = json.loads(cli("status", "--json").out)["jobs"]
    assert jobs.pop("prepare")["status"] == "running"
    assert {(job["status"], job["queued_on"]) for job in jobs.values()} == {("pending", "lab-0")}


def test_what_has_not_started_has_no_log_or_outputs_and_times_out(cli, tmp_path):
    timed = cli("wait", "sweep", "--timeout", "0")
    assert timed.status == 124 and "4 pending" in timed.out and "still waiting for sweep" in timed.err
    assert "has not started. It was queued on lab-0" in cli("logs", "report").err
    assert "job report is not running: it is queued" in cli("ssh", "report").err
    pulled = cli("pull", "sweep", tmp_path / "none")
    assert pulled.status == 1 and f"Not started: {GOOD[0]}, " in pulled.err
    assert "Its variables are LR (high, low), SEED (1, 2)." in cli("wait", "sweep/LR=mid").err
    assert "stands for 2 members" in cli("run", "sweep/LR=low").err
    assert cli("wait", "--timeout", "soon").status == 2


class FastClock:
    def now(self):
        return time.time() * 50

    def sleep(self, seconds):
        time.sleep(seconds / 50)


def test_wait_outlasts_a_silent_host_and_a_failed_read_of_the_state(lab):
    deployed = state_of(lab.project)
    troubles = set()

    def load():
        raise GpufleetError("no backend")

    def connect(*arguments):
        if len(troubles) < 2:
            raise Unreachable("no route")
        return open_transport(*arguments)

    def show(snapshot):
        troubles.update(snapshot.troubles)

    with started(lab.project, "logs", "sweep", "-f") as logs:
        with closing(Monitor(deployed, lambda _: ["prepare"], load, connect, FastClock())) as monitor:
            (lab.host.home / "go").touch()
            assert wait(monitor, show, timeout=None) == 0
        assert troubles == {"no route", "cannot read the stack's state again: no backend"}
        lines = sorted(logs.stdout.read().splitlines())
        assert lines == sorted(f"{name} | training {name[9:].partition(',')[0]}" for name in (*GOOD, BAD))
        assert logs.wait() == 0


def test_one_deploy_runs_the_sweep_and_a_failed_member_skips_the_report(cli, tmp_path):
    waited = cli("wait")
    assert waited.status == 1 and "3 done, 1 failed" in waited.out
    assert f"Member {BAD} failed (exited with status 7). See `gpufleet logs {BAD} --cwd " in waited.err
    assert "Job report was skipped (" in waited.err
    assert cli("wait", "prepare", "sweep/LR=low").status == 0
    table = " ".join(cli("status").out.split())
    assert "[###############xxxxx] 3 done, 1 failed" in table and f"{BAD} exited with status 7" in table
    assert cli("logs", "sweep/SEED=2,LR=high") == (0, "training high\n", "")
    assert (
        cli("logs", "sweep/SEED=2", "--tail", 1).out == f"{BAD} | training high\n{GOOD[2]} | training low\n"
    )
    pulled = cli("pull", "sweep", tmp_path)
    assert pulled.status == 1 and f"{BAD}: score: the job has written nothing there." in pulled.err
    assert "Fetched 3 files" in pulled.out
    assert "no `outputs`" in cli("pull", "prepare", tmp_path).err


def test_run_mends_the_member_across_a_dropped_connection_and_the_report_follows(lab, cli, tmp_path):
    (lab.project.root / "train.sh").write_text(MENDED)
    lab.before_mending = state_of(lab.project)
    with started(lab.project, "run", "sweep/SEED=2,LR=high") as run:
        assert run.stdout.readline() == "before\n", run.stderr.read()
        lab.host.stop()
        (lab.host.home / "mended").touch()
        lab.host.start()
        assert (run.stdout.read(), run.wait()) == ("after", 0)
    assert cli("logs", "report", "-f") == (0, "reported\n", "")
    assert cli("pull", "sweep", tmp_path) == (0, f"Fetched 4 files (23 bytes) into {tmp_path}.\n", "")
    assert {path.parent.name: path.read_text() for path in tmp_path.glob("*/score")} == {
        "LR=high,SEED=1": "high1\n",
        "LR=high,SEED=2": "mended\n",
        "LR=low,SEED=1": "low1\n",
        "LR=low,SEED=2": "low2\n",
    }


def test_following_finds_the_run_that_a_later_deploy_made(lab, capfd):
    today = state_of(lab.project)
    monitor = Monitor(lab.before_mending, lambda _: [BAD], lambda: today, clock=FastClock())
    with closing(monitor):
        follow_logs(monitor, LogPrinter(prefixed=False), lambda _: None, lambda now: now.deployed is today)
    # The old run's log, if the host still has it, is read at the same time.
    assert capfd.readouterr().out.replace("training high\n", "") == "before\nafter"


def test_stop_ends_running_and_queued_members_and_no_successor_starts(lab, cli):
    wait_until(lambda: [*statuses(cli, "serve").values()].count("running") == 2, "two members to run")
    assert "2 members of serve are running. Name one: serve/N=1, serve/N=2." in cli("ssh", "serve").err
    assert cli("stop", "serve/N=3", "serve/N=1")[:2] == (0, "Stopped 2 members of serve.\n")
    assert lab.project.cli("ssh", "serve", "--", "echo $N").stdout == "2\n"
    stopped = cli("stop", "serve", "report")
    assert stopped[:2] == (0, "Stopped 3 members of serve.\nHad already ended: report.\n")
    waited = cli("wait", "serve", "tidy")
    assert waited.status == 1 and "3 stopped" in waited.out and "Job tidy was skipped" in waited.err
    assert not (lab.host.home / "tidied").exists()


def test_a_silent_host_is_an_error(lab, cli, tmp_path):
    lab.host.stop()
    for command in (
        ("stop", "serve"),
        ("pull", "sweep", tmp_path),
        ("logs", "sweep"),
        ("logs", "sweep", "-f"),
    ):
        ran = cli(*command)
        assert ran.status == 1 and "refused" in ran.err
