"""The keys that fleets and jobs share: which machines will do, and when to try again."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from gpufleet.model.backends import CLOUDS
from gpufleet.spec import parsers
from gpufleet.spec.backends import BackendName, unsupported_backend_advice
from gpufleet.spec.base import Section, key
from gpufleet.spec.diagnostics import Diagnostic, format_value
from gpufleet.spec.parsers import MANY, OR_ONE, Duration, Name, Price, Words, choice
from gpufleet.spec.resources import ResourcesSpec

_InstanceType = Annotated[str, parsers.form(parsers.pattern_parser(*parsers.INSTANCE_TYPE), parsers.NUMERIC)]

_EVENTS = ("no-capacity", "interruption", "error")
_Event = Annotated[Literal["no-capacity", "interruption", "error"], choice(*_EVENTS)]
_SpotPolicy = Annotated[Literal["spot", "on-demand", "auto"], choice("spot", "on-demand", "auto")]


class RetrySpec(Section):
    """The value of `retry`."""

    short_forms = ("boolean", "string")

    on_events: Annotated[tuple[_Event, ...], OR_ONE, MANY] = key(
        "Any of `no-capacity`, `interruption` and `error`.", _EVENTS, "all"
    )
    duration: Duration = key("How long to keep trying.", 3600, "1h")

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        if not parsers.as_flag(value):
            raise ValueError("is not allowed here. Write true, false or {on_events: [error], duration: 1h}.")
        return {}


_Retry = Annotated[RetrySpec | None, BeforeValidator(lambda v: None if parsers.as_flag(v) is False else v)]


class ProvisioningSpec(Section):
    """The keys that a fleet and a job both have."""

    usable_backends: ClassVar[tuple[str, ...]] = ()  # besides the clouds

    name: Name | None = key("Needed only in a file of its own. In a stack, the key is the name.")
    renamed_from: Name | None = key("Its former name. A fleet then keeps its nodes, and a job its run.")
    resources: ResourcesSpec | None = key("What a machine must have.")
    backends: Annotated[tuple[BackendName, ...], OR_ONE, MANY] | None = key(
        "Allowed backends.", written="any"
    )
    regions: Words | None = key("Allowed regions.", written="any")
    availability_zones: Words | None = key("Allowed zones.", written="any")
    instance_types: Annotated[tuple[_InstanceType, ...], OR_ONE, MANY] | None = key(
        "Allowed instance types.", written="any"
    )
    reservation: Words | None = key("A capacity reservation, or a list that is filled in order.")
    spot_policy: _SpotPolicy | None = key(
        "`spot`, `on-demand` or `auto`.", written="`on-demand`; a job takes its fleet's"
    )
    max_price: Price | None = key("The most to pay for one machine, in dollars an hour.")
    retry: _Retry = key("`true`, `false` or a map.", written=False)

    @property
    def supported_backends(self) -> tuple[str, ...] | None:
        """Returns `backends` without those that only dstack has."""
        if self.backends is None:
            return None
        return tuple(
            name for name in dict.fromkeys(self.backends) if name in (*CLOUDS, *self.usable_backends)
        )

    def diagnostics(self, written: Mapping[str, Any]) -> Iterator[Diagnostic]:
        yield from super().diagnostics(written)
        if self.resources:
            yield from self.resources.gpu_warnings()
        supported = self.supported_backends or ()
        for name in self.backends or ():
            if name not in supported:
                advice = "The others are used." if supported else unsupported_backend_advice()
                text = f"{format_value(name)} is a backend that gpufleet does not support here. {advice}"
                yield Diagnostic("backends", text, fatal=not supported)
        if self.reservation == ():
            yield Diagnostic("reservation", "is an empty list. Name a reservation, or remove the key.")
        if self.reservation and self.spot_policy == "spot":
            yield Diagnostic(
                "spot_policy", '"spot" cannot be used with a reservation. Remove one of the two.'
            )
        if self.retry and not self.retry.on_events:
            yield Diagnostic("retry.on_events", "is an empty list. Name an event, or write retry: false.")
