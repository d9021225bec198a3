"""Decides which jobs suit a node that is bought with its container or its volumes."""

from gpufleet.model.desired import Job
from gpufleet.model.placement import VolumeState
from gpufleet.model.workloads import Workload
from gpufleet.scheduler.matching import Mismatch
from gpufleet.scheduler.node_classes import Candidate

_OTHER_CONTAINER = Mismatch("workload", "have another image, registry login or ports")


def container_mismatch(job: Job, candidate: Candidate) -> Mismatch | None:
    """Returns why the job can't run on a candidate that is a container, or None."""
    if job.vm_only:
        return Mismatch("container", f"are on a cloud whose containers cannot {job.vm_only}")
    workload = candidate.host.workload if candidate.host else None
    return _OTHER_CONTAINER if workload and workload.container != job.container_digest else None


def lacks_volume(candidate: Candidate, name: str) -> bool:
    """Returns whether the candidate is a host that was bought without the volume, and can't get it now."""
    workload = candidate.host.workload if candidate.host else None
    return workload is not None and name not in workload.volumes


def may_make_way(workload: Workload | None, job: Job, volumes: dict[str, VolumeState], backend: str) -> bool:
    """Returns whether a node of that backend, once idle, may be replaced by one bought for the job."""
    if workload is None or job.reuse_only or job.instances is not None:
        return False
    names = (name for use in job.volumes for rank in use.by_rank for name in rank)
    return workload != Workload() or any(volumes[name].backend == backend for name in names)
