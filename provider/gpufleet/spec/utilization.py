"""The model of a job's `utilization_policy`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from gpufleet.spec import parsers
from gpufleet.spec.base import Section, key
from gpufleet.spec.diagnostics import Diagnostic, warning
from gpufleet.spec.resources import ResourcesSpec

_SHORTEST_WINDOW = 300


def _percent(value: Any) -> int:
    try:
        return parsers.integer(value.strip().removesuffix("%") if isinstance(value, str) else value, 0, 100)
    except ValueError:
        raise ValueError("is not a percentage. Write a whole number from 0 to 100, such as 10.") from None


def _window(value: Any) -> int:
    seconds = parsers.duration(value)
    if seconds < _SHORTEST_WINDOW:
        raise ValueError(f"is only {seconds} s, too short to judge a job by. Write 5m or more, such as 30m.")
    return seconds


class UtilizationPolicySpec(Section):
    """The value of `utilization_policy`."""

    short_forms = ("boolean", "string")  # for `off`

    min_gpu_utilization: Annotated[int, parsers.form(_percent)] = key("The level, in percent: 0 to 100.", ...)
    time_window: Annotated[int, parsers.form(_window)] = key(
        "For how long one GPU must stay below it: `5m` or more.", ...
    )

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        raise ValueError("is not allowed here. Write off, or {min_gpu_utilization: 10, time_window: 30m}.")

    def futility_warnings(self, resources: ResourcesSpec | None) -> Iterator[Diagnostic]:
        """Yields a warning if the policy could never end a job with these resources."""
        gpu = resources and resources.gpu
        if self.min_gpu_utilization == 0:
            why = "no reading is below a min_gpu_utilization of 0. Write 1 for a GPU that is not used at all."
        elif gpu and gpu.count.max == 0:
            why = "the job asks for no GPU. Remove it, or use max_duration."
        elif gpu and gpu.vendor == "tenstorrent":
            why = "Tenstorrent's devices give no reading. Remove it, or use max_duration."
        else:
            return
        yield warning("utilization_policy", f"never ends the job, since {why}")


UtilizationPolicyOrOff = Annotated[
    UtilizationPolicySpec | None,
    BeforeValidator(lambda value: None if parsers.as_flag(value) is False else value),
]
