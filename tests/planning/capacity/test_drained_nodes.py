"""What keeps a drained cloud node besides the tasks of its own shim."""

from dataclasses import replace

import pytest

from gpufleet.model.gpu_use import OutsideProcess
from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.tasks import HostReport
from gpufleet.planning.capacity.draining import other_uses


@pytest.mark.parametrize(
    "use", [{"has_login": True}, {"foreign_gpus": (0,)}, {"outside_processes": (OutsideProcess(0, 7, 9000),)}]
)
def test_any_other_use_counts(use):
    empty = HostReport(HostFacts(Shape(1, 1024)), 0.0)
    assert (other_uses(empty), len(other_uses(replace(empty, **use)))) == ([], 1)
