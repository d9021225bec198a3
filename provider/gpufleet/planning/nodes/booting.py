"""Decides what happens to a cloud node between its purchase and its first job."""

import re
from collections.abc import Mapping
from dataclasses import replace

from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Machine
from gpufleet.model.desired import Timeouts
from gpufleet.model.node_settings import Startup
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer
from gpufleet.model.orders import LaunchedNode
from gpufleet.model.tasks import StartupReport
from gpufleet.planning.nodes.launch_settings import script_digest
from gpufleet.planning.nodes.routes import is_pinned, with_earlier_pin
from gpufleet.text import format_all_names

METAL_SECONDS = 1200  # a whole server tests its hardware before it boots


def boot_seconds(timeouts: Timeouts, machine: Machine | Offer) -> int:
    """Returns how long such a machine may take to answer, once it is launched or started."""
    backend = machine.backend if isinstance(machine, Offer) else machine.ref.backend
    is_metal = "metal" in re.split("[.-]", machine.instance_type)
    return timeouts.boot + capabilities(backend).extra_boot_seconds + METAL_SECONDS * is_metal


def startup_of(script: str, timeouts: Timeouts, node: Node | None = None) -> Startup:
    """Returns the start-up for a machine with no shim yet. `node` is its node, if an earlier `up` bought it.

    One that was launched with no script never gets one. Of an edited script only today's text is known.
    """
    if node and "startup_script" not in (node.launched_with or {}):
        script = ""
    return Startup(script, script_digest(script), timeouts.startup)


def script_faults(startups: Mapping[str, StartupReport | None]) -> list[str]:
    """Returns a fault for each way in which these nodes' startup scripts have failed, with one's output."""
    alike: dict[str, dict[str, StartupReport]] = {}
    for name, startup in startups.items():
        if startup and startup.script_failed:
            alike.setdefault(startup.error, {})[name] = startup
    faults = []
    for error, failed in alike.items():
        name, first = next(iter(failed.items()))
        heading = f"The end of its output on {name}:" if first.output else "It printed nothing."
        lines = [f"No job starts on {format_all_names(failed)}: {error}. {heading}", *first.output]
        faults.append("\n    ".join(lines))
    return faults


def needs_launch(node: Node) -> bool:
    """Returns whether a launch must finish with a kept node before it gets any job."""
    is_unchecked = bool(node.machine and node.reachable) and not is_pinned(node.route)
    return node.status == "provisioning" or node.is_starting_up or is_unchecked


def as_launch_left_it(node: Node, item: LaunchedNode | None, is_fresh: bool, unready: str) -> Node:
    """Returns a node after its fleet's launch, which has `item` for it. `is_fresh` is false for an old one.

    One that the launch has not finished with counts as unreachable, so that nothing is sent to it.
    """
    if item and item.route:
        node = replace(node, route=with_earlier_pin(node.route, item.route))
        if is_fresh and not unready:
            reason = "no job" if node.status == "idle" else node.reason
            return replace(
                node, reason=reason, facts=item.facts, startup=None, needs_shim=False, registered=True
            )
    if node.reachable and (needs_launch(node) or (is_fresh and unready)):
        reason = unready or "it stopped answering while it started up"
        return replace(node, reachable=False, needs_shim=False, reason=reason)
    return node
