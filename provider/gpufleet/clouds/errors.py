"""Cloud errors, named for the caller's next move. Adapters translate their SDK's errors once."""

from gpufleet.errors import GpufleetError


class CloudError(GpufleetError):
    """Stop. Raised as it is for what no adapter knows, since a machine may exist and be billing."""


class NoCapacity(CloudError):
    """Try elsewhere: sold out, not in this zone, a full subnet, a full or vanished reservation."""


class NoQuota(NoCapacity):
    """Try elsewhere, but not in another zone of this region."""


class Throttled(CloudError):
    """Wait, then make the same call."""


class OutcomeUnknown(CloudError):
    """A timeout, a lost reply or a server error. Look at what exists, or make the same call again."""


class TokenSpent(CloudError):
    """Launch again with a new token: this one has no live machine, and can make none."""


class InUse(CloudError):
    """Wait for what holds it, or for it to be ready, then make the same call."""


class AccessDenied(CloudError):
    """Stop at once. The message names the cloud, and says how to log in or what permission is missing."""
