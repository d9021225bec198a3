"""Finds a cloud's adapter by name, so that an SDK is imported only when its cloud is used."""

import importlib

from gpufleet.clock import SYSTEM_CLOCK, Clock
from gpufleet.clouds.defaults import with_defaults
from gpufleet.clouds.protocol import Cloud
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import CLOUDS
from gpufleet.model.cloud import Account


def connect(account: Account, clock: Clock = SYSTEM_CLOCK) -> Cloud:
    """Returns the account's cloud, which doesn't retry. It makes no call."""
    try:
        module = importlib.import_module(f"{CLOUDS[account.backend]}.adapter")
    except ImportError as error:
        raise GpufleetError(
            f"backends.{account.backend} needs its SDK ({error}). "
            f"Install it with: pip install 'pulumi-gpufleet[{account.backend}]'"
        ) from error
    return with_defaults(module.connect(account, clock), account.backend)
