"""The forms and diagnostics of `utilization_policy`."""

import pytest

from gpufleet.convert.programs import programs_of
from gpufleet.model.gpu_use import UtilizationPolicy
from gpufleet.spec import UNKNOWN
from tests.spec.stacks import errors, stack, with_job


def policy(level=10, window="30m", **keys):
    return {"utilization_policy": {"min_gpu_utilization": level, "time_window": window}, **keys}


@pytest.mark.parametrize(
    ("keys", "read"),
    [
        (policy(), UtilizationPolicy(10, 1800)),
        (policy("100 %", 300.0), UtilizationPolicy(100, 300)),
        (policy(1.0, "1d 12h"), UtilizationPolicy(1, 129600)),
        (policy(UNKNOWN), None),
        *(({"utilization_policy": off}, None) for off in (False, "off", None)),
    ],
)
def test_forms(keys, read):
    spec = stack(**with_job(**keys))
    assert (programs_of(spec, {}, ".")["j"].utilization_policy, spec.warnings) == (read, [])


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        (policy(0.1), ".min_gpu_utilization: 0.1 is not a percentage. Write a whole number from 0 to 100"),
        (policy(101), ".min_gpu_utilization: 101 is not a percentage"),
        (policy(True), ".min_gpu_utilization: true is not a percentage"),
        (policy(window=30), ".time_window: 30 is only 30 s, too short to judge a job by. Write 5m or more"),
        (policy(window="299s"), '.time_window: "299s" is only 299 s'),
        (policy(window="off"), '.time_window: "off" is not a duration'),
        (policy(window=None), ".time_window: is required"),
        ({"utilization_policy": True}, ": true is not allowed here. Write off, or {min_gpu_utilization: 10,"),
        (policy(restart="always"), ": would end a job that has restart: always. Remove one of the two."),
    ],
)
def test_errors(keys, start):
    [error] = errors(**with_job(**keys))
    assert error.startswith(f"jobs.j.utilization_policy{start}"), error


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        (policy(0), "no reading is below a min_gpu_utilization of 0"),
        (policy(resources={"gpu": 0}), "the job asks for no GPU"),
        (policy(resources={"gpu": "tt:1"}), "Tenstorrent's devices give no reading"),
    ],
)
def test_a_policy_that_could_never_act_gets_a_warning(keys, why):
    [warning] = stack(**with_job(**keys)).warnings
    assert warning.startswith(f"jobs.j.utilization_policy: never ends the job, since {why}"), warning
