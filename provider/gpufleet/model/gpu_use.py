"""What a host's GPUs are doing, as the shim reports it. None is always a reading that is unknown."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UtilizationPolicy:
    """Ends a task once one of its GPUs has stayed below the level for the whole window."""

    min_percent: int
    window_seconds: int


@dataclass(frozen=True)
class GpuUsage:
    """The recent samples of one GPU that a running task holds."""

    gpu: int
    percent: int | None = None  # its utilisation in the latest sample
    memory_mib: int | None = None  # in use, likewise
    trend: tuple[int | None, ...] = ()  # the mean utilisation in equal steps of time, oldest first
    unused_seconds: float = 0.0  # for how long every sample has been known, and has shown no use


@dataclass(frozen=True)
class TaskUsage:
    """The usage of each GPU of one running task."""

    owner: str
    id: str
    gpus: tuple[GpuUsage, ...] = ()


@dataclass(frozen=True)
class OutsideProcess:
    """A compute process that no shim started, on a GPU that such processes keep from jobs."""

    gpu: int
    pid: int
    memory_mib: int
    user: str = ""  # "" where it can't be seen, as from inside a container
    name: str = ""
