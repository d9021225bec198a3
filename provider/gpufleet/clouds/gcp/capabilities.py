"""What Google Cloud can do."""

from gpufleet.model.capabilities import Capabilities

CAPABILITIES = Capabilities(
    catalog="gcp",
    catalog_flags=frozenset({"gcp-a4", "gcp-g4", "gcp-dws-calendar-mode"}),
    catalog_zones=True,
    zones=True,
    spot=True,
    tokens=True,
    volumes="attached",
    clusters=True,
    reservations=True,
    networks=True,
    switches_off=True,
)
