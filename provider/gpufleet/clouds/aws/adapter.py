"""The adapter for AWS, over botocore."""

from gpufleet.clock import SYSTEM_CLOCK, Clock
from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.aws.checks import AwsChecks
from gpufleet.clouds.aws.compute import AwsCompute
from gpufleet.clouds.aws.market import AwsMarket
from gpufleet.clouds.aws.storage import AwsStorage
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.cloud import Account


class AwsCloud(AwsMarket, AwsCompute, AwsStorage, AwsChecks):
    """The `Cloud` protocol for one account. Its four parts share one `Api`."""

    def __init__(self, api: Api) -> None:
        self.api = api


def connect(account: Account, clock: Clock = SYSTEM_CLOCK) -> Cloud:
    """Returns the account's adapter, without making a call."""
    return AwsCloud(Api(account))
