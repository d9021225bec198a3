"""Tells what a cloud can do, so that a test is collected only for the clouds that it is about.

    @pytest.mark.needs("Power", "spot", volumes="attached")

A name is a protocol that the adapter has, or a capability that is set. A keyword is a capability's value.
"""

from functools import cache

from gpufleet.clouds import protocol
from gpufleet.model.backends import capabilities
from tests.rigs.cloud import rig_class

# The calls of each protocol, by its name.
PROTOCOLS = {
    base.__name__: [name for name in vars(base) if not name.startswith("_")]
    for base in protocol.Cloud.__bases__
    if base.__module__ == protocol.__name__
}


def has(backend, *names, **values):
    able = capabilities(backend)
    return all(getattr(able, name) == value for name, value in values.items()) and all(
        name in protocols(backend) if name in PROTOCOLS else getattr(able, name) for name in names
    )


@cache
def protocols(backend):
    """Returns the names of the protocols of which the adapter has any call."""
    adapter = rig_class(backend)().connect()._adapter
    return {name for name, calls in PROTOCOLS.items() if any(hasattr(adapter, call) for call in calls)}
