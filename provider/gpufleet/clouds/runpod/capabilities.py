"""What Runpod can do."""

from gpufleet.model.capabilities import Capabilities, VolumeRule

CAPABILITIES = Capabilities(
    catalog="runpod",
    # Secure Cloud's data centres. Community Cloud's locations are countries, and may have no public address.
    catalog_locations=".+-.+",
    live_stock=True,
    containers=True,
    volumes="at-launch",
    region_case="upper",
    extra_boot_seconds=600,  # the image is pulled before SSH comes up
    title="Runpod",
    credentials="RUNPOD_API_KEY, or else ~/.runpod/config.toml",
    volume_rule=VolumeRule(min_gb=10, max_gb=4096, types=("STANDARD", "HIGH_PERFORMANCE"), multi_attach=True),
)
