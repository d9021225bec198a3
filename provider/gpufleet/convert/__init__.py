"""Turns what users write into the records that planners and hosts read."""

from gpufleet.convert.desired import desired_state_of, offline_route
from gpufleet.convert.programs import FleetEnv, programs_of, resolve_fleet_envs
from gpufleet.convert.requirements import requirements_of

__all__ = [
    "FleetEnv",
    "desired_state_of",
    "offline_route",
    "programs_of",
    "requirements_of",
    "resolve_fleet_envs",
]
