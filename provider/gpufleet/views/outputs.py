"""Builds the stack's outputs. Their keys are public."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpufleet.model.cloud import Disk
from gpufleet.model.desired import Volume
from gpufleet.model.job_plan import JobPlan
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Host, UsedShare
from gpufleet.model.repos import commit_in
from gpufleet.model.runs import Allocation, Run
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.planning.jobs.snapshot import hosts_of, total_blocks
from gpufleet.scheduler.blocks import busy_blocks
from gpufleet.scheduler.topology import host_layout
from gpufleet.shim import flexible
from gpufleet.spec.unknown import is_unknown
from gpufleet.text import format_ranges, natural_key
from gpufleet.views.job_wording import queued_reason, run_reason, run_status, waiting_reason
from gpufleet.views.node_wording import format_gpus, gpus_held, restrictions_of

Outputs = dict[str, Any]


def hourly_cost(nodes: Iterable[Node]) -> float:
    """Returns what the nodes cost per hour, less stopped machines, which bill only for their disks."""
    return round(sum(node.price for node in nodes if not node.stopped or node.still_billed), 6)


def all_nodes(outputs: Mapping[str, Any]) -> list[Outputs]:
    return [node for fleet in outputs["fleets"].values() for node in fleet["nodes"]]


def node_count(fleets: Outputs) -> int:
    """Returns the `node_count` output, given `fleets`."""
    return sum(len(fleet["nodes"]) for fleet in fleets.values())


def job_counts(jobs: Outputs) -> dict[str, int]:
    """Returns the `job_counts` output, given `jobs`."""
    return dict(sorted(Counter(job["status"] for job in jobs.values()).items()))


def fleet_outputs(fleets: Iterable[str], nodes: Sequence[Node], job_plan: JobPlan) -> Outputs:
    """Returns the `fleets` output, with each node as the job plan last saw it."""
    latest = {node.uid: node for node in job_plan.nodes}
    runs = job_plan.runs
    jobs = jobs_by_uid(runs)
    outputs: Outputs = {name: {"nodes": []} for name in sorted({*fleets, *(node.fleet for node in nodes)})}
    for node in (latest.get(node.uid, node) for node in nodes):
        own = {job: runs[job] for job in jobs.get(node.uid, ())}
        host = next(iter(hosts_of([node], own, (), job_plan.foreign)), None)
        others = job_plan.foreign.get(node.uid, ())
        names = [*sorted(own, key=natural_key), *(used.job for used in others if used.kind == "job")]
        outputs[node.fleet]["nodes"].append(
            _node_output(node, host, others, names if node.uid in latest else None)
        )
    return outputs


def _node_output(
    node: Node, host: Host | None, others: Sequence[UsedShare], jobs: Sequence[str] | None
) -> Outputs:
    """Returns one node's entry. Its status counts the `jobs` that are planned for it.

    A node that the job plan doesn't know has None for those, and keeps the status that its host reported.
    """
    status, reason = node.status, node.reason
    busy = bool(host and any(used.kind == "job" for used in host.held))
    if jobs is not None and node.reachable and not node.bare and status != "terminating":
        status = "busy" if busy else "idle"
        reason = f"runs {', '.join(jobs)}" if jobs else "no job"
    elif busy and status == "idle":
        status = "busy"
    if node.is_starting_up and status == "idle":
        status, reason = "provisioning", node.reason
    restrictions = list(restrictions_of(node, others)) if node.reachable else []
    if node.reachable and node.health in ("warning", "failure"):
        reason = "; ".join([*restrictions, node.health_reason])
    elif restrictions and status in ("idle", "busy"):
        reason = "; ".join(restrictions)
    unreachable = node.reachable is False and status != "provisioning"
    return {
        "name": node.name,
        "backend": node.backend,
        "region": node.offer and node.offer.region,
        "zone": node.zone or None,
        "instance_type": node.offer and node.offer.instance_type,
        "instance_id": node.machine and node.machine.ref.id,
        "spot": bool(node.offer and node.offer.spot),
        "price": node.price,
        "hostname": None if is_unknown(node.hostname or "") else node.hostname,
        "internal_ip": node.internal_ip,
        **({"ports": dict(node.machine.ports)} if node.machine and node.machine.ports else {}),
        "status": status,
        "reason": reason,
        "reachable": node.reachable,
        "health": "unreachable" if unreachable else node.health or "unknown",
        "total_blocks": total_blocks(node),
        "busy_blocks": len(busy_blocks(host)) if host else 0,
        "free": _free_output(host) if host and host.flexible and jobs is not None else None,
        "failed_gpus": list(node.failed_gpus),
        "outside_gpus": gpus_held(others, "outside"),
        "foreign_gpus": gpus_held(others, "job"),
        "drain": node.drain and {"by": node.drain.by, "at": node.drain.at},
    }


def _free_output(host: Host) -> Outputs:
    """Returns what no share holds of a node with `blocks: flexible`."""
    layout = host_layout(host)
    room = flexible.room(layout.as_json(), [vars(used.share) for used in host.held])
    gpus = sorted(gpu for number in room.blocks for gpu in layout.blocks[number].gpus)
    return {"gpus": gpus, "cpus": room.cpus, "memory_mib": room.memory_mib}


def job_outputs(job_plan: JobPlan) -> Outputs:
    """Returns the `jobs` output."""
    restarts, nodes = job_plan.restarts, {node.uid: node for node in job_plan.nodes}
    runs = job_plan.runs
    queued, declared = job_plan.queued, set(job_plan.jobs)
    jobs: Outputs = {}
    for name in job_plan.unplaced.keys() | queued.keys():
        why, allocation = job_plan.unplaced.get(name), queued[name].ranks[0] if name in queued else None
        node = nodes.get(allocation.place) if allocation else None
        reason = waiting_reason(why, name in queued, declared, runs) if why else queued_reason(node)
        if node and node.drain and not (why and why.blocked):
            reason = f"{node.name} is drained"
        jobs[name] = {
            "status": why.status if why else "pending",
            "reason": reason,
            "attempts": 0,
            "placements": [],
            "queued_on": node.name if node and not (why and why.status == "skipped") else None,
            **(_commit_of(queued[name]) if name in queued else {}),
        }
    for name, run in runs.items():
        jobs[name] = {
            "status": run_status(run),
            "reason": run_reason(run, None if name in job_plan.changes else restarts.get(name), nodes),
            "attempts": max(allocation.attempts for allocation in run.ranks),
            "placements": [
                _allocation_output(rank, nodes.get(rank.place)) for rank in ranks_with_shares(run)
            ],
            "queued_on": None,
            **_commit_of(run),
        }
    return {name: jobs[name] for name in sorted(jobs, key=natural_key)}


def _commit_of(run: Run) -> Outputs:
    return {"commit": commit} if (commit := commit_in(run.files)) else {}


def ranks_with_shares(run: Run) -> tuple[Allocation, ...]:
    """Returns the run's allocations, or none if it was stopped in its queue and so never had a share."""
    return () if all(a.stopped_by == "user" and not a.attempts for a in run.ranks) else run.ranks


def _allocation_output(allocation: Allocation, node: Node | None) -> Outputs:
    share = allocation.share
    labels = format_gpus(share.gpus, node) if node else format_ranges(share.gpus)
    return {
        "node": allocation.node,
        "blocks": list(share.blocks),
        "gpus": list(share.gpus),
        **({"gpu_labels": labels} if labels != format_ranges(share.gpus) else {}),
        "cpus": list(share.cpus),
        "memory_mib": share.memory_mib,
    }


def volume_outputs(
    volumes: Sequence[Volume],
    disks: Mapping[str, Disk],
    job_plan: JobPlan,
    devices: Mapping[tuple[str, str], str],
) -> Outputs:
    """Returns the `volumes` output.

    `devices` has the cloud's name for each attachment that exists, by volume and node.
    """
    fleets = {node.name: node.fleet for node in (*job_plan.departed, *job_plan.nodes)}
    outputs = {}
    for volume in volumes:
        disk, planned = disks.get(volume.name), job_plan.disks.get(volume.name)
        size = disk.size_gb if disk and volume.volume_id else volume.size_gb
        given_id = None if is_unknown(volume.volume_id or "") else volume.volume_id
        outputs[volume.name] = {
            "backend": volume.backend,
            "region": volume.region,
            "zone": (planned and planned.zone) or None,
            "volume_id": disk.ref.id if disk else given_id,
            "size_gb": size,
            "attachments": [
                {
                    "node": mount.node,
                    "fleet": fleets[mount.node],
                    "device": devices.get((volume.name, mount.node)),
                }
                for mount in job_plan.mounts
                if not mount.failed and mount.volume == volume.name
            ],
        }
    return outputs
