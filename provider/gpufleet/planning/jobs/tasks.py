"""Makes the task that a shim runs for one allocation, and the labels that say which one it is."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import count

from gpufleet.model.desired import Job
from gpufleet.model.runs import Run
from gpufleet.model.tasks import Bind, Program, Share, Task, TaskReport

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
        env={**_rank_variables(job, run, rank, owner), **fleet_env, **program.env},
        binds=(*program.binds, *volumes),
        # One rank that starts again alone would find its peers gone.
        retry=program.retry if len(run.ranks) == 1 else None,
    )
    return Task(
        run.task_id(rank), owner, job.name, allocation.share, program, task_labels(run, rank), _hostfile(run)
    )


def nodes_to_start_first(starting: Mapping[str, Run], jobs: Mapping[str, Job]) -> dict[str, list[str]]:
    """Returns, for each uid on which a run starts, the uids that `startup_order` puts before it.

    A job on several nodes takes them whole, so no two orders can meet on one.
    """
    before: dict[str, list[str]] = {}
    for name, run in starting.items():
        master, *workers = (allocation.place for allocation in run.ranks)
        order = jobs[name].startup_order
        before[master] = workers if order == "workers-first" else []
        before |= {worker: [master] if order == "master-first" else [] for worker in workers}
    return before


def task_labels(run: Run, rank: int) -> dict[str, str]:
    """Returns the labels of a task, from which its run can be rebuilt with no stored state."""
    return {
        "serial": str(run.serial),
        "rank": str(rank),
        "ranks": str(len(run.ranks)),
        "fingerprint": run.fingerprint,
        "fleet_env": run.ranks[rank].fleet_env,
        "volumes": json.dumps(run.ranks[rank].volumes),
        **({"master_port": str(run.master_port)} if run.master_port else {}),
    }


def task_volumes(task: TaskReport) -> tuple[str, ...]:
    """Returns the names of the volumes that a reported task mounts."""
    return tuple(json.loads(task.labels["volumes"]))


def master_port(run: Run) -> int:
    return run.master_port or _usual_port(run.ranks[0].share)


def reported_master_port(task: TaskReport) -> int:
    return int(task.labels.get("master_port") or _usual_port(task.share))


def with_free_master_port(run: Run, taken: Collection[int | None]) -> Run:
    """Returns the run with another port if its usual one is taken, as after an edit of `blocks`."""
    port = next(port for port in count(master_port(run)) if port not in taken)
    return run if port == master_port(run) else replace(run, master_port=port)


def _usual_port(share: Share) -> int:
    return FIRST_MASTER_PORT + min(share.blocks, default=0)


def _rank_variables(job: Job, run: Run, rank: int, owner: str) -> dict[str, str]:
    """Returns the environment variables that tell a task its rank and its peers."""
    master = run.ranks[0]
    values = {
        "DSTACK_NODE_RANK": rank,
        "DSTACK_NODES_NUM": len(run.ranks),
        "DSTACK_MASTER_NODE_IP": master.address or "",
        "DSTACK_NODES_IPS": "\n".join(allocation.address or "" for allocation in run.ranks),
        "DSTACK_GPUS_PER_NODE": len(run.ranks[rank].share.gpus),
        "DSTACK_GPUS_NUM": sum(len(allocation.share.gpus) for allocation in run.ranks),
        "DSTACK_RUN_NAME": job.name,
        "DSTACK_RUN_ID": f"{owner}-{run.job}-{run.serial}",
        "DSTACK_JOB_ID": f"{owner}-{run.task_id(rank)}",
        "DSTACK_REPO_ID": owner,
        # A lone container on a bridge network can't listen on its host's address.
        "MASTER_ADDR": (master.address or "") if len(run.ranks) > 1 else "127.0.0.1",
        "MASTER_PORT": master_port(run),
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
