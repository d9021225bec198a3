"""Reads the runs of props format 1, in which Offers and Schedule each kept their own, into a record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gpufleet.model.job_plan import JobInputs, JobPlan
from gpufleet.model.nodes import Node
from gpufleet.model.runs import Allocation, Run, RunRecord
from gpufleet.resources.support.base import Props


@dataclass(frozen=True)
class _Run:
    job: str
    fingerprint: str
    ranks: tuple[Allocation, ...]
    serial: int = 0
    forecast: bool = False  # Offers placed it, and Schedule may have started it there
    status: Literal["assigned", "running", "done", "failed"] = "assigned"
    first_failed_at: float | None = None


@dataclass(frozen=True)
class Decision:
    """The part of either resource's `decision` that format 2 no longer has."""

    runs: dict[str, _Run] = field(default_factory=dict)
    serial: int = 0


@dataclass(frozen=True)
class _ScheduleArgs:
    agenda: JobInputs


def offers_record(props: Props[Any], nodes: Sequence[Node]) -> RunRecord | None:
    """Returns the record that an Offers kept, or None if its format is later. `nodes` are as they are now."""
    if props.raw["format"] > 1:
        return None
    return _record(props.need("decision", Decision), {node.holder_name: node.uid for node in nodes})


def stored_job_plan(props: Props[Any]) -> JobPlan:
    """Returns the plan that a Schedule of any format stored."""
    plan = props.need("decision", JobPlan)
    if props.raw["format"] > 1:
        return plan
    jobs = tuple(job.name for job in props.need("args", _ScheduleArgs).agenda.jobs)
    return replace(plan, jobs=jobs, record=_record(props.need("decision", Decision), {}))


def _record(decision: Decision, uids: Mapping[str, str]) -> RunRecord:
    started, assigned = {}, {}
    for job, old in decision.runs.items():
        run = Run(job, old.fingerprint, old.ranks, old.serial, first_failed_at=old.first_failed_at)
        if old.forecast:  # it has no serial of its own, and its nodes may not have had their uids yet
            ranks = tuple(replace(a, place=uids.get(a.node, a.place)) for a in old.ranks)
            assigned[job] = replace(run, ranks=ranks, serial=0)
        elif old.status == "assigned":
            assigned[job] = run
        else:
            started[job] = replace(run, outcome=None if old.status == "running" else old.status)
    return RunRecord(started, assigned, decision.serial)
