"""What Lambda can do."""

from gpufleet.model.capabilities import Capabilities, TagRule

CAPABILITIES = Capabilities(
    title="Lambda",
    credentials="LAMBDA_API_KEY, or else ~/.lambda_cloud/lambda_keys",
    catalog="lambdalabs",
    catalog_flags=frozenset({"lambda-arm"}),
    catalog_gb_per_gib=1.074,
    region_case="lower",
    fixed_disks=True,
    live_stock=True,
    launch_seconds=12,
    extra_boot_seconds=1200,  # one with eight GPUs can take a quarter of an hour
    tags=TagRule(
        r"(?!lambda-ai-)[a-z][a-z0-9:-]{1,54}",
        128,
        "Use a name of 2 to 55 lower-case letters, digits, hyphens and colons that starts with a letter and "
        "not with lambda-ai-, and a value of up to 128 characters",
    ),
)
