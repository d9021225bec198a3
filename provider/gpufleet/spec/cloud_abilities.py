"""Says what an entry asks for that its clouds can't do."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.model.capabilities import Capabilities
from gpufleet.spec.diagnostics import ANY_REGION, Diagnostic, format_value


class Ask(NamedTuple):
    """A key whose value only some clouds can honour."""

    key: str
    value: object  # as written, or None where the entry doesn't ask for it
    thing: str  # what a cloud must have
    is_able: Callable[[Capabilities], object]
    fix: str = "Remove it"


def rents_vms(cloud: Capabilities) -> bool:
    """Returns whether the cloud's machines are VMs, and not containers."""
    return not cloud.containers


def refusals(asks: Sequence[Ask], clouds: Collection[str]) -> Iterator[Diagnostic]:
    """Yields an error for each ask that none of the clouds can honour."""
    for ask in asks:
        if (
            ask.value not in (None, (), {})
            and clouds
            and not any(ask.is_able(capabilities(cloud)) for cloud in clouds)
        ):
            lack = f"{_listed(clouds, 'and')} {'has' if len(clouds) == 1 else 'have'} no {ask.thing}"
            able = [cloud for cloud in CLOUDS if ask.is_able(capabilities(cloud))]
            elsewhere = f", or use {_listed(able, 'or')}" if able else ""
            yield Diagnostic(
                ask.key, f"{_shown(ask.value)} can't be used, since {lack}. {ask.fix}{elsewhere}."
            )


def _listed(names: Collection[str], conjunction: str) -> str:
    *first, last = names
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _shown(value: object) -> str:
    """Returns a value as a message quotes it. A list or a map is quoted by its first item."""
    if isinstance(value, dict):
        name, item = next(iter(value.items()))
        return format_value(name if name != ANY_REGION else item) if isinstance(item, str) else "a map"
    return format_value(value[0] if isinstance(value, tuple) else value)
