"""`gpufleet init`, and the demo that starts from it. tests/packaging/ deploys the project as written."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", ["local", "ssh", "cloud"])
def test_each_kind_is_valid(gpufleet, tmp_path, kind):
    ran = gpufleet("init", tmp_path / "my lab", "--kind", kind)
    assert ran.status == 0 and f"cd '{tmp_path}/my lab'" in ran.out and "pulumi stack init dev" in ran.out
    stack_file = tmp_path / "my lab/Pulumi.dev.yaml"
    assert gpufleet("validate", stack_file) == (0, f"{stack_file}: valid\n", "")


def test_nothing_is_written_beside_a_file_that_is_in_the_way(gpufleet, tmp_path):
    (tmp_path / "__main__.py").write_text("mine")
    ran = gpufleet("init", tmp_path)
    assert ran.status == 1 and "has __main__.py already" in ran.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"__main__.py": "mine"}


@pytest.mark.slow
def test_the_demo_runs_both_jobs_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    stack_file = (ROOT / "stacks/Pulumi.local.yaml").read_bytes()
    done = subprocess.run(["scripts/demo"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for shown in ("This plan is optimal", "$ gpufleet status", "step 3\n", "2 3 5 7 11", " deleted\n"):
        assert shown in done.stdout
    assert not (ROOT / ".demo").exists() and not list(tmp_path.iterdir())
    assert (ROOT / "stacks/Pulumi.local.yaml").read_bytes() == stack_file
