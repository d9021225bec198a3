import pytest

from tests.capacity.memory import MemoryCloud


@pytest.fixture
def cloud():
    return MemoryCloud()
