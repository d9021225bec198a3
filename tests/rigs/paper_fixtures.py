"""Fixtures that run a test on a PaperStack, once for a Deployment and once for a Scheduler."""

import pytest

from tests.rigs.paper_stack import MODES, PaperStack

only_a_deployment = pytest.mark.parametrize("mode", ["Deployment"])


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def stack(mode, tmp_path):
    return PaperStack(tmp_path, mode)
