"""GPU fleets, volumes and jobs as Pulumi components."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pulumi_gpufleet.components import Deployment, Fleet, Scheduler, ShimDeploy
    from pulumi_gpufleet.networks.aws import AwsNetwork
    from pulumi_gpufleet.networks.azure import AzureNetwork
    from pulumi_gpufleet.networks.gcp import GcpNetwork
    from pulumi_gpufleet.stack_config import from_config

__all__ = [
    "AwsNetwork",
    "AzureNetwork",
    "Deployment",
    "Fleet",
    "GcpNetwork",
    "Scheduler",
    "ShimDeploy",
    "from_config",
]


def __getattr__(name: str) -> Any:
    """Imports a name on first use: the CLI needs no Pulumi, and a network needs its cloud's package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpufleet.resources.support import start_up

    start_up.collect_less()
    if name.endswith("Network"):
        module = f"networks.{name.removesuffix('Network').lower()}"
    else:
        start_up.start_provider()
        module = "stack_config" if name == "from_config" else "components"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
