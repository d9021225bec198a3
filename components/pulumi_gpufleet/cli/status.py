"""`gpufleet status`."""

import json
import sys
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import typer

from gpufleet.hosts.probe import probe_hosts
from gpufleet.model.nodes import Node, Probes
from gpufleet.parallel import in_parallel
from gpufleet.text import format_ranges
from gpufleet.views.status import Deployed, DeployedFleets, current_status, should_probe_for_status
from pulumi_gpufleet.cli.support import destinations, terminal
from pulumi_gpufleet.cli.support.options import AsJson, Limit, ProjectFolder, StackName
from pulumi_gpufleet.cli.support.terminal import Outputs

WATCH_SECONDS = 5
LATEST_EVENTS = 10
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def command(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show it anew every 5 s, until Ctrl-C.")
    ] = False,
    limit: Limit = 50,
    as_json: AsJson = False,
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """Ask the stack's hosts, and show its nodes, jobs, volumes and events.

    It changes nothing. A host that doesn't answer is shown as unreachable, and is no error.

    Example: gpufleet status --stack dev --watch
    """
    while True:
        deployed = destinations.load(stack, cwd)
        nodes, outputs = current_status(deployed, _ask(deployed), time.time())
        if as_json:
            print(json.dumps(outputs), flush=True)
        else:
            lead = "" if not watch else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
            heading = [f"{lead}At {_time(time.time())}", ""] if watch else []
            terminal.echo([*heading, *_text(nodes, outputs, limit)])
        if not watch:
            return
        time.sleep(WATCH_SECONDS)


def _ask(deployed: Deployed) -> Probes:
    def ask(estate: DeployedFleets) -> Probes:
        nodes = [
            node for own, node in deployed.nodes.values() if own is estate and should_probe_for_status(node)
        ]
        return probe_hosts(nodes, estate.keyring, estate.desired.timeouts.connect)

    return {
        place: seen for found in in_parallel(ask, deployed.fleet_components) for place, seen in found.items()
    }


def _text(nodes: Sequence[Node], outputs: Outputs, limit: int) -> list[str]:
    troubles = [
        (node["name"], node["reason"])
        for node in terminal.listed_nodes(outputs)
        if node["health"] not in ("healthy", "unknown") or node["status"] not in ("idle", "busy")
    ]
    events = outputs["events"][-LATEST_EVENTS if limit else 0 :]
    jobs = _job_rows(terminal.troubled_first(outputs["jobs"], limit))
    return [
        *terminal.node_table(outputs, {node.name: node.shape for node in nodes}, limit),
        *terminal.listing(("NODE", "TROUBLE"), troubles, limit),
        *terminal.listing(
            ("JOB", "STATUS", "NODE", "BLOCKS", "GPUS", "EXIT", "PORTS", "REASON"), jobs, limit
        ),
        *terminal.volume_table(outputs["volumes"], limit),
        *terminal.listing(
            ("TIME", "NODE", "EVENT"), [(_time(e["at"]), e["node"], e["text"]) for e in events]
        ),
        terminal.totals(outputs),
    ]


def _job_rows(jobs: Outputs) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = []
    for name, job in jobs.items():
        first, *others = [_rank_cells(placement) for placement in job["placements"]] or [
            ("-", "-", "", "", "")
        ]
        rows += [(name, job["status"], *first, job["reason"]), *(("", "", *cells, "") for cells in others)]
    return rows


def _rank_cells(placement: Outputs) -> tuple[str, ...]:
    return (
        placement["node"],
        format_ranges(placement["blocks"]),
        format_ranges(placement["gpus"]),
        "" if placement["exit_code"] is None else str(placement["exit_code"]),
        ",".join(f"{port['host']}:{port['container']}" for port in placement["ports"]),
    )


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
