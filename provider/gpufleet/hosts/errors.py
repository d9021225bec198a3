"""Why a host could not be used, by what the caller should do next."""

from gpufleet.errors import GpufleetError


class HostError(GpufleetError):
    """Its message names the host and the hop."""


class Unreachable(HostError):
    """No answer: refused, timed out, not in DNS, dropped, or out of the jump host's reach. It may pass."""


class KeyRefused(HostError):
    """The host answered, and took none of our keys."""


class HostKeyChanged(HostError):
    """The host showed another key than the one we know it by."""
