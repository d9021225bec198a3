"""How the commands name, count and print the members of a matrix."""

import re
from dataclasses import replace

import pytest

from gpufleet.hosts.following import LogPiece
from gpufleet.model.desired import Job
from gpufleet.model.members import member_name
from gpufleet.views.progress import has_ended, own_exit_status
from gpufleet.views.selection import canonical_name, matching_jobs
from gpufleet.views.status import Deployed
from pulumi_gpufleet import tables
from pulumi_gpufleet.cli.status import format_status
from pulumi_gpufleet.cli.support import progress
from pulumi_gpufleet.cli.support.cost_comment import format_markdown
from pulumi_gpufleet.cli.support.log_output import LogPrinter
from pulumi_gpufleet.cli.support.monitor import Snapshot
from pulumi_gpufleet.cli.support.preview_changes import Changes

VALUES = [{"DATA": data, "SEED": seed} for data in ("a/b,c", "x" * 200) for seed in ("10", "9")]
MEMBERS = [member_name("sweep", values) for values in VALUES]
JOBS = {"sweep2": Job("sweep2")} | {m: Job(m, variables=v) for m, v in zip(MEMBERS, VALUES, strict=True)}


def job(status, exit_codes=(), **more):
    share = {"node": "lab-0", "blocks": [0], "gpus": [], "ports": [], "usage": [], "state": status}
    placements = [{**share, "exit_code": code} for code in exit_codes]
    return {"status": status, "reason": "", "attempts": len(placements[:1]), "placements": placements, **more}


def sweep(**counts):
    statuses = [status for status, count in counts.items() for _ in range(count)]
    return {f"sweep/N={n}": job(status, [0] * (status != "pending")) for n, status in enumerate(statuses)}


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("sweep", [0, 1, 2, 3]),
        ("sweep/SEED=9", [1, 3]),
        ("sweep/SEED=9,DATA=a/b,c", [1]),
        ("sweep/DATA=a%2Fb%2Cc", [0, 1]),
        (f"sweep/SEED=10,DATA={'x' * 200}", [2]),
        (MEMBERS[3], [3]),
        *(
            (name, [])
            for name in ("swee", "sweep/SEED=1", "sweep/SEED", "sweep/SEED=9,SEED=10", "sweep2/A=1", "")
        ),
    ],
)
def test_a_name_stands_for_the_members_that_have_its_values(name, numbers):
    assert sorted(map(MEMBERS.index, matching_jobs(JOBS, name))) == numbers


def test_a_member_that_is_not_deployed_yet_gets_its_label():
    assert canonical_name("sweep/SEED=9,DATA=a/b,c") == MEMBERS[1]
    assert [canonical_name(name) for name in JOBS] == list(JOBS)


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        (job("done", [0]), 0),
        (job("failed", [7]), 7),
        (job("failed", [0]), 1),
        (job("failed", [None]), 1),
        (job("failed", [7, 7]), 1),
        (job("stopped", [143]), 1),
        (job("skipped"), 1),
    ],
)
def test_run_exits_with_the_code_of_a_job_that_failed_on_one_node(entry, status):
    assert has_ended(entry) and own_exit_status(entry) == status


def test_a_failed_job_that_a_deploy_will_retry_has_not_ended():
    entry = job("failed", [1, 1], needs_deploy=True)
    assert not has_ended(entry)
    assert progress.progress_cells({"a": entry})["a"].endswith("it cannot move without `pulumi up`")


def test_status_has_one_row_for_a_matrix_and_lists_its_first_failures():
    jobs = sweep(done=500, failed=7, running=2, pending=491)
    jobs["late"] = job("pending", queued_on="lab-0", queue_place=492)
    jobs["slow"] = job("running", [None], run_seconds=3725.0, attempts=2)
    outputs = {"fleets": {}, "volumes": {}, "events": [], "hourly_cost": 0, "jobs": jobs}
    lines = [" ".join(line.split()) for line in format_status([], outputs, 50)]
    assert lines[1:4] == [
        "sweep running lab-0 - [########x>..........] 500 done, 7 failed, 2 running, 491 pending",
        "late pending - - #492 on lab-0",
        "slow running lab-0 0 1h02m 2",
    ]
    assert lines[6:12] == [
        *(f"sweep/N={n}" for n in range(500, 505)),
        "... and 2 more see `gpufleet status sweep`",
    ]


@pytest.mark.parametrize(("seconds", "text"), [(0.4, "0s"), (185, "3m05s"), (187200, "2d04h")])
def test_run_times(seconds, text):
    assert tables.format_run_time(seconds) == text


def test_the_cost_comment_has_one_row_for_members_that_change_alike():
    rows = [
        {"name": f"sweep/N={n}", "change": "start", "nodes": f"a-{n % 8}", "reason": ""} for n in range(1000)
    ]
    text = format_markdown(Changes(0, 0, jobs=[*rows, {**rows[0], "name": "train"}]))
    assert "| `sweep (1,000 members)` | start | `a-[0-7]` |\n| `train` | start | `a-0` |" in text


def test_prefixed_logs_come_in_whole_lines(capfdbinary):
    printer = LogPrinter(prefixed=True)
    for label, data in (("a", b"one\ntw"), ("b", b"1%\r2%\r\nend"), ("a", b"o\xff\n\nopen")):
        printer.write(label, LogPiece("", data))
    printer.write("b", LogPiece("", ended=True))
    printer.finish()
    assert (
        capfdbinary.readouterr().out == b"a | one\nb | 1%\rb | 2%\r\na | two\xff\na | \nb | end\na | open\n"
    )


def test_piped_progress_is_a_line_for_each_change(capsys):
    lines, first = (
        progress.ProgressLines(),
        Snapshot(Deployed([], []), {"a": job("pending"), **sweep(pending=2)}),
    )
    second = replace(first, jobs=first.jobs | {"a": job("running", [None])}, troubles=("lab-1 is silent.",))
    for snapshot in (first, second, second):
        lines.show(snapshot)
    assert capsys.readouterr() == (
        f"a: pending\nsweep: [{'.' * 20}] 2 pending\na: running on lab-0\n",
        "warning: lab-1 is silent. Trying again.\n",
    )


def test_progress_on_a_terminal_fits_it_and_replaces_itself(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("LINES", "10")
    jobs = {f"job-{n}": job("pending" if n > 40 else "done", reason="\x1b[2J why" * 20) for n in range(50)}
    display = progress.ProgressDisplay()
    for _ in range(2):
        display.show(Snapshot(Deployed([], []), jobs))
    first, height, second = re.split(r"\x1b\[(\d+)F\x1b\[J", capsys.readouterr().out)
    assert first == second and int(height) == len(first.splitlines()) < 10
    assert max(map(len, first.splitlines())) < 60 and "\x1b" not in first
    assert "41 done, 9 pending" in first and "job-41" in first
