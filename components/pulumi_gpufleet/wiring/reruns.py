"""Reads which job `gpufleet run` has asked this operation to start again."""

import os
from collections.abc import Sequence
from contextvars import ContextVar

from gpufleet.errors import GpufleetError
from gpufleet.model.desired import Job
from gpufleet.model.members import base_name
from gpufleet.spec.diagnostics import format_value, suggest

VARIABLE = "GPUFLEET_RUN"
_components: ContextVar[list[str] | None] = ContextVar("components with jobs", default=None)


def note_component(name: str) -> None:
    """Notes a component of this operation that may have jobs."""
    components = _components.get() or []
    components.append(name)
    _components.set(components)


def requested_jobs(component: str, jobs: Sequence[Job]) -> set[str]:
    """Returns those of the component's jobs that were asked for. Raises if no component can have the job."""
    if not (label := os.environ.get(VARIABLE)):
        return set()
    name = label.removeprefix(f"{component}.")
    named = {job.name for job in jobs if name in (job.name, base_name(job.name))}
    if not named and _components.get() == [component]:
        known = dict.fromkeys(base_name(job.name) for job in jobs)
        advice = suggest(name, known, "Declare it under gpufleet:jobs.")
        raise GpufleetError(f"There is no job {format_value(label)} to run. {advice}")
    return named
