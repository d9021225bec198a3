"""Makes the task that a shim runs for one rank of a job."""

import json
from collections.abc import Mapping
from dataclasses import replace

from gpufleet.model.desired import Job
from gpufleet.model.runs import Run
from gpufleet.model.tasks import Bind, Program, Task, TaskReport

FIRST_MASTER_PORT = 29500  # torchrun's default


def task_of(
    job: Job, program: Program, run: Run, number: int, owner: str, fleet_env: Mapping[str, str]
) -> Task:
    rank = run.ranks[number]
    volumes = [
        Bind(use.path, volume=name, read_only=use.read_only)
        for use, name in zip(job.volumes, rank.volumes, strict=True)
    ]
    program = replace(
        program,
        env={**_variables(run, number, owner), **fleet_env, **program.env},
        binds=(*program.binds, *volumes),
        # One rank that starts again alone would find its peers gone.
        retry=program.retry if len(run.ranks) == 1 else None,
    )
    return Task(
        run.task_id(number), owner, job.name, rank.share, program, task_labels(run, number), _hostfile(run)
    )


def _variables(run: Run, number: int, owner: str) -> dict[str, str]:
    master = run.ranks[0]
    values = {
        "DSTACK_NODE_RANK": number,
        "DSTACK_NODES_NUM": len(run.ranks),
        "DSTACK_MASTER_NODE_IP": master.address or "",
        "DSTACK_NODES_IPS": "\n".join(rank.address or "" for rank in run.ranks),
        "DSTACK_GPUS_PER_NODE": len(run.ranks[number].share.gpus),
        "DSTACK_GPUS_NUM": sum(len(rank.share.gpus) for rank in run.ranks),
        "DSTACK_RUN_NAME": run.job,
        "DSTACK_RUN_ID": f"{owner}-{run.job}-{run.serial}",
        "DSTACK_JOB_ID": f"{owner}-{run.task_id(number)}",
        "DSTACK_REPO_ID": owner,
        # A lone container on a bridge network can't listen on its host's address.
        "MASTER_ADDR": (master.address or "") if len(run.ranks) > 1 else "127.0.0.1",
        # Jobs that share a host must not share a port.
        "MASTER_PORT": FIRST_MASTER_PORT + min(master.share.blocks, default=0),
        "NODE_RANK": number,
    }
    return {name: str(value) for name, value in values.items()}


def _hostfile(run: Run) -> str:
    if not all(rank.address for rank in run.ranks):
        return ""
    return "".join(
        f"{rank.address} slots={len(rank.share.gpus)}\n" if rank.share.gpus else f"{rank.address}\n"
        for rank in run.ranks
    )


def task_labels(run: Run, rank: int) -> dict[str, str]:
    """What a task carries, so that its run can be rebuilt from the hosts alone."""
    return {
        "serial": str(run.serial),
        "rank": str(rank),
        "ranks": str(len(run.ranks)),
        "fingerprint": run.fingerprint,
        "fleet_env": run.ranks[rank].fleet_env,
        "volumes": json.dumps(run.ranks[rank].volumes),
    }


def task_volumes(task: TaskReport) -> tuple[str, ...]:
    return tuple(json.loads(task.labels["volumes"]))
