import pytest

from tests.rigs.memory_cloud import MemoryCloud


@pytest.fixture
def cloud():
    return MemoryCloud()
