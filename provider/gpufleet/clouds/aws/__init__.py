"""AWS, over boto3."""

from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.aws.compute import AwsCompute
from gpufleet.clouds.aws.market import AwsMarket
from gpufleet.clouds.aws.storage import AwsStorage
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.cloud import Account


class AwsCloud(AwsMarket, AwsCompute, AwsStorage):
    pass


def connect(account: Account) -> Cloud:
    return AwsCloud(Api(account))
