"""A stack's queue on one host, as the shim is sent it. It speaks these records as JSON, field for field."""

from dataclasses import dataclass, field
from typing import Any

from gpufleet.model.hardware import Cpu
from gpufleet.model.tasks import Program


@dataclass(frozen=True)
class Block:
    """One of a host's equal parts. On a flexible host it is a GPU alone, or all the chips of a TPU."""

    gpus: tuple[int, ...]
    cpus: tuple[int, ...]
    numa_node: int | None = None
    island: int | None = None
    gpu_memory_mib: int = 0  # of its smallest GPU


@dataclass(frozen=True)
class Flexible:
    """The CPUs and memory of a host with `blocks: flexible`, which belong to no block."""

    cpu_count: int
    memory_mib: int
    # By NUMA node, with the threads of each core in a row. With fewer than `cpu_count`, nobody is pinned.
    cpus: tuple[Cpu, ...] = ()
    default_memory_mib: int = 8 * 1024  # less where the kernel has less than the offer said


@dataclass(frozen=True)
class Layout:
    """A host's blocks. Neighbours in the hardware have neighbouring numbers."""

    blocks: tuple[Block, ...] = ()
    block_memory_mib: int = 0
    flexible: Flexible | None = None

    def as_json(self) -> dict[str, Any]:
        """Returns the layout as shim/shares.py takes it."""
        flexible = self.flexible and {**vars(self.flexible), "cpus": list(map(vars, self.flexible.cpus))}
        return {**vars(self), "blocks": [vars(block) for block in self.blocks], "flexible": flexible}


@dataclass(frozen=True)
class ShareRequest:
    """How much of its host a task takes. `vars` of it is what shim/shares.py takes."""

    blocks: int  # on a flexible host, 0 for a task with no GPUs
    suitable: tuple[int, ...] | None = None  # the indices of the GPUs that it may have; None is any
    # Equal blocks give it the suitable GPUs in them, which must come to this many.
    least_gpus: int = 0
    most_gpus: int | None = None
    # The rest are for a flexible host. None is unwritten, and becomes a fair part of what is free.
    cpus: int | None = None
    memory_mib: int | None = None
    whole: bool = False  # it takes all the CPUs and memory, as a rank of a job on several nodes does


@dataclass(frozen=True)
class QueueEntry:
    """One task of an array."""

    id: str
    job: str
    env: dict[str, str] = field(default_factory=dict)  # laid over the program's


@dataclass(frozen=True)
class TaskArray:
    """Queued tasks that differ only in their entries. Each becomes a `Task` when the shim picks its share."""

    program: Program  # the shim adds MASTER_PORT and the counts of GPUs to `env`, unless it has them
    request: ShareRequest
    entries: tuple[QueueEntry, ...]
    labels: dict[str, str] = field(default_factory=dict)
    hostfile: str = ""  # the shim adds the slots
    files: str = ""
    priority: int = 0
    after: tuple[
        str, ...
    ] = ()  # ids of the owner's tasks that must be `done` on this host; a missing one is not
    after_digest: str = ""  # it tells a new `after` from one that has only got shorter


@dataclass(frozen=True)
class Queue:
    """All that one stack has waiting on one host, by priority and then by arrival."""

    layout: Layout = Layout()
    arrays: tuple[TaskArray, ...] = ()
