"""Google Cloud: Compute Engine VMs and disks, and single-host Cloud TPUs."""

from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.compute import GcpCompute
from gpufleet.clouds.gcp.market import GcpMarket
from gpufleet.clouds.gcp.storage import GcpStorage
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.cloud import Account


class GcpCloud(GcpMarket, GcpCompute, GcpStorage):
    def __init__(self, account: Account, api: Api) -> None:
        GcpMarket.__init__(self, account, api)
        GcpCompute.__init__(self, account, api)
        GcpStorage.__init__(self, api)


def connect(account: Account) -> Cloud:
    return GcpCloud(account, Api(account.options.get("project")))
