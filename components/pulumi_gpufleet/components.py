"""The public components. Arguments take the forms of the stack file, and any value may be an Output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.model.runs import JobPlan
from gpufleet.views import outputs
from pulumi_gpufleet.summary import summary
from pulumi_gpufleet.wiring.context import set_up
from pulumi_gpufleet.wiring.register_fleets import Capacity, provide
from pulumi_gpufleet.wiring.registration import group, in_background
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
        """`config` has the stack file's keys without `gpufleet:`, such as `backends`, `fleets` and `jobs`."""
        super().__init__("gpufleet:index:Deployment", name, opts=opts)
        deployed = in_background(self._deploy(name, config, Path(base_dir).absolute()), self)
        _publish(self, deployed, "hourly_cost", "fleets", "volumes", "jobs")

    async def _deploy(self, name: str, config: Section, base_dir: Path) -> dict[str, Any]:
        setup = await set_up(self, name, await with_env_secrets_named(config), base_dir)
        capacity = await provide(setup, lambda kind, fleet: group(kind, setup.child(fleet), self))
        wants, job_plan, volumes = setup.wants, JobPlan(), {}
        if (
            wants.jobs
            or wants.volumes
            or wants.host_fleets
            or any(fleet.shim for fleet in wants.cloud_fleets)
        ):
            from pulumi_gpufleet.wiring.register_jobs import schedule

            done = await schedule(setup, group("Scheduler", name, self), [capacity], capacity.decision)
            job_plan = done.job_plan
            volumes = outputs.volume_outputs(wants.volumes, done.disks, job_plan, done.devices)
        result = {
            "hourly_cost": outputs.hourly_cost(capacity.nodes),
            "fleets": outputs.fleet_outputs(setup.envs, capacity.nodes, job_plan),
            "volumes": volumes,
            "jobs": outputs.job_outputs(job_plan),
        }
        pulumi.log.info(summary(result, capacity.nodes, [*capacity.decision.notes, *job_plan.notes]), self)
        return result


class _OneFleet(pulumi.ComponentResource):
    nodes: pulumi.Output[list[dict[str, Any]]]
    hourly_cost: pulumi.Output[float]

    def __init__(self, kind: str, name: str, config: Section, opts: pulumi.ResourceOptions | None) -> None:
        super().__init__(f"gpufleet:index:{kind}", name, opts=opts)
        self._config = config
        self._capacity = in_background(self._provide(kind, name), self)
        _publish(self, in_background(self._report(name), self), "nodes", "hourly_cost")

    async def _provide(self, kind: str, name: str) -> Capacity:
        setup = await set_up(self, name, self._config, Path.cwd())
        if bool(setup.wants.cloud_fleets) != (kind == "Fleet"):
            raise GpufleetError(
                f"{name}: a Fleet has `nodes`, and a ShimDeploy has `ssh_config` or `local: true`."
            )
        setup = replace(setup, wants=replace(setup.wants, jobs_elsewhere=True))
        return await provide(setup, lambda _kind, _fleet: self)

    async def _provided(self) -> Capacity:
        capacity = await self._capacity.future()
        assert capacity
        return capacity

    async def _report(self, name: str) -> dict[str, Any]:
        capacity = await self._provided()
        fleets = outputs.fleet_outputs([name], capacity.nodes, JobPlan())
        result = {"hourly_cost": outputs.hourly_cost(capacity.nodes), "fleets": fleets}
        pulumi.log.info(summary(result, capacity.nodes, capacity.decision.notes), self)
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
        _publish(self, in_background(self._schedule(name, config, fleets), self), "jobs")

    async def _schedule(self, name: str, config: Section, fleets: Sequence[_OneFleet]) -> dict[str, Any]:
        from pulumi_gpufleet.wiring.register_jobs import schedule

        setup = await set_up(self, name, await with_env_secrets_named(config), Path.cwd(), buys=False)
        done = await schedule(setup, self, [await fleet._provided() for fleet in fleets], None)
        result = {"jobs": outputs.job_outputs(done.job_plan)}
        pulumi.log.info(summary(result, [], done.job_plan.notes), self)
        return result


def _publish(component: pulumi.ComponentResource, values: pulumi.Output[dict[str, Any]], *keys: str) -> None:
    # They are not registered as its outputs too, which would store a large fleet's twice.
    for key in keys:
        setattr(component, key, values[key])
    component.register_outputs({})
