"""Brings the last plan's nodes, runs and fleet sizes up to date with what was observed."""

from collections.abc import Sequence
from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan, FleetProgress
from gpufleet.model.desired import CloudFleet
from gpufleet.model.nodes import Node
from gpufleet.model.runs import Run
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.nodes import status
from gpufleet.planning.nodes.routes import internal_ip
from gpufleet.spec.unknown import is_unknown


def refresh_nodes(situation: CapacityInputs) -> tuple[list[Node], dict[str, Run]]:
    """Also the runs as the nodes show them, so that a job's outcome outlives its node."""
    wants, observation = situation.wants, situation.observation
    own = {host.route.identity: (fleet, host) for fleet in wants.host_fleets for host in fleet.hosts}
    known = {node.uid for node in situation.previous.nodes}
    nodes = []
    for listed in observation.nodes:
        node = status.update_status(
            listed,
            observation.probes.get(listed.uid),
            owner=situation.owner,
            version=observation.shim_version,
            timeouts=wants.timeouts,
            now=situation.now,
        )
        if node.uid in own:
            fleet, host = own[node.uid]
            node = replace(node, internal_ip=internal_ip(node, fleet, host.internal_ip))
        elif node.status == "terminated" and node.uid not in known and not _was_preempted(node):
            node = replace(node, reason="given back by a launch that failed, or terminated outside gpufleet")
        nodes.append(node)
    ledger = situation.ledger([n for n in nodes if not status.is_leaving(n)], situation.previous.runs)
    runs = {**situation.previous.runs, **ledger.runs}
    held = {rank.place: run.job for run in ledger.runs.values() if not run.finished for rank in run.ranks}
    _refuse_new_logins(situation.previous, nodes)
    # A job that was placed and has not been seen since may be on any node that now fails to answer.
    unseen = wants.jobs_elsewhere or any(runs[job.name].forecast for job in wants.jobs if job.name in runs)
    silent_before = {node.uid for node in situation.previous.nodes if node.unreachable_since is not None}
    for number, node in enumerate(nodes):
        if not node.machine or status.is_leaving(node):
            continue
        if node.unreachable_since is not None and node.uid not in silent_before:
            busy = unseen or node.status == "busy" or node.uid in held
            nodes[number] = replace(node, status="busy" if busy else "idle")
        elif node.status == "idle" and node.uid in held:  # its own rank has ended, but not the job
            nodes[number] = replace(node, status="busy", reason=f"holds {held[node.uid]}")
    return nodes, runs


def _refuse_new_logins(previous: CapacityPlan, nodes: Sequence[Node]) -> None:
    """The shim lives in its user's home, so another user would find no job and start it a second time."""
    held = {rank.place: run.job for run in previous.runs.values() if not run.finished for rank in run.ranks}
    users = {node.uid: node.route.target.user for node in previous.nodes if node.route and node.route.target}
    for node in nodes:
        user = node.route.target.user if node.route and node.route.target else None
        if (
            not node.machine
            and node.uid in held
            and users.get(node.uid, user) != user
            and not is_unknown(user)
        ):
            raise GpufleetError(
                f"fleets.{node.fleet}: {node.uid} runs job {held[node.uid]} as {users[node.uid]}, so "
                f"its `user` can't become {user}. First run an `up` with its jobs finished or removed."
            )


def _was_preempted(node: Node) -> bool:
    return node.machine is not None and node.machine.preempted


def fleet_progress(fleet: CloudFleet, previous: CapacityPlan, nodes: Sequence[Node]) -> FleetProgress:
    memory = previous.fleets.get(fleet.name, FleetProgress())
    order = previous.orders.get(fleet.name)
    # A smaller target counts as carried out only once the nodes that it released are gone.
    released = {node.uid for node in previous.leaving if node.fleet == fleet.name}
    shrank = (memory.ordered_target or 0) < (memory.target or 0)
    unfinished = shrank and any(node.uid in released and not status.is_leaving(node) for node in nodes)
    reached = memory.target if unfinished else memory.ordered_target
    if order is None:
        return replace(memory, target=reached) if shrank else memory
    arrived = {
        node.machine.slot
        for node in nodes
        if node.machine and node.fleet == fleet.name and node.machine.ref not in order.existing
    }
    complete = all(slot in arrived for batch in order.batches for slot in batch.slots)
    return FleetProgress(
        target=reached if arrived else memory.target,
        # While a machine may exist unseen, the same order must make the same tokens.
        generation=memory.generation + complete,
    )
