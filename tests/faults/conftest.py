from itertools import count

import pytest

from tests.clouds.conftest import backend, rig, started_rig  # noqa: F401
from tests.faults.world import World
from tests.rigs.cloud import write_catalog
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", LEFT_BY_FAILED_PROGRAMS)


@pytest.fixture
def new_world(rig, tmp_path):  # noqa: F811
    """Makes a World from a seed, in place of the last one."""
    catalog, numbers = write_catalog(tmp_path, rig), count()
    return lambda seed: World(rig, tmp_path / str(next(numbers)), catalog, seed)
