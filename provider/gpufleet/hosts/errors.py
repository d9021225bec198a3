"""The errors for a host that could not be used, one for each thing that the caller may do next."""

from gpufleet.errors import GpufleetError


class HostError(GpufleetError):
    """A failure to use a host. Its message names the host and the hop."""


class Unreachable(HostError):
    """The host gave no answer, which may pass.

    The connection was refused, timed out or dropped, the name is not in DNS, or the jump host cannot reach
    it.
    """


class NoSession(Unreachable):
    """The host allows no more sessions on this connection, and has run nothing. A new connection may do."""


class KeyRefused(HostError):
    """The host answered, and took none of our keys."""


class NoCommonAlgorithm(HostError):
    """The host answered, and offers none of the client's algorithms. Another client may have one."""


class HostKeyChanged(HostError):
    """The host showed another key than the one we know it by."""
