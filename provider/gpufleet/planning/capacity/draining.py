"""Decides when a drained cloud node is empty, and so is released.

Queued jobs don't keep it. They never start there, and its place under `nodes.max` may be what they wait for.
"""

from collections.abc import Sequence

from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.tasks import HostReport


def drained_and_empty(nodes: Sequence[Node], probes: Probes) -> dict[str, str]:
    """Returns why each of the drained nodes that are empty is released, by uid."""
    return {
        node.uid: f"{node.drain.by} drained it, and it is empty"
        for node in nodes
        if node.drain and node.goes_once_empty and _is_empty(node, report_of(node, probes))
    }


def other_uses(report: HostReport) -> list[str]:
    """Returns what keeps a drained node besides its active tasks."""
    uses = {
        "a login or an outside process": report.has_login or report.outside_processes,
        "another user's job": report.foreign_gpus,
    }
    return [use for use, is_there in uses.items() if is_there]


def _is_empty(node: Node, report: HostReport | None) -> bool:
    """Returns whether nothing runs on the node. One that is unread had nothing, and its release reads it."""
    return node.status == "idle" and (node.unread if report is None else not other_uses(report))
