"""What `gpufleet status` says of the GPUs' use, and how it fits a terminal."""

import io
import json
import re

import pytest

from gpufleet.model.hardware import Shape
from gpufleet.views.gpu_use import UNUSED_SECONDS
from pulumi_gpufleet.cli.support import terminal
from pulumi_gpufleet.cli.support.fitting import fitted
from pulumi_gpufleet.cli.support.usage_cells import BLOCKS, PLAIN, trend_marks, usage_cells
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import job
from tests.views.shared_hosts import also_report, on_own_hosts, printed, sampled, status

BUSY, UNUSED = (100, 20480, (100, 100)), (0, 512, (50, 0), UNUSED_SECONDS)


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")


def gpu(percent=None, memory_mib=None, trend=(), total=81920):
    return {"percent": percent, "memory_mib": memory_mib, "trend": list(trend), "total_memory_mib": total}


@pytest.mark.parametrize(
    ("gpus", "cells"),
    [
        ([], ("", "", "")),
        ([gpu()], ("?", "?", "?")),
        ([gpu(0, 0, [0, None, 1, 50, 100])], ("0%", "0.0/80GB", "▁?▂▅█")),
        ([gpu(None, 1536, [80, None], total=None)], ("?", "1.5GB", "▇?")),
        ([gpu(90, 40960, [100, 100]), gpu(None, None, [None, None])], ("90%?", "40/80GB?", "██")),
        ([gpu(1, 10240, [100, 100, 100]), gpu(0, 10240, [0])], ("<1%", "20/160GB", "██▅")),
    ],
)
def test_an_unknown_reading_is_shown_as_such_and_lowers_no_figure(gpus, cells):
    assert usage_cells(gpus, BLOCKS) == cells


@pytest.mark.parametrize(
    ("encoding", "variables", "marks"),
    [
        ("utf-8", {}, BLOCKS),
        ("latin-1", {}, PLAIN),
        ("utf-8", {"LC_ALL": "C"}, PLAIN),
        ("utf-8", {"TERM": "linux"}, PLAIN),
    ],
)
def test_trends_are_plain_where_blocks_may_not_show(monkeypatch, encoding, variables, marks):
    for name, value in ({"TERM": "xterm", "LC_ALL": "en_GB.UTF-8"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert trend_marks() == marks


def test_a_name_that_the_terminal_cannot_encode_is_no_error(monkeypatch):
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    terminal.echo(["José 李"])
    assert out.buffer.getvalue() == b"Jos\xe9 ?\n"


def test_jobs_and_members_that_leave_a_gpu_unused_are_marked_and_kept_in_a_short_table(stack):
    jobs = {"a": job(1), "pair": job(2), "sweep": job(1, matrix={"N": "1..3"})}
    host = stack.add_own_host(6)
    on_own_hosts(stack, jobs, hosts=[host], blocks="auto")
    (a,), (pair,), (one,), (two,) = map(stack.tasks, ["a", "pair", "sweep/N=1", "sweep/N=2"])
    resting = (0, 512, (0, 0), UNUSED_SECONDS - 1)
    usage = sampled(a, resting), sampled(pair, BUSY, UNUSED), sampled(one, BUSY), sampled(two, UNUSED)
    also_report(host, usage=usage)
    text = status(stack)
    assert re.search(r"\na running .* 0% 0.5/24GB __ 0s 1\n", text)
    assert f" 50% 20/48GB *= 0s 1 GPU {pair.share.gpus[1]} unused for 10m00s\n" in text
    assert re.search(r"\nsweep running .* 50%\? 20/48GB\? \*= .* 3 running; 1 with unused GPUs\n", text)
    assert f"UNUSED GPUS\nsweep/N=2 GPU {two.share.gpus[0]} of lab-0 unused for 10m00s\n\n" in text
    assert re.findall(r"\n(\w+) running", status(stack, limit=2)) == ["pair", "sweep"]

    jobs = json.loads(json.dumps(stack.live_status()[1]))["jobs"]
    assert [each["unused"] for each in jobs["pair"]["placements"][0]["usage"]] == [False, True]
    assert jobs["sweep/N=3"]["placements"][0]["usage"][0]["percent"] is None

    host.silent = True
    assert re.search(r"\npair running .* \? \? \? ", status(stack)) and "unused" not in status(stack)


def test_readings_are_no_change_to_a_stack(stack):
    (host,) = on_own_hosts(stack, {"a": job()})
    stack.up()  # a fleet that is a component of its own sees the job only now
    outputs = stack.outputs
    also_report(host, usage=(sampled(*stack.tasks("a"), (0, 20480, (0,), 1234.5625)),))
    assert "1234.5625" in json.dumps(stack.live_status()[1])
    assert not stack.up().steps and stack.outputs == outputs
    assert "1234.5625" not in json.dumps(stack.state)


@only_a_deployment
def test_a_stack_with_no_gpus_has_no_columns_for_them(stack):
    host = stack.hosts.add_host("192.0.2.1", Shape(4, 16384))
    on_own_hosts(stack, {"a": job(0)}, hosts=[host])
    assert "\nJOB STATUS NODE BLOCKS TIME ATTEMPTS\n" in status(stack)


@only_a_deployment
def test_no_line_is_wider_than_the_terminal_and_no_fact_is_lost(stack, monkeypatch):
    jobs = {"train-the-model": job(3, priority=1), "sweep": job(1, matrix={"SEED": "1..3"}), "late": job(4)}
    (host,) = on_own_hosts(stack, jobs, blocks="auto")
    long = (0, 20480, (0,) * 10, 4000)
    also_report(host, usage=(sampled(*stack.tasks("train-the-model"), BUSY, long, BUSY),))
    assert max(map(len, printed(stack).splitlines())) > 120
    for width in 80, 100, 120:
        monkeypatch.setattr(terminal, "terminal_width", lambda width=width: width)
        assert max(map(len, printed(stack).splitlines())) <= width
        words = " ".join(printed(stack).split())
        for fact in "67% 60/72GB", "unused for 1h06m", "A train-the-model, B sweep/", "on lab-0", "2 pending":
            assert fact in words


def test_a_table_drops_its_spare_columns_then_wraps_and_then_folds():
    header, reason = ("JOB", "SPARE", "NODE", "REASON"), "it waits " * 4 + "for room"
    rows = [("a", "1", "laboratory-0", reason), ("b", "2", "", "")]
    assert fitted(header, rows, None, ["SPARE"])[1] == f"a    1      laboratory-0  {reason}"
    assert fitted(header, rows, 50, ["SPARE"]) == [
        "JOB  NODE          REASON",
        "a    laboratory-0  it waits it waits it waits it",
        "                   waits for room",
        "b",
    ]
    assert fitted(header, rows, 22)[:3] == ["JOB  SPARE", "a    1", "    node laboratory-0;"]
