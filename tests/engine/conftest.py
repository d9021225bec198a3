"""Fixtures for stories: tests that take a stack through several operations.

A story runs on the in-process engine, unless it depends on Pulumi itself and is marked `real_engine`.
REAL_ENGINE=1 runs them all on the real one.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.rigs.aws import AwsRig
from tests.rigs.azure import AzureRig
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.engine import PROGRAM, Project
from tests.rigs.gcp import GcpRig
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS, InProcessProject
from tests.rigs.paper_fixtures import mode, stack  # noqa: F401


def pytest_configure(config):
    config.addinivalue_line("markers", "real_engine: depends on Pulumi itself")
    config.addinivalue_line("filterwarnings", LEFT_BY_FAILED_PROGRAMS)


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def enter():
    """Enters a context manager for the length of the test."""
    with ExitStack() as exits:
        yield exits.enter_context


@pytest.fixture
def new_project(request, tmp_path, enter):
    """Makes a project on the story's engine."""
    real = request.node.get_closest_marker("real_engine") or os.environ.get("REAL_ENGINE")

    def make(name="stack", config=None, **options):
        return enter((Project if real else InProcessProject)(tmp_path / name, config, **options))

    return make


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture
def aws(enter):
    return enter(AwsRig())


@pytest.fixture
def gcp(enter):
    return enter(GcpRig())


@pytest.fixture
def azure(enter):
    return enter(AzureRig())


@pytest.fixture
def aws_hosts(aws, tmp_path, enter):
    return enter(CloudHosts(aws, tmp_path / "machines"))


@pytest.fixture
def cloud_project(new_project, tmp_path):
    """Makes a project whose backends are these emulators."""

    def make(*rigs, name="stack", program=PROGRAM, **config):
        backends = {rig.backend: rig.backend_config() for rig in rigs}
        catalog = write_catalog(tmp_path / "catalog", *rigs)
        env = {key: value for rig in rigs for key, value in rig.env().items()}
        return new_project(
            name, {"backends": backends, "catalog": catalog, **config}, env=env, program=program
        )

    return make
