"""Registers the clouds, and finds what each can do."""

from functools import cache
from importlib import import_module

from gpufleet.model.capabilities import Capabilities

# Each cloud's package, by the name that users write. Its module `capabilities` is only data, so any layer
# may read it. Its module `adapter` makes the calls.
CLOUDS = {
    "aws": "gpufleet.clouds.aws",
    "gcp": "gpufleet.clouds.gcp",
    "azure": "gpufleet.clouds.azure",
    "verda": "gpufleet.clouds.verda",
    "lambda": "gpufleet.clouds.lambdalabs",
    "runpod": "gpufleet.clouds.runpod",
}
DEFAULT_CLOUD = next(iter(CLOUDS))  # for examples, and wherever any cloud will do


@cache
def capabilities(backend: str) -> Capabilities:
    """Returns what the cloud of this name can do."""
    found: Capabilities = import_module(f"{CLOUDS[backend]}.capabilities").CAPABILITIES
    return found


def canonical(name: str) -> str:
    """Returns the name of the cloud that `name` is an alias of, or else `name`."""
    return next((cloud for cloud in CLOUDS if name in capabilities(cloud).aliases), name)


def identity_key(backend: str) -> str:
    """Returns the key that names the identity of the cloud's nodes, or "" if they can have none."""
    rule = capabilities(backend).identity
    return rule.key if rule else ""


def region_name(backend: str, written: str) -> str:
    """Returns a region that a user wrote, as its cloud spells it."""
    case = capabilities(backend).region_case if backend in CLOUDS else None
    return written.upper() if case == "upper" else written.lower() if case else written
