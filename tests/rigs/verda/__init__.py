"""A stateful Verda, after its Python and Go SDKs and other projects' reports of its API."""

from tests.rigs.verda.rig import VerdaRig

__all__ = ["VerdaRig"]
