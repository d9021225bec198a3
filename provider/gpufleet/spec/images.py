"""Decides which image a job runs in, and has the diagnostics of the keys that depend on that."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from gpufleet.spec import parsers
from gpufleet.spec.device_variables import device_warnings
from gpufleet.spec.diagnostics import Diagnostic, format_value, warning
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.ports import port_diagnostics
from gpufleet.spec.unknown import is_unknown
from gpufleet.text import format_names

Flavor = Literal["base", "devel", "devel-efa"]

DEFAULT_IMAGE_KEY = "gpufleet:default_image"
DSTACK = "dstack"
# Frozen, since a fingerprint leaves it out.
DEFAULT_PYTHON = "3.12"
_PYTHONS = ("3.9", "3.10", "3.11", "3.12", "3.13", "3.14")
# Other vendors' accelerators and TPUs, and NVIDIA's that CUDA 13 has dropped or that come with an Arm CPU.
_UNUSABLE_GPUS = re.compile(
    r"mi\d.*|gaudi.*|[np]\d{3}[a-z]?|(tpu-)?v\d[a-z]*(-\d+)?|v100.*|p40?|k80|m60|g[hb]\d00|t4g", re.IGNORECASE
)


def dstack_image(flavor: Flavor) -> str:
    """Returns a name of dstack's image. No fingerprint has it, so a newer one restarts nothing."""
    return f"dstackai/base:0.16-{flavor}-ubuntu24.04"


def cuda_version_of(image: str) -> str | None:
    """Returns the version of CUDA in an image, if it is one of dstack's that we choose."""
    return "13.0" if image in map(dstack_image, get_args(Flavor)) else None


def with_default_image(job: JobSpec, written: Mapping[str, Any], default: str | None) -> JobSpec:
    """Returns the job with the image that it runs in. From here on, one with no `image` is a process."""
    if default is None or "image" in written:
        return job
    flavor: Flavor = "devel" if parsers.as_flag(job.nvcc) else "base"
    return job.with_image_of_stack(dstack_image(flavor) if default == DSTACK else default, default)


def has_dstack_image(job: JobSpec) -> bool:
    """Returns whether the job gets what dstack gives one that names no image."""
    return job.default_image == DSTACK


def python_version(job: JobSpec) -> str | None:
    """Returns the Python that a job on dstack's image gets, or None if its `python` names none."""
    if job.python is None:
        return DEFAULT_PYTHON
    version = str(job.python).strip()
    if version == "3.1":  # an unquoted 3.10, once Pulumi or Python has read it
        return "3.10"
    return version if version in _PYTHONS or is_unknown(version) else None


def image_diagnostics(
    job: JobSpec, written: Mapping[str, Any], *, in_dstack_file: bool
) -> Iterator[Diagnostic]:
    """Yields what is wrong with a job given the image that it runs in, or given that it has none."""
    is_invalid = "image" in written and "image" not in job.model_fields_set
    has_image = job.image is not None or is_invalid
    yield from port_diagnostics(job.ports, has_image=has_image, nodes=job.nodes)
    if job.privileged or not has_image:
        yield from device_warnings(job.commands_key, job.to_run)
    choices = [name for name in ("python", "nvcc") if parsers.as_flag(written.get(name, False)) is not False]
    if has_dstack_image(job):
        yield from _dstack_diagnostics(job)
    elif not has_image:
        yield from _process_warnings(job, choices, "image" in written, in_dstack_file)
    elif not is_unknown(job.default_image):
        for name in choices:
            if name == "python" and "image" in written:
                text = f"{format_value(job.python)} is given together with image. Keep the image."
                yield Diagnostic(name, text)
            else:
                yield warning(
                    name, f"is ignored. It is for a job with no image, under {DEFAULT_IMAGE_KEY}: {DSTACK}."
                )


def _process_warnings(
    job: JobSpec, choices: list[str], is_off: bool, in_dstack_file: bool
) -> Iterator[Diagnostic]:
    """Yields one warning for a job that dstack would run in a container, or else one for each unused key."""
    unused = [*choices, *(name for name in ("registry_auth", "privileged") if getattr(job, name))]
    advice = "" if is_off else f" For the image that dstack would give it, set {DEFAULT_IMAGE_KEY}: {DSTACK}."
    if in_dstack_file and not is_off:
        without = f" and ignores its {format_names(unused)}" if unused else ""
        text = f"is not set, so the job runs as a process on the host{without}.{advice}"
        yield warning("image", f"{text} To keep the process, write image: off.")
        return
    for name in unused:
        text = "is ignored. The job has no image, so it runs as a process."
        yield warning(name, text + advice * (name in choices))


def _dstack_diagnostics(job: JobSpec) -> Iterator[Diagnostic]:
    if python_version(job) is None:
        text = f"is not a version that dstack's image offers. Write one from {_PYTHONS[0]} to {_PYTHONS[-1]}."
        yield Diagnostic("python", f"{format_value(job.python)} {text}")
    if job.nvcc is not None and not is_unknown(job.nvcc):
        try:
            parsers.flag(job.nvcc)
        except ValueError as error:
            yield Diagnostic("nvcc", f"{format_value(job.nvcc)} {error}")
    for path, value in _unusable_hardware(job):
        yield Diagnostic(
            path,
            f"{format_value(value)} can't run the image of {DEFAULT_IMAGE_KEY}: {DSTACK}, which is for x86 "
            "hosts and NVIDIA's GPUs from the T4 on. Give the job an image that is made for it.",
        )


def _unusable_hardware(job: JobSpec) -> Iterator[tuple[str, str]]:
    """Yields the path and the value of each demand that only hosts which dstack's image can't use meet."""
    cpu, gpu = (job.resources.cpu, job.resources.gpu) if job.resources else (None, None)
    if cpu and cpu.arch == "arm":
        yield "resources.cpu", cpu.arch
    if gpu and gpu.vendor not in (None, "nvidia"):
        yield "resources.gpu", str(gpu.vendor)
    elif gpu and gpu.name and all(map(_UNUSABLE_GPUS.fullmatch, gpu.name)):
        yield "resources.gpu", ",".join(gpu.name)
