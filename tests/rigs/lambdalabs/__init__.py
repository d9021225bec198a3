"""An emulator of Lambda's API, after version 1.10.0 of its OpenAPI document."""

from tests.rigs.lambdalabs.rig import LambdaRig

__all__ = ["LambdaRig"]
