"""The adapter for Azure, over Azure Resource Manager."""

from gpufleet.clock import SYSTEM_CLOCK, Clock
from gpufleet.clouds.azure.api import Api
from gpufleet.clouds.azure.checks import AzureChecks
from gpufleet.clouds.azure.compute import AzureCompute
from gpufleet.clouds.azure.market import AzureMarket
from gpufleet.clouds.azure.storage import AzureStorage
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.cloud import Account


class AzureCloud(AzureMarket, AzureCompute, AzureStorage, AzureChecks):
    """The `Cloud` protocol for one account. Its parts share one `Api`."""

    def __init__(self, api: Api) -> None:
        self.api = api


def connect(account: Account, clock: Clock = SYSTEM_CLOCK) -> Cloud:
    """Returns the account's adapter, without making a call."""
    return AzureCloud(Api(account))
