"""Registers the Releases, which terminate leaving nodes as soon as their jobs have been read and moved."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Protocol

from gpufleet.model.nodes import Node
from gpufleet.planning.capacity.regions import regions_of
from gpufleet.planning.capacity.termination import spared_nodes, terminated_by_offers, to_terminate
from gpufleet.planning.nodes.power import as_stopped_unarchived
from gpufleet.resources.release import Release, ReleaseArgs, ReleaseResult
from gpufleet.text import dollars, format_names
from pulumi_gpufleet.wiring.register_fleets import RegisteredFleets
from pulumi_gpufleet.wiring.register_wake import remember_nodes
from pulumi_gpufleet.wiring.registration import child_of, result_of
from pulumi_gpufleet.wiring.unhealthy_nodes import take_unhealthy_nodes


class JobOwner(Protocol):
    """A Deployment or a Scheduler, as the fleets that run its jobs see it."""

    @property
    def probed_nodes(self) -> Sequence[Node]:
        """The nodes as its last Schedule found them."""

    async def busy_nodes(self, fleets: Collection[str]) -> set[str]:
        """Returns the uids of the nodes with a run or a volume, once its plan for these fleets is saved."""


async def register_releases(fleets: RegisteredFleets, owners: Sequence[JobOwner]) -> list[Node]:
    """Registers one Release, and another for each fleet that could hold it up. Returns the nodes that stay.

    Those keep their resources in the state only because the update then fails, and so deletes nothing.
    """
    context, plan = fleets.context, fleets.plan
    apart = fleets.fleets_that_may_wait if len(fleets.ready) > 1 else []
    pending = {name for name in apart if fleets.is_waiting(name)}
    unarchived = [n for n in terminated_by_offers(plan, context.desired) if n.uid in fleets.unarchived]
    # Without its job's owner nobody saves a task's end, so such a node is left to its Instance's delete.
    leaving = [n for n in to_terminate(plan) if (owners or not n.has_tasks) and n not in unarchived]
    busy: set[str] = set()
    not_ended: list[Node] = []

    def left() -> list[Node]:
        return [node for node in leaving if node.uid not in fleets.ended]

    async def release(name: str, served: Collection[str]) -> None:
        await asyncio.gather(*(fleets.ready[fleet] for fleet in served))
        held = await asyncio.gather(*(owner.busy_nodes(served) for owner in owners))
        pending.difference_update(served)
        busy.clear()
        busy.update(*held)
        probed = (node for owner in owners for node in owner.probed_nodes)
        leaving.extend(take_unhealthy_nodes(fleets, served, probed, busy))
        missing = {f.name: f.min - len(fleets.nodes_by_fleet[f.name]) for f in context.desired.cloud_fleets}
        spared = spared_nodes(left(), busy, missing)
        nodes = tuple(node for node in left() if node.fleet not in pending and node not in spared)
        fleets.ended.update(node.uid for node in nodes)
        regions = () if pending else tuple(sorted(regions_of(plan.retiring)))
        desired = context.desired
        args = ReleaseArgs(context.owner, fleets.accounts, nodes, regions, desired.timeouts, desired.archive)
        resource = Release(name, args, child_of(context.root, fleets.offers), keys=context.keyring)
        if await context.faults.add_from(context.root, resource) and (
            result := await result_of(resource, ReleaseResult)
        ):
            not_ended.extend(node for node in nodes if node.uid not in result.ended)
            kept = (node for node in nodes if node.uid in result.unarchived)
            unarchived.extend(as_stopped_unarchived(n) if n.uid in result.stopped else n for n in kept)

    idle = [name for name in apart if name not in pending]
    for name in idle:
        Release(context.child_name(name), ReleaseArgs(context.owner), child_of(context.root, fleets.offers))
    await asyncio.gather(
        release(context.name, fleets.ready.keys() - pending),
        *(release(context.child_name(name), [name]) for name in sorted(pending)),
    )
    if spared := left():
        names, cost = format_names(node.name for node in spared), dollars(sum(node.price for node in spared))
        context.faults.add(context.root, f"Not released for now, at {cost}: {names}.")
    kept = [*spared, *unarchived]
    # The fleets lack a node whose fleet was removed, and one that is off while another has its name.
    placeless = [node for node in plan.nodes if node.is_off or node.fleet not in fleets.nodes_by_fleet]
    nodes = [*fleets.nodes, *not_ended, *kept, *placeless]
    remember_nodes(context, nodes, fleets.accounts, plan.failed_backends)
    return kept
