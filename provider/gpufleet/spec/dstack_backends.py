"""The names of dstack's backends. A filter may hold any of them, whether or not gpufleet has that cloud."""

DSTACK_BACKENDS = (
    "amddevcloud", "aws", "azure", "cloudrift", "crusoe", "cudo", "datacrunch", "daytona", "digitalocean",
    "dstack", "gcp", "hotaisle", "jarvislabs", "kubernetes", "lambda", "lium", "nebius", "oci", "runpod",
    "seeweb", "slurm", "tensordock", "vastai", "verda", "vultr",
)  # fmt: skip
