"""What holds a host's blocks and ports, as the queue's rule takes it."""

from __future__ import annotations

from typing import Collection, Iterable

from . import claims, rules
from .folder import Json
from .queue_rule import Occupant
from .shares import unusable_share
from .tasks import Task


def fixed_ports(program: Json) -> list[int]:
    """Returns the host's ports that a program is sure to take. A process listens on the host itself."""
    ports = (port["host"] if program["image"] else port["container"] for port in program["ports"])
    return [port for port in ports if port]


def of_task(task: Task, definition: Json) -> Occupant:
    program = definition["program"]
    ports = {*fixed_ports(program), *(port["host"] for port in task.status()["ports"])}
    return Occupant(definition["share"], ports, rules.restarts_always(program))


def of_unusable_gpus(gpus: Collection[int]) -> list[Occupant]:
    """Returns an occupant for these GPUs, if there are any. Nobody knows when they will be usable again."""
    return [Occupant(unusable_share(gpus), endless=True)] if gpus else []


def of_gpus_out_of_reach(
    layouts: Iterable[Json], gpus: list[Json], owners: Iterable[str], tasks: list[Occupant]
) -> list[Occupant]:
    """Returns an occupant for the GPUs that other shims hold or that the host has lost, if there are any."""
    listed = {gpu for layout in layouts for block in layout["blocks"] for gpu in block["gpus"]}
    own = {gpu for task in tasks for gpu in task.share["gpus"]}
    claimed = {claim.gpu for claim in claims.claimed(gpus, owners)}
    taken = (claimed - own) | (listed - {gpu["index"] for gpu in gpus})
    return [Occupant({**unusable_share(taken), "unusable": False}, endless=True)] if taken else []


def with_share(definition: Json, share: Json) -> Json:
    """Returns a queued task's definition with its share, and with what tells it how many GPUs that has."""
    program, gpus = definition["program"], len(share["gpus"])
    return {
        **definition,
        "share": share,
        "program": {**program, "env": {**rules.gpu_count_variables(gpus, gpus), **program["env"]}},
        "hostfile": rules.with_slots(definition["hostfile"], gpus),
    }


def with_master_port(definition: Json, others: Iterable[Json]) -> Json:
    """Returns the definition with a MASTER_PORT that none of the others uses, unless it has one."""
    program, share, labels = definition["program"], definition["share"], definition["labels"]
    if "MASTER_PORT" in program["env"]:
        return definition
    taken = set(fixed_ports(program))
    for other in others:
        theirs = other["program"]["env"].get("MASTER_PORT", "")
        taken.update(fixed_ports(other["program"]), [int(theirs)] if theirs.isdecimal() else [])
    port = rules.free_master_port(share, taken)
    return {
        **definition,
        "program": {**program, "env": {**program["env"], "MASTER_PORT": str(port)}},
        "labels": labels if port == rules.usual_master_port(share) else {**labels, "master_port": str(port)},
    }
