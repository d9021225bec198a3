from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS
from tests.rigs.paper_fixtures import mode, stack  # noqa: F401


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", LEFT_BY_FAILED_PROGRAMS)
