"""What Microsoft Azure can do."""

from gpufleet.model.capabilities import Capabilities

CAPABILITIES = Capabilities(
    catalog="azure",
    zones=True,
    spot=True,
    tokens=True,
    volumes="attached",
    clusters=True,
    reservations=True,
    networks=True,
    switches_off=True,
)
