"""Cloud errors, named for the caller's next move. Adapters translate their SDK's errors once."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpufleet.errors import GpufleetError


class CloudError(GpufleetError):
    """A failure of a cloud. Raised as it is, it stops the operation, since a machine may be billing."""


class NoCapacity(CloudError):
    """Sold out, not in this zone, a full subnet, or a full or vanished reservation. Try elsewhere."""


class OfferRefused(NoCapacity):
    """The offer would fail in the same way in each of its zones. Try another."""


class NoQuota(OfferRefused):
    """The account's quota is used up. Try elsewhere, but not in another zone of this region."""


class Throttled(CloudError):
    """The cloud limits our calls. Wait, then make the same call."""


class OutcomeUnknown(CloudError):
    """A timeout, a lost reply or a server error. Look at what exists, or make the same call again."""


class TokenSpent(CloudError):
    """The launch token has no live machine, and can make none. Launch again with a new one."""


class InUse(CloudError):
    """Something holds the thing, or it is not ready. Wait, then make the same call."""


class AccessDenied(CloudError):
    """The login or a permission is missing, and the message says which and where. Stop at once."""


@contextmanager
def before_purchase() -> Iterator[None]:
    """Wraps the calls that a launch makes before it asks for a machine. After those, it is safe to repeat."""
    try:
        yield
    except OutcomeUnknown as error:
        raise Throttled(str(error)) from error
