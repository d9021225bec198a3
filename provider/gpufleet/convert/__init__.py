"""Turns what users write into the records that planners and hosts read."""

from gpufleet.convert.desired import offline_route, wants_of
from gpufleet.convert.programs import FleetEnv, fleet_envs, programs_of
from gpufleet.convert.requirements import requirements_of

__all__ = ["FleetEnv", "fleet_envs", "offline_route", "programs_of", "requirements_of", "wants_of"]
