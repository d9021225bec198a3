"""`gpufleet init`, and the demo that starts from it. tests/packaging/ deploys the project as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.engine.test_ci_workflows import GITHUB, GITLAB, github_script
from tests.rigs.engine import Project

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


def test_the_folders_own_files_and_environment_are_kept(gpufleet, tmp_path):
    (tmp_path / "requirements.txt").write_text("torch\n")
    (tmp_path / ".venv").mkdir()
    ran = gpufleet("init", tmp_path, "--kind", "cloud")
    assert ran.status == 0 and "make sure that requirements.txt has: pulumi-gpufleet[aws]" in ran.out
    assert (tmp_path / "requirements.txt").read_text() == "torch\n"
    options = yaml.safe_load((tmp_path / "Pulumi.yaml").read_text())["runtime"]["options"]
    assert options == {"toolchain": "pip", "virtualenv": sys.prefix}


@pytest.mark.slow
def test_a_checkout_of_the_project_runs_the_workflows_commands(gpufleet, tmp_path):
    written, stack = tmp_path / "written", GITLAB["variables"]["STACK"]
    assert {each["env"]["STACK"] for each in GITHUB.values()} == {f"${{{{ vars.STACK || '{stack}' }}}}"}
    assert gpufleet("init", written).status == 0
    assert (written / ".venv").samefile(sys.prefix)
    with Project(tmp_path / "runner", env={"STACK": stack, "PULUMI_PYTHON_CMD": ""}) as runner:
        runner.root = tmp_path / "checkout"
        for words in (["init"], ["add", "--all"], ["checkout-index", "--all", f"--prefix={runner.root}/"]):
            subprocess.run(["git", *words], cwd=written, check=True, capture_output=True)
        assert not os.path.lexists(runner.root / ".venv")
        assert (runner.root / "requirements.txt").read_text().startswith("pulumi-gpufleet")
        assert sys.prefix not in (runner.root / "Pulumi.yaml").read_text()
        (runner.root / ".venv").symlink_to(sys.prefix)  # in place of the install, which tests/packaging/ does
        runner.pulumi("stack", "init", stack)
        script = [
            'export PATH="$PWD/.venv/bin:$PATH"',
            GITHUB["preview"]["jobs"]["validate"]["steps"][-1]["run"],
            github_script("preview", "preview"),
            github_script("deploy", "up"),
            "gpufleet logs hello --follow",
        ]
        command = ["bash", "-eo", "pipefail", "-c", "\n".join(script)]
        done = subprocess.run(command, cwd=runner.root, env=runner.env, capture_output=True, text=True)
    assert done.returncode == 0 and "Hello from hello" in done.stdout, done.stdout + done.stderr
    assert "`hello`" in (runner.root / "cost.md").read_text()


@pytest.mark.slow
def test_the_demo_runs_a_sweep_from_one_deploy_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    stack_file = (ROOT / "stacks/Pulumi.local.yaml").read_bytes()
    done = subprocess.run(["scripts/demo"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("$ pulumi up") == 1
    for shown in (" queue ", "$ gpufleet status", "6 done", " deleted\n"):
        assert shown in done.stdout
    estimates = re.findall(r"^results/DARTS=\d+,SEED=\d/pi.txt:(.*)", done.stdout, re.MULTILINE)
    assert list(map(float, estimates)) == pytest.approx([3.14] * 6, abs=0.3)
    assert not (ROOT / ".demo").exists() and not list(tmp_path.iterdir())
    assert (ROOT / "stacks/Pulumi.local.yaml").read_bytes() == stack_file
