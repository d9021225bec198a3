import pytest

from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS
from tests.rigs.paper_stack import MODES, PaperStack


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", LEFT_BY_FAILED_PROGRAMS)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def stack(mode, tmp_path):
    return PaperStack(tmp_path, mode)
