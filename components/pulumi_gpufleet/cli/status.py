"""`gpufleet status` probes the stack's hosts, and shows what runs on them."""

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
from gpufleet.views.outputs import all_nodes
from gpufleet.views.status import Deployed, DeployedFleets, current_status, should_probe_for_status
from pulumi_gpufleet.cli.support import destinations, terminal
from pulumi_gpufleet.cli.support.options import AsJson, Limit, ProjectFolder, StackName
from pulumi_gpufleet.tables import Outputs, Row, format_totals, is_unhealthy, job_rows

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
        deployed = destinations.load_deployed(stack, cwd)
        nodes, outputs = current_status(deployed, _probe_all(deployed), time.time())
        if as_json:
            print(json.dumps(outputs), flush=True)
        else:
            lead = "" if not watch else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
            heading = [f"{lead}At {_format_time(time.time())}", ""] if watch else []
            terminal.echo([*heading, *format_status(nodes, outputs, limit)])
        if not watch:
            return
        time.sleep(WATCH_SECONDS)


def _probe_all(deployed: Deployed) -> Probes:
    """Probes the hosts of every component side by side, each with that component's keys."""

    def probe(fleets: DeployedFleets) -> Probes:
        nodes = [
            node for own, node in deployed.nodes.values() if own is fleets and should_probe_for_status(node)
        ]
        return probe_hosts(nodes, fleets.keyring, fleets.desired.timeouts.connect)

    return {
        uid: each for probes in in_parallel(probe, deployed.fleet_components) for uid, each in probes.items()
    }


def format_status(nodes: Sequence[Node], outputs: Outputs, limit: int) -> list[str]:
    troubles = [
        (node["name"], node["reason"])
        for node in all_nodes(outputs)
        if is_unhealthy(node) or node["status"] not in ("idle", "busy")
    ]
    events = outputs["events"][-LATEST_EVENTS if limit else 0 :]
    jobs = job_rows(terminal.troubled_first(outputs["jobs"], limit), _placement_cells, ("-", "-", "", "", ""))
    return [
        *terminal.node_table(outputs, nodes, limit),
        *terminal.table(("NODE", "TROUBLE"), troubles, limit),
        *terminal.table(("JOB", "STATUS", "NODE", "BLOCKS", "GPUS", "EXIT", "PORTS", "REASON"), jobs, limit),
        *terminal.volume_table(outputs["volumes"], limit),
        *terminal.table(
            ("TIME", "NODE", "EVENT"), [(_format_time(e["at"]), e["node"], e["text"]) for e in events]
        ),
        format_totals(outputs),
    ]


def _placement_cells(placement: Outputs) -> Row:
    return (
        placement["node"],
        format_ranges(placement["blocks"]),
        format_ranges(placement["gpus"]),
        "" if placement["exit_code"] is None else str(placement["exit_code"]),
        ",".join(f"{port['host']}:{port['container']}" for port in placement["ports"]),
    )


def _format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
