"""Finds a cloud's adapter by name, so that an SDK is imported only when its cloud is used."""

import importlib

from gpufleet.clouds.protocol import Cloud
from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Account


def connect(account: Account) -> Cloud:
    """Returns the account's adapter, which doesn't retry. It makes no call."""
    try:
        adapter = importlib.import_module(f"gpufleet.clouds.{account.backend}")
    except ImportError as error:
        raise GpufleetError(
            f"backends.{account.backend} needs its SDK ({error}). "
            f"Install it with: pip install 'pulumi-gpufleet[{account.backend}]'"
        ) from error
    cloud: Cloud = adapter.connect(account)
    return cloud
