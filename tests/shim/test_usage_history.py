"""The history of a task's GPUs, the policy's decision, and the readings in the vendors' output."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.shim import usage_parsers
from gpufleet.shim.usage_history import EMPTY, Reading, gpu_usage, mean, underused_gpu, with_sample

POLICY = {"min_percent": 10, "window_seconds": 300}


def sampled(*percents, history=EMPTY, start=0, attempt="first"):
    """Returns the history after samples that are 10 s apart. Each is GPU 0's, or a tuple for several GPUs."""
    for number, sample in enumerate(percents):
        readings = dict(
            enumerate(Reading(p, 500) for p in (sample if isinstance(sample, tuple) else [sample]))
        )
        history = with_sample(history, attempt, readings, start + 10 * number)
    return history


@pytest.mark.parametrize(
    ("percents", "gpu"),
    [
        ([9] * 31, 0),
        ([9] * 30, None),
        ([10] * 31, None),
        ([100, *[0] * 30], None),
        ([100, *[0] * 31], 0),
        ([*[0] * 30, 10, *[0] * 30], None),
        ([*[0] * 30, None, *[0] * 30], None),
        ([None] * 100, None),
        ([(90, None, 3)] * 31, 2),
        ([(0, 50), (50, 0)] * 31, None),
    ],
)
def test_the_policy_needs_one_gpu_known_to_be_below_its_level_for_the_whole_window(percents, gpu):
    assert underused_gpu(sampled(*percents), POLICY) == gpu


@pytest.mark.parametrize(
    ("start", "attempt", "gpu"),
    [(220, "first", 0), (240, "first", None), (100, "first", None), (210, "second", None)],
    ids=["an upgrade", "a gap", "a clock that went back", "a retry or a reboot"],
)
def test_a_window_is_of_one_attempt_and_has_no_gap(start, attempt, gpu):
    history = sampled(*[0] * 21, history=sampled(*[0] * 21), start=start, attempt=attempt)
    assert underused_gpu(history, POLICY) == gpu


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.sampled_from([None, 0, 0, 1, 5, 5, 50, 100]), min_size=1),
    st.integers(0, 100),
    st.integers(0, 6),
)
def test_any_policy_is_judged_as_if_every_sample_had_been_kept(percents, level, steps):
    window = percents[-steps - 1 :]
    is_below = len(window) > steps and all(percent is not None and percent < level for percent in window)
    found = underused_gpu(sampled(*percents), {"min_percent": level, "window_seconds": steps * 10})
    assert found == (0 if is_below else None)


def test_a_long_run_keeps_a_small_history_with_an_exact_mean():
    percents = [*range(100, -1, -1), None] * 20 + [*range(100, 0, -1)] + [0] * 1000
    history, known = sampled(*percents), [percent for percent in percents if percent is not None]
    assert len(json.dumps(history)) < 3000
    assert mean(history) == round(sum(known) / len(known), 2)
    assert gpu_usage(history, "first", 0, 10 * len(percents))["unused_seconds"] == 9990


def test_the_mean_is_of_the_known_samples_of_all_gpus_and_attempts():
    assert mean(sampled(None, (None, None))) is None
    assert mean(sampled((30, None), history=sampled((90, 60)), attempt="second")) == 60


def test_the_report_has_the_last_sample_only_while_it_is_fresh():
    history = sampled(*[80, 100] * 3, *[None] * 6, *[0] * 6)
    usage = {"gpu": 0, "percent": 0, "memory_mib": 500, "trend": [90, None, 0], "unused_seconds": 50}
    assert gpu_usage(history, "first", 0, 175) == usage
    assert gpu_usage(history, "first", 0, 235) == {"gpu": 0, "trend": [90, None, 0, None]}
    assert (
        gpu_usage(history, "second", 0, 175) == gpu_usage(history, "first", 0, 900) == {"gpu": 0, "trend": []}
    )


AMD = [
    {
        "gpu": 0,
        "usage": {"gfx_activity": {"value": 0, "unit": "%"}, "umc_activity": {"value": 7, "unit": "%"}},
        "mem_usage": {
            "total_vram": {"value": 196592, "unit": "MB"},
            "used_vram": {"value": 283, "unit": "MB"},
        },
    },
    {"gpu": 1, "usage": {"gfx_activity": "55 %"}, "mem_usage": {"used_vram": "900 MB"}},
    {"gpu": 2, "usage": {"gfx_activity": "N/A"}, "mem_usage": "N/A"},
    {"gpu": 3, "usage": {"gfx_activity": {"value": 65535, "unit": "%"}}},
]
TPU = """\
TPU Runtime Utilization
┃ Chip ┃ HBM usage             ┃ Duty cycle ┃
│ 0    │ 1.50 GiB / 31.25 GiB  │    100.00% │
│ 1    │ 0.25 GiB / 31.25 GiB  │            │
│ 2    │ 0.25 GiB / 31.25 GiB  │     50.00% │
TensorCore Utilization
│ 0    │                 13.60%│
"""


def test_a_table_gives_each_gpus_reading_and_a_placeholder_is_unknown():
    text = """\
0, GPU-a, 97, 70000
Unable to determine the device handle for GPU1: 0000:3B:00.0: Unknown Error
2, GPU-c, [N/A], 87
3, GPU-d, 0, [Insufficient Permissions]
4, GPU-e, 5"""
    readings = usage_parsers.table(text)
    assert [readings.get(f"GPU-{name}") for name in "acde"] == [(97, 70000), (None, 87), (0, None), None]
    assert [readings.get(index) for index in range(3)] == [(97, 70000), None, (None, 87)]


def test_a_uuid_that_two_gpus_give_has_no_reading():
    readings = usage_parsers.table("0, GPU-a, 97, 70000\n1, GPU-a, 0, 1\n2, GPU-c, 5, 1")
    assert (readings["GPU-a"], readings["GPU-c"]) == ((None, None), (5, 1))


@pytest.mark.parametrize(("second", "percent"), [({"value": 0, "unit": "%"}, None), ("N/A", 8)])
def test_a_partition_of_an_amd_card_does_not_get_the_whole_cards_activity(second, percent):
    engines = {"xcp_0": [{"value": 16, "unit": "%"}, "N/A"], "xcp_1": [second, "N/A"]}
    entry = {"gpu": 0, "usage": {"gfx_activity": {"value": 8, "unit": "%"}, "gfx_busy_inst": engines}}
    assert usage_parsers.amd(json.dumps([entry]))[0].percent == percent


@pytest.mark.parametrize("document", [AMD, {"gpu_data": AMD}], ids=["ROCm 6", "ROCm 7"])
def test_amds_readings(document):
    readings = usage_parsers.amd("WARNING: User is missing the following groups\n" + json.dumps(document))
    assert readings == {0: (0, 283), 1: (55, 900), 2: (None, None), 3: (None, None)}


def test_a_hosts_tpu_chips_have_one_reading():
    assert usage_parsers.tpu_info(TPU) == {0: (75, 2048)}
    assert usage_parsers.tpu_info("TPU Runtime Utilization\n│ 0 │ N/A │ N/A │\n") == {}


@pytest.mark.parametrize("parse", [usage_parsers.table, usage_parsers.amd, usage_parsers.tpu_info])
@pytest.mark.parametrize("text", ["", "Failed to initialize NVML: Unknown Error", "[{", "[[], 3]", ",,,\0"])
def test_an_error_or_garbage_gives_no_reading(parse, text):
    assert parse(text) == {}
