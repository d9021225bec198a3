import pytest


@pytest.fixture
def backend():
    return "runpod"


@pytest.fixture(autouse=True)
def within_the_spec(rig):
    yield
    rig.check_spec()
