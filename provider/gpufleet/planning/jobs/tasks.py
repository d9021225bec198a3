"""Makes the task that a shim runs for one allocation, and the labels that say which one it is."""

import json
from collections.abc import Mapping
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.runs import Run
from gpufleet.model.tasks import Bind, Program, Task, TaskReport

FIRST_MASTER_PORT = 29500  # torchrun's default


def task_of(
    job: Job, program: Program, run: Run, rank: int, owner: str, fleet_env: Mapping[str, str]
) -> Task:
    """Returns the task for one rank of a run.

    The job's `env` overrides its fleet's, and both override the variables that we set.
    """
    allocation = run.ranks[rank]
    volumes = [
        Bind(use.path, volume=name, read_only=use.read_only)
        for use, name in zip(job.volumes, allocation.volumes, strict=True)
    ]
    program = replace(
        program,
        env={**_rank_variables(run, rank, owner), **fleet_env, **program.env},
        binds=(*program.binds, *volumes),
        # One rank that starts again alone would find its peers gone.
        retry=program.retry if len(run.ranks) == 1 else None,
    )
    return Task(
        run.task_id(rank), owner, job.name, allocation.share, program, task_labels(run, rank), _hostfile(run)
    )


def task_labels(run: Run, rank: int) -> dict[str, str]:
    """Returns the labels of a task, from which its run can be rebuilt with no stored state."""
    return {
        "serial": str(run.serial),
        "rank": str(rank),
        "ranks": str(len(run.ranks)),
        "fingerprint": run.fingerprint,
        "fleet_env": run.ranks[rank].fleet_env,
        "volumes": json.dumps(run.ranks[rank].volumes),
    }


def task_volumes(task: TaskReport) -> tuple[str, ...]:
    """Returns the names of the volumes that a reported task mounts."""
    return tuple(json.loads(task.labels["volumes"]))


def _rank_variables(run: Run, rank: int, owner: str) -> dict[str, str]:
    """Returns the environment variables that tell a task its rank and its peers."""
    master = run.ranks[0]
    values = {
        "DSTACK_NODE_RANK": rank,
        "DSTACK_NODES_NUM": len(run.ranks),
        "DSTACK_MASTER_NODE_IP": master.address or "",
        "DSTACK_NODES_IPS": "\n".join(allocation.address or "" for allocation in run.ranks),
        "DSTACK_GPUS_PER_NODE": len(run.ranks[rank].share.gpus),
        "DSTACK_GPUS_NUM": sum(len(allocation.share.gpus) for allocation in run.ranks),
        "DSTACK_RUN_NAME": run.job,
        "DSTACK_RUN_ID": f"{owner}-{run.job}-{run.serial}",
        "DSTACK_JOB_ID": f"{owner}-{run.task_id(rank)}",
        "DSTACK_REPO_ID": owner,
        # A lone container on a bridge network can't listen on its host's address.
        "MASTER_ADDR": (master.address or "") if len(run.ranks) > 1 else "127.0.0.1",
        # Jobs that share a host must not share a port.
        "MASTER_PORT": FIRST_MASTER_PORT + min(master.share.blocks, default=0),
        "NODE_RANK": rank,
    }
    return {name: str(value) for name, value in values.items()}


def _hostfile(run: Run) -> str:
    """Returns the text of an MPI hostfile, which is empty unless every rank has an address."""
    if not all(allocation.address for allocation in run.ranks):
        return ""
    return "".join(
        f"{allocation.address} slots={len(allocation.share.gpus)}\n"
        if allocation.share.gpus
        else f"{allocation.address}\n"
        for allocation in run.ranks
    )
