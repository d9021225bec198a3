"""Bare fleets on the GCP and Azure fakes, beside the engine's floor."""

from collections.abc import Iterator
from statistics import median

from benchmarks import stacks
from benchmarks.report import Row, ratio_row
from benchmarks.stacks import NODES
from tests.rigs.azure import AzureRig
from tests.rigs.gcp import GcpRig

OPERATION_SECONDS = 5


def run() -> Iterator[Row]:
    floors, on_gcp, on_azure = stacks.in_turns(
        lambda: stacks.floor_up(NODES),
        lambda: stacks.launch(GcpRig(), NODES),
        lambda: stacks.launch(AzureRig(), NODES),
    )
    for cloud, runs in (("GCP", on_gcp), ("Azure", on_azure)):
        launched = stacks.typical(runs)
        yield Row(f"{cloud}, {NODES} nodes: API calls", str(launched.calls))
        yield ratio_row(f"{cloud}, {NODES} nodes: up", launched.ended, "floor", median(floors))
    case = f"Azure, {NODES} nodes, {OPERATION_SECONDS} s operations: first VM to end of up"
    yield ratio_row(case, _slow_azure(NODES), "1 node", _slow_azure(1), 4)


def _slow_azure(nodes: int) -> float:
    """Times a launch with slow operations. Start-up is left out: it would hide launches that go in turns."""
    rig = AzureRig()
    rig.operation_seconds = OPERATION_SECONDS
    return stacks.launch(rig, nodes).after_first
