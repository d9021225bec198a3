import sys
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as runner
from benchmarks.report import NOT_RUN, Row, ratio_row


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command with these benchmarks in place of the real ones."""

    def run(*args, **benchmarks):
        for name, rows in benchmarks.items():
            monkeypatch.setitem(sys.modules, f"benchmarks.{name}", SimpleNamespace(run=rows))
        monkeypatch.setattr(sys, "argv", ["benchmarks", *benchmarks, *map(str, args)])
        monkeypatch.setattr(runner, "_machine", lambda: "A machine.")
        return runner.main(), capsys.readouterr().out

    return run


def test_one_table_with_what_was_left_out_below_it(bench, tmp_path):
    status, text = bench(
        "--markdown",
        tmp_path / "table.md",
        aws=lambda: [ratio_row("up", 3, "floor", 1.5, 2), Row("a|b", "7")],
        scheduling=lambda: [Row("Scheduling", NOT_RUN + "set GPUFLEET_DATA")],
    )
    assert status == 0
    assert text.splitlines()[2:] == [
        "| Case | Measured       | Reference     | Target | Met |",
        "| ---- | -------------- | ------------- | ------ | --- |",
        "| up   | 3.00 s (2.00x) | floor: 1.50 s | ≤ 2x   | yes |",
        r"| a\|b | 7              |               |        |     |",
        "",
        "Left out:",
        "",
        "- Scheduling: set GPUFLEET_DATA",
    ]
    assert (tmp_path / "table.md").read_text(encoding="utf-8") == text


def test_a_missed_target_fails(bench):
    status, text = bench(aws=lambda: [ratio_row("up", 3.1, "floor", 1.5, 2)])
    assert status == 1 and "NO" in text


def test_a_broken_benchmark_fails_and_the_others_still_run(bench):
    status, text = bench(aws=lambda: 1 / 0, crashes=lambda: [Row("Orphans", "0")])
    assert status == 1 and "failed with ZeroDivisionError" in text and "Orphans" in text


@pytest.mark.parametrize("args", [["asw"], ["--markdown", "no/such/folder.md"]])
def test_bad_arguments_are_refused_before_anything_runs(bench, args):
    with pytest.raises(SystemExit, match="2"):
        bench(*args, aws=lambda: pytest.fail("it ran"))
