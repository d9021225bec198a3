"""What Verda can do."""

from gpufleet.model.capabilities import Capabilities, TagRule, VolumeRule

CAPABILITIES = Capabilities(
    catalog="verda",
    region_case="upper",
    live_stock=True,
    aliases=("datacrunch",),
    spot=True,
    # Verda allows 10 tags, of which 4 are ours, and puts their names in lower case.
    tags=TagRule(
        r"[a-z0-9][a-z0-9_.:-]{0,62}",
        127,
        "Keep the name to 63 lower-case letters, digits and _.:-, and the value to 127 characters",
        count=6,
    ),
    volumes="at-launch",
    volume_rule=VolumeRule(min_gb=50, types=("NVMe", "HDD"), tags=True, known_by_size=True),
    title="Verda",
    credentials="VERDA_CLIENT_ID and VERDA_CLIENT_SECRET, or else ~/.verda/credentials",
)
