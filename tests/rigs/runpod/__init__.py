"""A stateful emulator of Runpod's REST API v2."""

from tests.rigs.runpod.rig import RunpodRig

__all__ = ["RunpodRig"]
