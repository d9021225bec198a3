"""Real installs outside the checkout. With no network, they resolve against a folder of wheels."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.engine.stories import SMALL, text_of
from tests.rigs.aws import AwsRig
from tests.rigs.cloud import write_catalog
from tests.rigs.engine import STACK, Project

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".tools/wheels"
PACKAGES = ("provider/gpufleet", "components/pulumi_gpufleet")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (WHEELS / ".for").exists(), reason="needs scripts/prepare-test-tools"),
]


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def uv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uv")
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    env |= {"UV_CACHE_DIR": str(folder / "cache"), "UV_NO_CONFIG": "1", "UV_PYTHON_DOWNLOADS": "never"}
    offline = ("--no-index", "--find-links", WHEELS)
    return lambda *args: run(Path(sys.executable).with_name("uv"), *args, *offline, cwd=folder, env=env)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tree as git would commit it. This works in an export with no history too."""
    folder = tmp_path_factory.mktemp("repository")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run(*git, "init", folder)
    run(*git, "--git-dir", folder / ".git", "--work-tree", ROOT, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--message", "The tree", cwd=folder)
    run(*git, "checkout", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(uv, repository, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, repository)
    return folder


@pytest.fixture
def project(tmp_path):
    """A project with a .venv of its own, as a user's has."""
    env = {"PULUMI_PYTHON_CMD": "", "PYTHONPATH": ""}
    with Project(tmp_path / "user", env=env) as project:
        runtime = "runtime: {name: python, options: {virtualenv: .venv}}"
        (project.root / "Pulumi.yaml").write_text(f"name: mine\n{runtime}\n")
        run(sys.executable, "-m", "venv", "--without-pip", project.root / ".venv")
        yield project


def install(uv, project, requirement):
    uv("pip", "install", "--python", project.root / ".venv", "pip", requirement)
    return next(project.root.glob(".venv/lib/python*/site-packages"))


def test_the_sdist_holds_the_packages_and_little_else(dist, repository):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = set(run("git", "ls-files", *PACKAGES, cwd=repository).stdout.splitlines())
    assert names == sources | {".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


def test_a_wheel_runs_a_local_stack_and_asks_for_an_extra_for_a_cloud(uv, dist, project):
    packages = install(uv, project, next(dist.glob("*.whl")))
    assert (packages / "gpufleet/py.typed").exists() and (packages / "pulumi_gpufleet/py.typed").exists()
    sdks = ("boto*", "azure", "google/cloud/compute*", "google/cloud/tpu*", "pulumi_aws", "pulumi_gcp")
    assert [path for pattern in (*sdks, "pulumi_azure_native") for path in packages.glob(pattern)] == []

    out = project.folder / "out"
    job = {"commands": [f'echo "$DSTACK_RUN_NAME ran" > {out}'], "resources": SMALL}
    project.config = {"fleets": {"here": {"local": True}}, "jobs": {"hello": job}}
    project.up()
    assert text_of(out) == "hello ran\n"
    assert str(ROOT) not in str(project.state), "the checkout's copy of the package was used"
    plan = run(".venv/bin/gpufleet", "plan", f"Pulumi.{STACK}.yaml", cwd=project.root, env=project.env)
    assert "Jobs: 1 assigned" in plan.stdout
    project.destroy()
    assert not (project.home / ".gpufleet").exists()

    catalog = write_catalog(project.folder / "catalog", AwsRig())
    project.config = {"backends": {"aws": {}}, "catalog": catalog, "fleets": {"pool": {"nodes": 1}}}
    assert "pip install 'pulumi-gpufleet[aws]'" in project.preview(fails=True).text


def test_from_a_git_url_the_project_that_init_writes_deploys_as_written(uv, repository, project):
    install(uv, project, f"pulumi-gpufleet @ git+{repository.as_uri()}")
    command = project.root / ".venv/bin/gpufleet"
    project.root = project.folder / "first fleet"
    del project.env["PULUMI_PYTHON_CMD"]
    run(command, "init", project.root, env=project.env)
    commit = run("git", "rev-parse", "HEAD", cwd=repository).stdout
    requirement = f"pulumi-gpufleet @ git+{repository.as_uri()}@{commit}"
    assert (project.root / "requirements.txt").read_text() == requirement
    project.pulumi("stack", "init", STACK)

    def gpufleet(*args, status=0):
        return run(command, *args, status=status, cwd=project.root, env=project.env, input="")

    assert "Jobs: 1 assigned" in gpufleet("plan", f"Pulumi.{STACK}.yaml").stdout
    assert "Run `pulumi up`" in gpufleet("status", status=1).stderr
    assert "Traceback" not in project.pulumi("up", "--yes", "--skip-preview")
    state = project.folder / f"state/.pulumi/stacks/first-fleet/{STACK}.json"
    assert str(ROOT) not in state.read_text(), "the checkout's copy of the package was used"
    assert gpufleet("logs", "hello", "-f").stdout.startswith("Hello from hello")
    assert gpufleet("ssh", "here-0", "--", "pwd").stdout == f"{project.home}\n"
    assert "Traceback" not in project.pulumi("destroy", "--yes", "--skip-preview")
    assert not (project.home / ".gpufleet").exists()
