import pytest

from tests.rigs.in_process_project import SkippingClock


@pytest.fixture
def backend():
    return "verda"


@pytest.fixture
def cloud(rig):
    rig.clock = SkippingClock()
    return rig.connect()
