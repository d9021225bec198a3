"""Turns what users write into the records that planners and hosts read."""

from gpufleet.planning.from_spec.programs import FleetEnv, fleet_envs, programs_of
from gpufleet.planning.from_spec.requirements import requirements_of
from gpufleet.planning.from_spec.wants import offline_route, wants_of

__all__ = ["FleetEnv", "fleet_envs", "offline_route", "programs_of", "requirements_of", "wants_of"]
