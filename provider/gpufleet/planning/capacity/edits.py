"""Tells a fault in what the user just wrote from a fault in the world.

The first fails a preview, so it is never stored. A fault in something that is as it was last stored must
therefore come from the world, and may not block the rest of the stack.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpufleet.errors import GpufleetError
from gpufleet.model.desired import CloudFleet, DesiredState, Job
from gpufleet.model.members import base_name
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Unplaced
from gpufleet.model.runs import RunRecord
from gpufleet.text import format_names


def fleet_was_edited(name: str, desired: DesiredState, before: DesiredState) -> bool:
    """Returns whether the fleet now asks for other machines than before, or needs more of them."""
    old, new = ({fleet.name: fleet for fleet in each.cloud_fleets}.get(name) for each in (before, desired))
    if old is None or new is None:
        return True
    then, now = _reach(before), _reach(desired)
    moved = any(then.get(backend) != now.get(backend) for backend in new.filters.backends or {*then, *now})
    return _terms(old, before) != _terms(new, desired) or new.min > old.min or moved


def budget_was_lowered(desired: DesiredState, before: DesiredState) -> bool:
    """Returns whether the budget is new, or less than before."""
    return desired.budget is not None and (before.budget is None or desired.budget < before.budget)


def backend_was_edited(backend: str, desired: DesiredState, before: DesiredState) -> bool:
    """Returns whether the backend is new, or names another account or other regions than before."""
    return backend in _reach(desired) and _reach(desired)[backend] != _reach(before).get(backend)


def capacity_was_edited(desired: DesiredState, before: DesiredState) -> bool:
    """Returns whether the stack has other fleets, volumes, prices or limits on its purchases than before."""

    def capacity(state: DesiredState) -> object:
        fleets = [(f.name, _terms(f, state), f.min, f.target, f.max, f.shim) for f in state.cloud_fleets]
        hosts = [(f.name, f.hosts, f.cluster, f.network) for f in state.host_fleets]
        prices = {account.backend: account.prices for account in state.accounts}
        return fleets, hosts, state.volumes, state.budget, _reach(state), prices

    return capacity(desired) != capacity(before)


def edited_jobs(jobs: Sequence[Job], before: Sequence[Job]) -> set[str]:
    """Returns the jobs that are new, or ask for other nodes than before. More backends don't count."""
    old = {job.name: job for job in before}
    return {job.name for job in jobs if job.name not in old or _needs_differ(job, old[job.name])}


def check_files(jobs: Sequence[Job], before: Sequence[Job]) -> None:
    """Raises for the jobs that are new or run something else than before, and whose files can't be read."""
    old = {job.name: job.fingerprint for job in before}
    edited = (
        job
        for job in jobs
        if job.files_error
        if old.get(job.name, old.get(job.renamed_from or ""))
        not in (job.fingerprint, job.literal_fingerprint)
    )
    if errors := {job.files_error: None for job in edited}:
        raise GpufleetError("\n".join(errors))


def check_dropped_fleets(
    departed: Sequence[Node], record: RunRecord, answered: Collection[str], owners: Collection[str]
) -> None:
    """Raises if a Fleet that is not among `owners` has a node that may be off with runs in `record`.

    Only that Fleet could start the node, so its runs would be lost unread, and start again.
    """
    active = {allocation.place for run in record.runs for allocation in run.ranks if allocation.active}
    names = [
        node.name
        for node in departed
        if node.settings and node.settings.power_off and node.settings.owner not in owners
        if node.uid in active and node.uid not in answered
    ]
    if names:
        raise GpufleetError(
            f"The Fleet of {format_names(names)} was removed, but it may have switched itself off with runs "
            "that are unread. Put the Fleet back with `nodes: 0` for one `pulumi up`, and then remove it."
        )


def jobs_touched_by_edits(
    desired: DesiredState, before: DesiredState, unplaced: Mapping[str, Unplaced]
) -> set[str]:
    """Returns the jobs that an edit may have made unschedulable. `unplaced` is from the plan for `before`."""
    edited = edited_jobs(desired.jobs, before.jobs)
    if capacity_was_edited(desired, before):
        already = {job for job, why in unplaced.items() if why.status == "unschedulable"}
        edited |= {job.name for job in desired.jobs} - already
    return edited


def unschedulable_faults(unplaced: Mapping[str, Unplaced], edited: Collection[str]) -> list[str]:
    """Returns a fault for each unschedulable job. Raises for those that are among `edited`."""
    messages = {
        job: f"jobs.{base_name(job)} fits nothing that the stack has or may buy: {why.reason}"
        for job, why in unplaced.items()
        if why.status == "unschedulable"
    }
    if errors := {message: None for job, message in messages.items() if job in edited}:
        raise GpufleetError("\n".join(errors))
    return list(dict.fromkeys(messages.values()))


# A stored `backends` lacks the clouds that its release didn't support, so an upgrade can widen it.
def _needs_differ(new: Job, old: Job) -> bool:
    then, now = old.filters.backends, new.filters.backends
    if then and now and {*then} < {*now}:
        new = replace(new, filters=replace(new.filters, backends=then))
    return new.needs != old.needs


def _terms(fleet: CloudFleet, desired: DesiredState) -> object:
    named = fleet.filters.backends
    declared = named and tuple(name for name in named if name in _reach(desired))
    return fleet.requirements, replace(fleet.filters, backends=declared), fleet.blocks, fleet.cluster


def _reach(desired: DesiredState) -> dict[str, object]:
    return {account.backend: (account.options, account.regions) for account in desired.accounts}
