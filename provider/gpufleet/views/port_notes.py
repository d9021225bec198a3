"""Tells where jobs' ports are open, and what a plan says of those on all of a host's addresses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.job_plan import JobPlan
from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node
from gpufleet.model.tasks import Port, Program
from gpufleet.model.workloads import sells_containers
from gpufleet.text import format_names
from gpufleet.views.notes import of_each

# By whether the job's hosts are in a cloud. A job that has none yet, or both kinds, has no entry.
_WHO = {
    frozenset([True]): ", to those whom the cloud's firewall admits",
    frozenset([False]): ", to anyone who can reach the host",
}


def open_port_notes(jobs: Sequence[Job], plan: JobPlan, programs: Mapping[str, Program]) -> Iterator[str]:
    """Yields the open ports of each job or matrix that has not ended, and then how to close them."""
    ports = {name: [port for port in program.ports if not port.address] for name, program in programs.items()}
    runs, nodes = plan.runs | plan.queued, {node.uid: node for node in plan.nodes}
    in_cloud: dict[str, set[bool]] = {}
    examples: dict[bool, Port] = {}  # by whether the job may give an address
    for job in jobs:
        name, run = base_name(job.name), runs.get(job.name)
        if ports[name] and (job.name in plan.unplaced or not (run and run.outcome)):
            places = (rank.place for rank in run.ranks) if run else ()
            in_cloud.setdefault(name, set()).update(bool(nodes[uid].offer) for uid in places if uid in nodes)
            examples.setdefault(job.container and job.nodes == 1, ports[name][0])
    yield from of_each(
        {name: _clause(ports[name]) + _WHO.get(frozenset(kinds), "") for name, kinds in in_cloud.items()}
    )
    ways = []
    if port := examples.get(True):
        ways.append(f'write it like "127.0.0.1:{port.host or ""}:{port.container}"')
    if False in examples:
        ways.append(
            "have the program listen on 127.0.0.1" + " if it has no image or several nodes" * len(ways)
        )
    if ways:
        yield f"To close a port, {', or '.join(ways)}. `gpufleet forward` still reaches it."


def as_published(port: Port, node: Node | None) -> Port:
    """Returns a task's port as it is reached. A cloud maps a container's to one of its own choice."""
    if not (node and node.machine and sells_containers(node.backend)):
        return port
    mapped = node.machine.ports.get(str(port.container))
    return replace(port, host=mapped) if mapped else replace(port, address="127.0.0.1")


def _clause(ports: Sequence[Port]) -> str:
    numbers = format_names([str(port.container) for port in ports])
    subject = f"port {numbers} is" if len(ports) == 1 else f"ports {numbers} are"
    return f"{subject} open on all of the host's addresses"
