"""Azure, through Azure Resource Manager."""

from gpufleet.clouds.azure.api import Arm
from gpufleet.clouds.azure.aux_resources import AuxResources
from gpufleet.clouds.azure.launch import Launches
from gpufleet.clouds.azure.storage import Disks
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.cloud import Account


class Azure(Launches, AuxResources, Disks):
    """The parts of the protocol, around one connection."""


def connect(account: Account) -> Cloud:
    return Azure(Arm(account))
