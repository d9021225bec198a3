"""The public components. Arguments take the forms of the stack file, and any value may be an Output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.model.runs import JobPlan
from gpufleet.views import outputs
from pulumi_gpufleet.summary import format_summary
from pulumi_gpufleet.wiring.context import build_context
from pulumi_gpufleet.wiring.register_fleets import RegisteredFleets, register_fleets
from pulumi_gpufleet.wiring.registration import register_component, run_in_background
from pulumi_gpufleet.wiring.secret_env import with_env_secrets_named

Section = Mapping[str, Any]


class Deployment(pulumi.ComponentResource):
    """Fleets, volumes and jobs, planned together: this is what a stack file describes.

    A budget across fleets, buying for jobs and volumes all need the whole picture, so only this has them.
    Relative paths start from `base_dir`, by default the program's working directory.
    """

    hourly_cost: pulumi.Output[float]
    fleets: pulumi.Output[dict[str, Any]]
    volumes: pulumi.Output[dict[str, Any]]
    jobs: pulumi.Output[dict[str, Any]]

    def __init__(
        self,
        name: str,
        config: Section,
        *,
        base_dir: Path | str = ".",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """Deploys `config`.

        It has the stack file's keys without `gpufleet:`, such as `backends`, `fleets` and `jobs`.
        """
        super().__init__("gpufleet:index:Deployment", name, opts=opts)
        deployed = run_in_background(self._deploy(name, config, Path(base_dir).absolute()), self)
        _set_outputs(self, deployed, "hourly_cost", "fleets", "volumes", "jobs")

    async def _deploy(self, name: str, config: Section, base_dir: Path) -> dict[str, Any]:
        context = await build_context(self, name, await with_env_secrets_named(config), base_dir)
        registered = await register_fleets(
            context, lambda kind, fleet: register_component(kind, context.child_name(fleet), self)
        )
        desired, job_plan, volumes = context.desired, JobPlan(), {}
        if (
            desired.jobs
            or desired.volumes
            or desired.host_fleets
            or any(fleet.shim for fleet in desired.cloud_fleets)
        ):
            from pulumi_gpufleet.wiring.register_jobs import register_jobs

            jobs = await register_jobs(
                context, register_component("Scheduler", name, self), [registered], registered.plan
            )
            job_plan = jobs.job_plan
            volumes = outputs.volume_outputs(desired.volumes, jobs.disks, job_plan, jobs.devices)
        result = {
            "hourly_cost": outputs.hourly_cost(registered.nodes),
            "fleets": outputs.fleet_outputs(context.envs, registered.nodes, job_plan),
            "volumes": volumes,
            "jobs": outputs.job_outputs(job_plan),
        }
        notes = [*registered.plan.notes, *job_plan.notes]
        pulumi.log.info(format_summary(result, registered.nodes, notes), self)
        return result


class _OneFleet(pulumi.ComponentResource):
    """A component with one fleet and no jobs: the base of Fleet and ShimDeploy."""

    nodes: pulumi.Output[list[dict[str, Any]]]
    hourly_cost: pulumi.Output[float]

    def __init__(self, kind: str, name: str, config: Section, opts: pulumi.ResourceOptions | None) -> None:
        super().__init__(f"gpufleet:index:{kind}", name, opts=opts)
        self._config = config
        self._registration = run_in_background(self._register(kind, name), self)
        _set_outputs(self, run_in_background(self._summarize(name), self), "nodes", "hourly_cost")

    async def _register(self, kind: str, name: str) -> RegisteredFleets:
        context = await build_context(self, name, self._config, Path.cwd())
        if bool(context.desired.cloud_fleets) != (kind == "Fleet"):
            raise GpufleetError(
                f"{name}: a Fleet has `nodes`, and a ShimDeploy has `ssh_config` or `local: true`."
            )
        context = replace(context, desired=replace(context.desired, jobs_elsewhere=True))
        return await register_fleets(context, lambda _kind, _fleet: self)

    async def _registered_fleets(self) -> RegisteredFleets:
        registered = await self._registration.future()
        assert registered
        return registered

    async def _summarize(self, name: str) -> dict[str, Any]:
        """Prints the plan, and returns the component's outputs."""
        registered = await self._registered_fleets()
        fleets = outputs.fleet_outputs([name], registered.nodes, JobPlan())
        result = {"hourly_cost": outputs.hourly_cost(registered.nodes), "fleets": fleets}
        pulumi.log.info(format_summary(result, registered.nodes, registered.plan.notes), self)
        return {**result, **fleets[name]}


class Fleet(_OneFleet):
    """Cloud nodes, each with the shim unless `fleet` has `shim: false`."""

    def __init__(
        self,
        name: str,
        fleet: Section,
        *,
        backends: Section,
        catalog: Path | str | None = None,
        budget: pulumi.Input[float] | None = None,
        secrets: Section | None = None,
        timeouts: Section | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        config = {
            "backends": backends,
            "catalog": catalog,
            "budget": budget,
            "secrets": secrets,
            "timeouts": timeouts,
        }
        super().__init__("Fleet", name, {"fleets": {name: fleet}, **config}, opts)


class ShimDeploy(_OneFleet):
    """SSH hosts, or this machine, made ready for jobs."""

    def __init__(
        self,
        name: str,
        fleet: Section,
        *,
        secrets: Section | None = None,
        timeouts: Section | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__(
            "ShimDeploy", name, {"fleets": {name: fleet}, "secrets": secrets, "timeouts": timeouts}, opts
        )


class Scheduler(pulumi.ComponentResource):
    """Jobs on the blocks of fleets that were declared before. It buys nothing."""

    jobs: pulumi.Output[dict[str, Any]]

    def __init__(
        self,
        name: str,
        *,
        fleets: Sequence[Fleet | ShimDeploy],
        jobs: Section,
        secrets: Section | None = None,
        timeouts: Section | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("gpufleet:index:Scheduler", name, opts=opts)
        config: dict[str, Any] = {"jobs": jobs, "secrets": dict(secrets or {}), "timeouts": timeouts}
        # Jobs are checked against their fleets, and get their `env`.
        for fleet in fleets:
            for key in ("backends", "fleets", "secrets"):
                config[key] = {**(fleet._config.get(key) or {}), **config.get(key, {})}
        _set_outputs(self, run_in_background(self._schedule(name, config, fleets), self), "jobs")

    async def _schedule(self, name: str, config: Section, fleets: Sequence[_OneFleet]) -> dict[str, Any]:
        from pulumi_gpufleet.wiring.register_jobs import register_jobs

        config = await with_env_secrets_named(config)
        context = await build_context(self, name, config, Path.cwd(), buys=False)
        registered = [await fleet._registered_fleets() for fleet in fleets]
        jobs = await register_jobs(context, self, registered, None)
        result = {"jobs": outputs.job_outputs(jobs.job_plan)}
        pulumi.log.info(format_summary(result, [], jobs.job_plan.notes), self)
        return result


def _set_outputs(
    component: pulumi.ComponentResource, values: pulumi.Output[dict[str, Any]], *keys: str
) -> None:
    """Sets an attribute of the component for each key.

    They are not registered as its outputs too, which would store a large fleet's twice.
    """
    for key in keys:
        setattr(component, key, values[key])
    component.register_outputs({})
