"""A stateful Azure Resource Manager and login service, for the real SDK clients and credential."""

from tests.rigs.azure.rig import AzureRig

__all__ = ["AzureRig"]
