"""Writes the warnings and notes that a preview shows about a capacity plan's nodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.gpu_labels import format_gpus
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Run
from gpufleet.planning.capacity.termination import nodes_released_first
from gpufleet.planning.capacity.workloads import held_volumes
from gpufleet.planning.jobs.runs import jobs_by_uid
from gpufleet.planning.nodes.power import is_stopped_in_vain
from gpufleet.planning.nodes.status import is_unreachable
from gpufleet.text import dollars, format_all_names


def warnings_and_notes(plan: CapacityPlan, runs: Mapping[str, Run]) -> tuple[list[str], tuple[str, ...]]:
    """Returns the plan's warnings, and notes on the nodes that go. `runs` are from before any left."""
    warnings = list(_node_warnings(plan.nodes))
    jobs = jobs_by_uid(runs)
    replaced = {node.name for node in plan.planned}
    names_by_fate: dict[str, dict[str, None]] = {}
    for node in plan.leaving:
        is_blocked = node.awaits_successor and node.fleet in plan.blocked_fleets
        if is_blocked or node.backend in plan.failed_backends:
            continue  # it stays, as a fault will say
        fate = f"{'replaced' if node.name in replaced else 'released'}: {node.reason}"
        if node.uid in jobs and node.status == "terminating":
            stops = f"This stops the running jobs {format_all_names(jobs[node.uid])}."
            if (
                node.registered
                and node.name in replaced
                and not (held_volumes(node) and node.uid in plan.release_first)
            ):
                stops += " They run on if no new node can be bought."
            warnings.append(f"{node.name} is {fate}. {stops}")
        else:
            names_by_fate.setdefault(fate, {})[node.name] = None
    if plan.unseen:
        names = format_all_names(node.name for node in plan.unseen)
        cost = dollars(sum(node.price for node in plan.unseen))
        warnings.append(
            f"The cost leaves out {names}, which may have been bought at {cost}, and can't be seen."
        )
    # A launch that fails after these are gone leaves fewer nodes than before.
    for node in filter(held_volumes, nodes_released_first(plan)):
        volumes = format_all_names(held_volumes(node))
        warnings.append(
            f"A new node can have volume {volumes} only once {node.name} is gone, so that goes first."
        )
    if first := [node.name for node in nodes_released_first(plan) if not held_volumes(node)]:
        warnings.append(
            f"A reservation is too full for the new nodes, so these go first: {format_all_names(first)}."
        )
    notes = [
        f"{format_all_names(names)} {'is' if len(names) == 1 else 'are'} {fate}."
        for fate, names in names_by_fate.items()
    ]
    if off := [node.name for node in (*plan.nodes, *plan.leaving) if node.unread and node.reachable is None]:
        notes.insert(
            0,
            f"The update first starts what has switched off, and reads its runs: {format_all_names(off)}. "
            "Jobs that wait for those runs are not in this plan.",
        )
    return warnings, tuple(notes)


def sending_warnings(nodes: Iterable[Node], probes: Probes) -> Iterator[str]:
    """Yields why nodes have not sent their runs to the archive. Those with one cause share a sentence."""
    names: dict[tuple[str, str], list[str]] = {}
    for node in nodes:
        report = report_of(node, probes)
        if report and report.archive_error and report.settings and report.settings.bucket:
            names.setdefault((report.settings.bucket.url, report.archive_error), []).append(node.name)
    for (url, error), alike in names.items():
        yield f"{format_all_names(alike)} cannot send runs to {url}: {error.rstrip('.')}."


def _node_warnings(nodes: Sequence[Node]) -> Iterator[str]:
    for node in nodes:
        if node.is_off:
            continue  # a fault says so
        if node.power_off_error and node.settings and node.settings.power_off:
            yield f"{node.name} could not switch itself off: {node.power_off_error}"
        if is_stopped_in_vain(node):
            cost = f"but costs {dollars(node.price)} until it is terminated"
            yield (
                f"{node.name} has stopped, {cost if node.still_billed else 'which wipes a container'}. "
                "Unless you start it in the cloud's console, an update releases it with its root disk after "
                "`timeouts.unreachable`."
            )
        elif node.still_billed:
            yield (
                f"{node.name} has stopped, but still costs {dollars(node.price)}. An update deallocates it, "
                "which keeps its root disk and volumes, and wipes its temporary disks. It gets no new jobs "
                "until it is started again."
            )
        elif node.stopped:
            yield f"{node.name} is {node.reason}. It gets no new jobs until it is started again."
        elif is_unreachable(node):
            yield f"{node.name} is unreachable, and gets no new jobs: {node.reason}"
        elif node.failed_gpus:
            gpus = format_gpus(node.failed_gpus, node.shape.gpus if node.shape else ())
            yield f"{node.name} gives no new jobs to GPU {gpus}: {node.health_reason}"
        elif node.health == "failure":
            yield f"{node.name} is unhealthy, and gets no new jobs: {node.health_reason}"
        elif node.health == "warning":
            yield f"{node.name} has a health warning: {node.health_reason}"
