"""A stack's queue on one host, as the shim is sent it. It speaks these records as JSON, field for field."""

from dataclasses import dataclass, field
from typing import Any

from gpufleet.model.tasks import Program


@dataclass(frozen=True)
class Block:
    """One of a host's equal parts."""

    gpus: tuple[int, ...]
    cpus: tuple[int, ...]
    numa_node: int | None = None
    island: int | None = None


@dataclass(frozen=True)
class Layout:
    """A host's blocks. Neighbours in the hardware have neighbouring numbers."""

    blocks: tuple[Block, ...] = ()
    block_memory_mib: int = 0

    def as_json(self) -> dict[str, Any]:
        """Returns the layout as shim/shares.py takes it."""
        return {**vars(self), "blocks": [vars(block) for block in self.blocks]}


@dataclass(frozen=True)
class ShareRequest:
    """How much of its host a queued task takes."""

    blocks: int


@dataclass(frozen=True)
class QueueEntry:
    """One task of an array."""

    id: str
    job: str
    env: dict[str, str] = field(default_factory=dict)  # laid over the program's


@dataclass(frozen=True)
class TaskArray:
    """Queued tasks that differ only in their entries. Each becomes a `Task` when the shim picks its share."""

    program: Program  # unless `env` has MASTER_PORT, the shim adds that by `rules.free_master_port`
    request: ShareRequest
    entries: tuple[QueueEntry, ...]
    labels: dict[str, str] = field(default_factory=dict)
    hostfile: str = ""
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
