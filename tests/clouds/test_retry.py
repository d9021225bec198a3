import pytest

from gpufleet.clouds.errors import AccessDenied, CloudError, InUse, OutcomeUnknown, Throttled
from tests.rigs.memory_cloud import MemoryCloud


@pytest.fixture
def cloud():
    return MemoryCloud()


@pytest.mark.parametrize(
    ("error", "also", "least", "most"),
    [
        (Throttled(), (), 120, 120),
        (OutcomeUnknown(), (), 20, 35),
        (OutcomeUnknown(), (CloudError,), 120, 120),
        (InUse(), (), 0, 0),
        (InUse(), (InUse,), 120, 120),
        (AccessDenied(), (CloudError,), 0, 0),
    ],
)
def test_how_long_each_error_is_borne(cloud, error, also, least, most):
    cloud.always["regions"] = error
    with pytest.raises(type(error)):
        cloud.wrapped.retrying(*also).regions()
    assert least - 0.01 <= cloud.clock.elapsed <= most + 0.01
