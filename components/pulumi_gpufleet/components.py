"""The public components. Arguments take the forms of the stack file, and any value may be an Output."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.model.job_plan import JobPlan
from gpufleet.model.nodes import Node
from gpufleet.model.runs import RunRecord
from gpufleet.planning.capacity.provisioning import may_wait
from gpufleet.planning.jobs.progress import without_removed_jobs
from gpufleet.resources.support.base import PARTLY_TARGETED
from gpufleet.spec.unknown import holds_unknown
from gpufleet.views import outputs
from gpufleet.views.plan_report import (
    PlanReport,
    report_on_nodes,
    report_on_scheduler,
    with_cut_jobs,
    with_jobs,
    with_open_ports,
)
from pulumi_gpufleet.summary import format_plan, format_unchanged
from pulumi_gpufleet.wiring.context import Context, build_context
from pulumi_gpufleet.wiring.dev_environments import update_ssh_config
from pulumi_gpufleet.wiring.faults import Faults
from pulumi_gpufleet.wiring.guard import Guard, guard_before_any_resource
from pulumi_gpufleet.wiring.left_out import LeftOut
from pulumi_gpufleet.wiring.register_fleets import RegisteredFleets, register_offers, start_fleets
from pulumi_gpufleet.wiring.register_releases import register_releases
from pulumi_gpufleet.wiring.registration import register_component, run_in_background
from pulumi_gpufleet.wiring.reruns import note_component
from pulumi_gpufleet.wiring.roster import RootComponent
from pulumi_gpufleet.wiring.secret_env import with_env_secrets_named

if TYPE_CHECKING:
    from pulumi_gpufleet.wiring.register_jobs import RegisteredJobs

Section = Mapping[str, Any]
NOTHING_DEPLOYED = {"hourly_cost": 0.0, "fleets": {}, "volumes": {}, "jobs": {}, "nodes": []}

guard_before_any_resource()


class _Component(RootComponent):
    """The base of the public components."""

    def __init__(self, kind: str, name: str, opts: pulumi.ResourceOptions | None) -> None:
        Guard.of_operation()
        super().__init__(kind, name, opts)


class Deployment(_Component):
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
        super().__init__("Deployment", name, opts)
        note_component(name)
        faults = Faults.of_operation()
        deployed = run_in_background(self._deploy(name, config, Path(base_dir).absolute()), self)
        faults.fail_after(deployed, self)
        _set_outputs(self, deployed, "hourly_cost", "fleets", "volumes", "jobs")

    async def _deploy(self, name: str, config: Section, base_dir: Path) -> dict[str, Any]:
        context = await build_context(self, name, await with_env_secrets_named(config), base_dir)
        if isinstance(context, LeftOut):
            return await context.register()
        desired, jobs = context.desired, None
        if (
            desired.jobs
            or desired.volumes
            or desired.host_fleets
            or any(f.shim for f in desired.cloud_fleets)
        ):
            apart = [fleet.name for fleet in desired.cloud_fleets if may_wait(fleet, desired.jobs)]
            jobs = await _open_jobs(context, register_component("Scheduler", name, self), apart)
        record = RunRecord() if not jobs else jobs.plan.record if context.memory.plan else None
        fleets = await register_offers(context, record)
        if jobs:
            await jobs.save_observed([fleets], fleets.plan)
            await jobs.volumes.register_before_launches(fleets)
        start_fleets(fleets, lambda kind, fleet: register_component(kind, context.child_name(fleet), self))
        releases = asyncio.ensure_future(register_releases(fleets, [jobs or _NoJobs()]))
        await asyncio.gather(releases, *([jobs.register()] if jobs else []))
        plan = _final_plan(jobs)
        nodes = [*fleets.nodes, *releases.result()]
        result: dict[str, Any] = {
            "hourly_cost": outputs.hourly_cost(nodes),
            "fleets": outputs.fleet_outputs(context.envs, nodes, plan),
            "volumes": outputs.volume_outputs(desired.volumes, jobs.volumes.disks, plan, jobs.volumes.devices)
            if jobs
            else {},
            "jobs": outputs.job_outputs(plan),
        }
        await _close(context, jobs, result)
        report = report_on_nodes(result, desired, fleets.plan, nodes, fleets.missing_to_start, plan)
        _print(context, _with_jobs(report, jobs, plan) if jobs else report)
        update_ssh_config(context, plan, jobs.keys if jobs else {}, result["jobs"])
        return result


class _NoJobs:
    """Stands for the jobs of a Deployment that can have none."""

    probed_nodes: Sequence[Node] = ()

    async def busy_nodes(self, fleets: Collection[str]) -> set[str]:
        return set()


async def _open_jobs(context: Context, parent: pulumi.Resource, may_wait: Sequence[str]) -> "RegisteredJobs":
    """Returns a component's jobs and their saved plan. `may_wait` has the fleets that may wait to buy."""
    from pulumi_gpufleet.wiring.register_jobs import RegisteredJobs

    jobs = RegisteredJobs(context, parent, may_wait if len(context.envs) > 1 else ())
    await jobs.open()
    return jobs


async def _close(context: Context, jobs: "RegisteredJobs | None", result: dict[str, Any]) -> None:
    """Saves the component's memory for the last time, with its outputs."""
    # An update that fails deletes nothing, so a job that is put back then finds its run again.
    plan = (jobs.plan if context.faults.any else without_removed_jobs(jobs.plan)) if jobs else None
    await context.memory.close(context.identity, plan, result)


def _final_plan(jobs: "RegisteredJobs | None") -> JobPlan:
    """Returns the component's job plan as this operation leaves it, with all its Schedules' changes."""
    if jobs is None:
        return JobPlan()
    return replace(jobs.plan, changes=jobs.changes, restarts=jobs.restarts, notes=tuple(jobs.notes))


def _with_jobs(report: PlanReport, jobs: "RegisteredJobs", plan: JobPlan) -> PlanReport:
    context = jobs.context
    known_files = {
        job: digest
        for job, digest in context.upload_digests.items()
        if not any(holds_unknown(upload.local_path + upload.url) for upload in context.programs[job].uploads)
    }
    report = with_jobs(report, context.desired, plan, jobs.before, known_files)
    report = with_open_ports(report, context.desired, plan, context.programs)
    return with_cut_jobs(report, jobs.reservations, plan, context.programs)


def _print(context: Context, report: PlanReport) -> None:
    """Prints the plan. An `up` ends with the stack's outputs, so it needs no other totals."""
    if report.has_changes or context.outputs == "full":
        pulumi.log.info(format_plan(report), context.root)
    elif text := format_unchanged(report, with_totals=pulumi.runtime.is_dry_run()):
        pulumi.log.info(text, context.root)


class _OneFleet(_Component):
    """A component with one fleet and no jobs: the base of Fleet and ShimDeploy."""

    nodes: pulumi.Output[list[dict[str, Any]]]
    hourly_cost: pulumi.Output[float]

    def __init__(self, kind: str, name: str, config: Section, opts: pulumi.ResourceOptions | None) -> None:
        super().__init__(kind, name, opts)
        self._config = config
        self._schedulers: list[Scheduler] = []
        faults = Faults.of_operation()
        self._registration = run_in_background(self._register(kind, name), self)
        # A Scheduler's configuration may use the outputs, so those can't wait for it as releasing nodes does.
        summary = run_in_background(self._summarize(name), self)
        _set_outputs(self, summary, "nodes", "hourly_cost")
        self._released = run_in_background(self._release(summary), self)
        faults.fail_after(self._released, self)

    async def _register(self, kind: str, name: str) -> RegisteredFleets | LeftOut:
        context = await build_context(self, name, self._config, Path.cwd())
        if isinstance(context, LeftOut):
            await context.register()
            return context
        if bool(context.desired.cloud_fleets) != (kind == "Fleet"):
            raise GpufleetError(
                f"{name}: a Fleet has `nodes`, and a ShimDeploy has `ssh_config` or `local: true`."
            )
        if any(f.renamed_from for f in context.desired.cloud_fleets or context.desired.host_fleets):
            raise GpufleetError(
                f"{name}: `renamed_from` works only in a Deployment, so to keep its nodes a {kind} must keep "
                "its name."
            )
        context = replace(context, desired=replace(context.desired, jobs_elsewhere=True))
        fleets = await register_offers(context, RunRecord())
        start_fleets(fleets, lambda _kind, _fleet: self)
        return fleets

    async def _release(self, summary: pulumi.Output[dict[str, Any]]) -> None:
        if await self._left_out():
            return
        fleets = await self._registered_fleets()
        await asyncio.gather(*fleets.ready.values())
        await register_releases(fleets, [await scheduler._opened_jobs() for scheduler in self._schedulers])
        await _close(fleets.context, None, await summary.future() or {})

    async def _left_out(self) -> LeftOut | None:
        registered = await self._registration.future()
        return registered if isinstance(registered, LeftOut) else None

    async def _registered_fleets(self) -> RegisteredFleets:
        registered = await self._registration.future()
        if not isinstance(registered, RegisteredFleets):
            raise GpufleetError(PARTLY_TARGETED)
        return registered

    async def _summarize(self, name: str) -> dict[str, Any]:
        """Prints the plan, and returns the component's outputs."""
        if left_out := await self._left_out():
            return left_out.roster.outputs
        registered = await self._registered_fleets()
        await asyncio.gather(*registered.ready.values())
        fleets = outputs.fleet_outputs([name], registered.nodes, JobPlan())
        result = {"hourly_cost": outputs.hourly_cost(registered.nodes), "fleets": fleets}
        context = registered.context
        nodes, missing = registered.nodes, registered.missing_to_start
        _print(context, report_on_nodes(result, context.desired, registered.plan, nodes, missing, JobPlan()))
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
        archive: pulumi.Input[str] | Section | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        config = {
            "archive": archive,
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
        archive: pulumi.Input[str] | Section | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        config = {"fleets": {name: fleet}, "secrets": secrets, "timeouts": timeouts, "archive": archive}
        super().__init__("ShimDeploy", name, config, opts)


class Scheduler(_Component):
    """Jobs on the blocks of fleets that were declared before. It buys nothing."""

    jobs: pulumi.Output[dict[str, Any]]

    def __init__(
        self,
        name: str,
        *,
        fleets: Sequence[Fleet | ShimDeploy],
        jobs: Section,
        default_image: pulumi.Input[str] | None = None,
        secrets: Section | None = None,
        timeouts: Section | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("Scheduler", name, opts)
        note_component(name)
        config: dict[str, Any] = {"jobs": jobs, "secrets": dict(secrets or {}), "timeouts": timeouts}
        config["default_image"] = default_image
        # Jobs are checked against their fleets, and get their `env`.
        for fleet in fleets:
            for key in ("backends", "fleets", "secrets"):
                config[key] = {**(fleet._config.get(key) or {}), **config.get(key, {})}
            fleet._schedulers.append(self)
        faults = Faults.of_operation()
        self._jobs = run_in_background(self._open(name, config), self)
        scheduled = run_in_background(self._schedule(fleets), self)
        faults.fail_after(run_in_background(self._close(fleets, scheduled), self), self)
        _set_outputs(self, scheduled, "jobs")

    async def _open(self, name: str, config: Section) -> "RegisteredJobs | LeftOut":
        context = await build_context(
            self, name, await with_env_secrets_named(config), Path.cwd(), buys=False
        )
        if isinstance(context, LeftOut):
            return context
        # A Fleet buys without knowing the jobs, so their `retry` makes it wait for nothing.
        return await _open_jobs(
            context, self, [f.name for f in context.desired.cloud_fleets if may_wait(f, ())]
        )

    async def _opened_jobs(self) -> "RegisteredJobs":
        jobs = await self._jobs.future()
        if jobs is None or isinstance(jobs, LeftOut):
            raise GpufleetError(PARTLY_TARGETED)
        return jobs

    async def _schedule(self, fleets: Sequence[_OneFleet]) -> dict[str, Any]:
        if isinstance(left_out := await self._jobs.future(), LeftOut):
            if not all([await fleet._left_out() for fleet in fleets]):
                raise GpufleetError(PARTLY_TARGETED)
            return await left_out.register(fleets)
        jobs = await self._opened_jobs()
        await jobs.save_observed([await fleet._registered_fleets() for fleet in fleets], None)
        await jobs.register()
        plan = _final_plan(jobs)
        result = {"jobs": outputs.job_outputs(plan)}
        _print(jobs.context, _with_jobs(report_on_scheduler(result, plan), jobs, plan))
        update_ssh_config(jobs.context, plan, jobs.keys, result["jobs"])
        return result

    async def _close(self, fleets: Sequence[_OneFleet], scheduled: pulumi.Output[dict[str, Any]]) -> None:
        """Saves the memory once the fleets' faults are known, which is too late for the outputs."""
        result, jobs = await scheduled.future(), await self._jobs.future()
        if jobs and not isinstance(jobs, LeftOut):
            await asyncio.gather(*(fleet._released.future() for fleet in fleets))
            await _close(jobs.context, jobs, result or {})


def _set_outputs(
    component: pulumi.ComponentResource, values: pulumi.Output[dict[str, Any]], *keys: str
) -> None:
    """Sets an attribute of the component for each key. Its registered outputs are its memory instead."""
    # A new component that an operation leaves out has no values.
    complete = values.apply(lambda known: {**NOTHING_DEPLOYED, **known})
    for key in keys:
        setattr(component, key, complete[key])
