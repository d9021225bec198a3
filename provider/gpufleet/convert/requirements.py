"""Converts the keys that fleets and jobs share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from gpufleet.model.requirements import Filters, Requirements, Retry, Span
from gpufleet.spec.images import has_dstack_image
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.parsers import Range
from gpufleet.spec.provisioning import ProvisioningSpec
from gpufleet.spec.resources import (
    DEFAULT_CPUS,
    DEFAULT_DISK,
    DEFAULT_MEMORY,
    TPU_PREFIX,
    GpuSpec,
    ResourcesSpec,
)


def requirements_of(resources: ResourcesSpec | None) -> Requirements:
    """Returns what `resources` asks for, with the defaults of the keys that it leaves out."""
    cpu, memory, disk = (resources.cpu, resources.memory, resources.disk) if resources else (None, None, None)
    given: dict[Literal["cpu", "memory", "disk"], object] = {
        "cpu": cpu and "count" in cpu.model_fields_set,
        "memory": memory,
        "disk": disk,
    }
    requirements = Requirements(
        cpus=_span(cpu.count if cpu else DEFAULT_CPUS),
        memory_mib=_span(memory or DEFAULT_MEMORY),
        disk_gb=Span(*(None if mib is None else -(-mib // 1024) for mib in disk or DEFAULT_DISK)),
        arch=cpu.arch if cpu else None,
        defaulted=tuple(name for name, value in given.items() if not value),
    )
    return _with_gpu(requirements, resources.gpu) if resources and resources.gpu else requirements


def job_requirements(job: JobSpec) -> Requirements:
    """Returns what a job asks for, with what its image needs."""
    return replace(requirements_of(job.resources), dstack_image=has_dstack_image(job))


def _with_gpu(requirements: Requirements, gpu: GpuSpec) -> Requirements:
    names = (
        name[len(TPU_PREFIX) :] if name.lower().startswith(TPU_PREFIX) else name for name in gpu.name or ()
    )
    return replace(
        requirements,
        gpu_count=_span(gpu.count),
        gpu_vendor=gpu.vendor,
        gpu_names=None if gpu.name is None else _distinct(names),
        gpu_memory_mib=_span(gpu.memory),
        gpu_total_memory_mib=_span(gpu.total_memory),
        compute_capability=gpu.compute_capability,
    )


def _span(bounds: Range | None) -> Span:
    return Span(*bounds) if bounds else Span()


def _distinct(names: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else tuple(dict.fromkeys(names))


def filters_of(entry: ProvisioningSpec) -> Filters:
    return Filters(
        backends=entry.supported_backends,
        regions=_distinct(entry.regions),
        zones=_distinct(entry.availability_zones),
        instance_types=_distinct(entry.instance_types),
        spot_policy=entry.spot_policy,
        max_price=entry.max_price,
        reservations=_distinct(entry.reservation),
    )


def retry_of(entry: ProvisioningSpec) -> Retry | None:
    return Retry(tuple(dict.fromkeys(entry.retry.on_events)), entry.retry.duration) if entry.retry else None
