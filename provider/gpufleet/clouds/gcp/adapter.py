"""The adapter for Google Cloud: Compute Engine VMs and disks, and single-host Cloud TPUs."""

from gpufleet.clock import SYSTEM_CLOCK, Clock
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.checks import GcpChecks
from gpufleet.clouds.gcp.compute import GcpCompute
from gpufleet.clouds.gcp.market import GcpMarket
from gpufleet.clouds.gcp.storage import GcpStorage
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.cloud import Account


class GcpCloud(GcpMarket, GcpCompute, GcpStorage, GcpChecks):
    """The `Cloud` protocol for one account. Its four parts share one `Api`."""

    def __init__(self, api: Api) -> None:
        self.api = api


def connect(account: Account, clock: Clock = SYSTEM_CLOCK) -> Cloud:
    """Returns the account's adapter, without making a call."""
    return GcpCloud(Api(account))
