"""Brings the previous plan's nodes, runs and fleet sizes up to date with what was observed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpufleet.model.capacity import CapacityPlan, FleetProgress
from gpufleet.model.desired import CloudFleet
from gpufleet.model.nodes import Node
from gpufleet.model.runs import Run
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.planning.nodes.checks import check_logins
from gpufleet.planning.nodes.routes import internal_ip
from gpufleet.planning.nodes.status import is_leaving, update_status


def refresh_nodes(inputs: CapacityInputs) -> tuple[list[Node], dict[str, Run]]:
    """Returns the observed nodes with their new statuses, and the runs as those nodes show them.

    The runs are read before any node is marked for removal, so that a job's outcome outlives its node.
    """
    previous = inputs.previous
    nodes = _update_statuses(inputs)
    standing = inputs.reconcile_jobs([node for node in nodes if not is_leaving(node)], previous.runs).runs
    check_logins(previous.nodes, nodes, jobs_by_uid(previous.runs.values()))
    runs = {**previous.runs, **standing}
    # A job that was placed and has not been seen since may be on any node that now fails to answer.
    unseen_jobs = inputs.desired.jobs_elsewhere or any(
        runs[job.name].forecast for job in inputs.desired.jobs if job.name in runs
    )
    return _mark_busy(nodes, previous, jobs_by_uid(standing.values()), unseen_jobs), runs


def _update_statuses(inputs: CapacityInputs) -> list[Node]:
    """Returns the observed nodes with the statuses that their machines and probes give them."""
    desired, observation = inputs.desired, inputs.observation
    own_hosts = {host.route.identity: (fleet, host) for fleet in desired.host_fleets for host in fleet.hosts}
    known = {node.uid for node in inputs.previous.nodes}
    nodes = []
    for observed in observation.nodes:
        node = update_status(
            observed,
            observation.probes.get(observed.uid),
            owner=inputs.owner,
            version=observation.shim_version,
            timeouts=desired.timeouts,
            now=inputs.now,
        )
        preempted = node.machine and node.machine.preempted
        if node.uid in own_hosts:
            fleet, host = own_hosts[node.uid]
            node = replace(node, internal_ip=internal_ip(node, fleet, host.internal_ip))
        elif node.status == "terminated" and node.uid not in known and not preempted:
            node = replace(node, reason="given back by a launch that failed, or terminated outside gpufleet")
        nodes.append(node)
    return nodes


def _mark_busy(
    nodes: Sequence[Node], previous: CapacityPlan, jobs: Mapping[str, Sequence[str]], unseen_jobs: bool
) -> list[Node]:
    """Returns the nodes, with each cloud node marked busy that may hold a job which it does not report.

    `jobs` has the jobs that hold each node, by uid.
    """
    unreachable_before = {node.uid for node in previous.nodes if node.unreachable_since is not None}

    def mark(node: Node) -> Node:
        if not node.machine or is_leaving(node):
            return node
        if node.unreachable_since is not None and node.uid not in unreachable_before:
            busy = unseen_jobs or node.status == "busy" or node.uid in jobs
            return replace(node, status="busy" if busy else "idle")
        if node.status == "idle" and node.uid in jobs:  # its own allocation has ended, but not the run
            return replace(node, status="busy", reason=f"holds {jobs[node.uid][-1]}")
        return node

    return [mark(node) for node in nodes]


def fleet_progress(fleet: CloudFleet, previous: CapacityPlan, nodes: Sequence[Node]) -> FleetProgress:
    """Returns the fleet's stored progress, advanced by what `nodes` show to have been carried out."""
    progress = previous.fleets.get(fleet.name, FleetProgress())
    order = previous.orders.get(fleet.name)
    # A smaller target counts as carried out only once the nodes that it released are gone.
    released = {node.uid for node in previous.leaving if node.fleet == fleet.name}
    shrank = (progress.ordered_target or 0) < (progress.target or 0)
    unfinished = shrank and any(node.uid in released and not is_leaving(node) for node in nodes)
    reached = progress.target if unfinished else progress.ordered_target
    if order is None:
        return replace(progress, target=reached) if shrank else progress
    arrived = {
        node.machine.slot
        for node in nodes
        if node.machine and node.fleet == fleet.name and node.machine.ref not in order.existing
    }
    complete = all(slot in arrived for batch in order.batches for slot in batch.slots)
    return FleetProgress(
        target=reached if arrived else progress.target,
        # While a machine may exist unseen, the same order must make the same tokens.
        generation=progress.generation + complete,
    )
