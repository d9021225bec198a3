"""Compute Engine and Cloud TPU, as a stateful server that Google's own clients talk to."""

from tests.rigs.gcp.rig import GcpRig

__all__ = ["GcpRig"]
