"""Fixtures for tests that drive the real engine. Operations take seconds, so each test is a whole story."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.rigs.aws import AwsRig
from tests.rigs.cloud import write_catalog
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.engine import Project


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def enter():
    """Enters a context manager for the length of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def project(tmp_path, enter):
    return enter(Project(tmp_path / "stack"))


@pytest.fixture
def aws(enter):
    return enter(AwsRig())


@pytest.fixture
def aws_hosts(aws, tmp_path, enter):
    return enter(CloudHosts(aws, tmp_path / "machines"))


@pytest.fixture
def cloud_project(tmp_path, enter):
    """Makes a project whose backends are these emulators."""

    def make(*rigs, name="stack", **config):
        backends = {rig.backend: rig.backend_config() for rig in rigs}
        catalog = write_catalog(tmp_path / "catalog", *rigs)
        env = {key: value for rig in rigs for key, value in rig.env().items()}
        return enter(Project(tmp_path / name, {"backends": backends, "catalog": catalog, **config}, env=env))

    return make
