"""Says what each cloud fleet costs if nobody deploys again, and what keeps a node from switching off."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpufleet.model.backends import capabilities, identity_key
from gpufleet.model.desired import CloudFleet, DesiredState
from gpufleet.model.job_plan import JobPlan
from gpufleet.model.nodes import Node
from gpufleet.planning.jobs.runs import active_allocations
from gpufleet.planning.nodes.power import Obstacle, above_minimum, identity_of, obstacle_to
from gpufleet.text import dollars, format_all_names, format_duration
from gpufleet.views.outputs import hourly_cost

MissingActions = Mapping[str, Sequence[str]]  # what our credentials lack to start a node, by backend


def costs_with_no_deploy(
    desired: DesiredState, nodes: Sequence[Node], plan: JobPlan, missing: MissingActions
) -> Iterator[str]:
    """Yields the fleets' costs, and then what keeps their nodes on."""
    jobs = {job.name: job for job in desired.jobs if job.endless}
    held = active_allocations(plan.runs | plan.queued)
    endless = [(jobs[name], allocation.place) for name, allocation in held if name in jobs]
    kept_on = {place for _, place in endless}
    costs, obstacles, spare = [], defaultdict(list), set()
    for fleet in desired.cloud_fleets:
        members = [node for node in nodes if node.fleet == fleet.name]
        going = set()
        for node in above_minimum(fleet, members, desired):
            spare.add(node.uid)
            if obstacle := obstacle_to(node, fleet, desired, missing):
                obstacles[_advice(obstacle, node, fleet, desired, missing)].append(node.name)
            elif node.uid not in kept_on:
                going.add(node.name)
        if members:
            staying = hourly_cost(node for node in members if node.name not in going)
            costs.append(f"{fleet.name} {_outlook(fleet, hourly_cost(members), staying)}")
    if costs:
        yield f"If nobody deploys again, {'; '.join(costs)}."
    if names := [job.name for job, place in endless if job.dev_environment and place in spare]:
        why = "A dev environment with no `inactivity_duration` keeps its node on, used or not"
        yield f"{why}: {format_all_names(names)}."
    for advice, names in obstacles.items():
        yield f"{format_all_names(names)} can't switch off when idle: {advice}"


def _outlook(fleet: CloudFleet, now: float, then: float) -> str:
    if then == now:
        return f"stays at {dollars(now)}"
    return f"falls to {dollars(then)} plus disks once idle for {format_duration(fleet.idle_duration or 0)}"


def _advice(
    obstacle: Obstacle, node: Node, fleet: CloudFleet, desired: DesiredState, missing: MissingActions
) -> str:
    cloud = capabilities(node.backend)
    identity = f"`{identity_key(node.backend)}` on its fleet or backend"
    bucket = f"`gpufleet:archive` to an {cloud.bucket_scheme} bucket"
    return {
        "cloud": f"a machine on {cloud.title or node.backend} bills until it is terminated, which it "
        "can't do itself. Run `gpufleet watch`, which releases idle nodes.",
        "tpu": "a TPU bills until it is deleted. Run `gpufleet watch`.",
        "no-identity": f"a VM bills until it is deallocated. Set {identity}.",
        "no-bucket": "a spot instance can't be stopped, and would end with its logs. "
        f"Set {bucket}{'' if identity_of(node, fleet, desired) else f', and {identity}'}.",
        "no-start": "these credentials could not start it again. "
        f"Allow them {', '.join(missing.get(node.backend, ()))}.",
    }[obstacle]
